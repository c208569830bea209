"""Finds the byte offsets of tensors in ONNX and TFLite files.

The formats' own libraries give values but no offsets, and would copy every weight. These readers
step over the weights. A file of another kind raises ValueError, IndexError or struct.error.
"""

import math
import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

from sdk.runtimes.litert.flatbuffer import Table


class TensorPlace(NamedTuple):
    offset: int
    length: int
    width: int
    name: bytes
    # The element type and the shape.
    kind: tuple[int, ...]


# Bytes in one number, by each format's type code. The other types take a byte or less.
_ONNX_WIDTHS = {1: 4, 4: 2, 5: 2, 6: 4, 7: 8, 10: 2, 11: 8, 12: 4, 13: 8, 16: 2}
_TFLITE_WIDTHS = {0: 4, 1: 2, 2: 4, 4: 8, 7: 2, 10: 8, 12: 8, 15: 4, 16: 2, 18: 2}

# The fields of onnx.proto that lead to tensors, by message.
_ONNX_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_NODE_OUTPUT = 2
_DIMS, _DATA_TYPE, _NAME, _EXTERNAL_DATA = 1, 2, 8, 13
# float_data, raw_data and double_data. The other data fields hold numbers of varying width.
_DATA = (4, 9, 10)


def onnx_tensors(data: mmap, external: bool) -> Iterator[TensorPlace]:
    """The tensors inside an ONNX file or, with `external`, those in its weights file."""

    def visit(message: str, extent: slice, name: bytes) -> Iterator[TensorPlace]:
        if message == "tensor":
            yield from _onnx_tensor(data, extent, name, external)
            return
        for number, value in _fields(data, extent):
            if isinstance(value, int):
                continue
            if (message, number) == ("node", _NODE_OUTPUT):
                name = data[value]  # A Constant node's tensor has no name of its own.
            elif number in _ONNX_CHILDREN[message]:
                yield from visit(_ONNX_CHILDREN[message][number], value, name)

    return visit("model", slice(0, len(data)), b"")


def _onnx_tensor(data: mmap, extent: slice, name: bytes, external: bool) -> Iterator[TensorPlace]:
    shape, code, inline, place = [], 0, None, {}
    for number, value in _fields(data, extent):
        if isinstance(value, int):
            if number == _DIMS:
                shape.append(value)
            elif number == _DATA_TYPE:
                code = value
        elif number == _NAME:
            name = data[value] or name
        elif number in _DATA:
            inline = value
        elif number == _EXTERNAL_DATA:
            key, text = (data[part] for _, part in _fields(data, value) if isinstance(part, slice))
            place[key] = text
    width, kind = _ONNX_WIDTHS.get(code, 1), (code, *shape)
    if external and place:
        length = int(place.get(b"length", math.prod(shape) * width))
        yield TensorPlace(int(place.get(b"offset", 0)), length, width, name, kind)
    elif inline and not external:
        yield TensorPlace(inline.start, inline.stop - inline.start, width, name, kind)


def _fields(data: mmap, extent: slice) -> Iterator[tuple[int, int | slice]]:
    """Yield each field of a protobuf message: its number, and its integer or its bytes' slice."""
    at = extent.start
    while at < extent.stop:
        key, at = _varint(data, at)
        number, wire_type = divmod(key, 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise ValueError("not a protobuf message")
        value, at = _varint(data, at) if wire_type in (0, 2) else (8 if wire_type == 1 else 4, at)
        if wire_type == 0:
            yield number, value
        elif at + value > extent.stop:
            raise ValueError("a field is cut short")
        else:
            yield number, slice(at, at + value)
            at += value


def _varint(data: mmap, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("an integer is too long")


def tflite_tensors(data: mmap) -> Iterator[TensorPlace]:
    """The constant tensors of a TFLite file, and the scales of its quantized ones."""
    model = Table(data, 0)
    buffers = model.tables(4)
    for subgraph in model.tables(2):
        for tensor in subgraph.tables(0):
            code, buffer = tensor.number(1, "b"), buffers[tensor.number(2, "I")]
            at, rank = tensor.vector(0)
            kind = (code, *struct.unpack_from(f"<{rank}i", data, at))
            name = tensor.text(3)
            # A large model keeps its weights after the flatbuffer.
            at, length = buffer.vector(0)
            if not length:
                at, length = buffer.number(1, "Q"), buffer.number(2, "Q")
            yield TensorPlace(at, length, _TFLITE_WIDTHS.get(code, 1), name, kind)
            if quantization := tensor.table(4):
                at, count = quantization.vector(2)
                yield TensorPlace(at, 4 * count, 4, name, (0, count))
