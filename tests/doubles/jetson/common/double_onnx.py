"""As much of an ONNX file as the doubles need, read without the onnx package."""

from collections import defaultdict
from typing import NamedTuple

FLOAT, UINT8, INT8, INT32, INT64, BOOL, FLOAT16 = 1, 2, 3, 6, 7, 9, 10


class Node(NamedTuple):
    name: str
    op: str
    inputs: list
    outputs: list


class Graph:
    def __init__(self, data):
        graph = _fields(_fields(memoryview(data))[7][0])
        self.nodes = [
            Node("".join(_texts(node[3])), _texts(node[4])[0], _texts(node[1]), _texts(node[2]))
            for node in map(_fields, graph[1])
        ]
        self._weights = {_texts(weight[8])[0]: weight for weight in map(_fields, graph[5])}
        self.weights = set(self._weights)
        self.has_external_weights = any(weight[14] == [1] for weight in self._weights.values())
        self.types = {name: weight[2][0] for name, weight in self._weights.items()}
        for value in map(_fields, graph[11] + graph[12] + graph[13]):
            for tensor in _fields(b"".join(value[2]))[1]:
                self.types[_texts(value[1])[0]] = _fields(tensor)[1][0]

    def is_zero(self, name):
        weight = self._weights[name]
        return not any(any(part) for part in weight[9] + weight[5])

    def downstream(self, operators):
        """The tensors that depend on a node of one of these kinds."""
        found = set()
        for node in self.nodes:
            if node.op in operators or found.intersection(node.inputs):
                found.update(node.outputs)
        return found


def _texts(parts):
    return [bytes(part).decode() for part in parts]


def _fields(data):
    fields, at = defaultdict(list), 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            value, at = _varint(data, at)
        else:
            size, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
            value, at = data[at : at + size], at + size
        fields[tag >> 3].append(value)
    return fields


def _varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at
