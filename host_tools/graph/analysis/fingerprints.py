"""Hashes how each output is computed: its operators, attributes and weights, but no names.

Outputs with equal fingerprints are equal for every input. Proving that needs no valid input, and
weights are read in small blocks.
"""

import hashlib
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from host_tools.graph.cutting import region_between
from host_tools.graph.naming import values_of

Fingerprints = Mapping[str, bytes]


def unknowns(names: Iterable[str]) -> dict[str, bytes]:
    """Return a distinct fingerprint for each input of a comparison."""
    return {name: _digest("input", name) for name in names}


def fingerprints(model: ir.Model, given: Fingerprints, wanted: Iterable[str]) -> dict[str, bytes]:
    """Return the fingerprints of the main graph's `wanted` tensors, starting from `given`."""
    values = {value.name or "": value for value in values_of(model.graph)}
    tracer = _Tracer(model)
    tracer.known.update((values[name], given[name]) for name in given if name in values)
    outputs = [values[name] for name in wanted]
    tracer.run(region_between(model.graph, list(tracer.known), outputs).nodes, depth=0)
    return {value.name or "": tracer.value(value) for value in outputs}


class _Tracer:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._functions: dict[ir.OperatorIdentifier, bytes] = {}
        self.known: dict[ir.Value, bytes] = {}

    def value(self, value: ir.Value | None) -> bytes:
        if value is None:
            return b""
        if value not in self.known:
            weight = value.const_value
            self.known[value] = (
                _digest("free", value.name) if weight is None else tensor_fingerprint(weight)
            )
        return self.known[value]

    def run(self, nodes: Iterable[ir.Node], depth: int) -> None:
        for node in nodes:
            digest = _digest(
                self._operator(node.op_identifier()),
                [self.value(value) for value in node.inputs],
                [self._attribute(node.attributes[name], depth) for name in sorted(node.attributes)],
                len(node.outputs),
            )
            for index, value in enumerate(node.outputs):
                self.known.setdefault(value, _digest(digest, index))

    def _operator(self, key: ir.OperatorIdentifier) -> object:
        function = self._model.functions.get(key)
        if function is None:
            return key, self._model.opset_imports.get(key[0])
        if key not in self._functions:
            defaults = [a for a in function.attributes.values() if a.value is not None]
            self._functions[key] = _digest(
                self._graph(function.graph, 0), [self._attribute(a, 0) for a in defaults]
            )
        return self._functions[key]

    def _graph(self, graph: ir.Graph, depth: int) -> bytes:
        for index, value in enumerate(graph.inputs):
            self.known[value] = _digest("argument", depth, index)
        self.run(graph, depth + 1)
        return _digest([self.value(value) for value in graph.outputs])

    def _attribute(self, attribute: ir.Attr, depth: int) -> object:
        if attribute.is_ref():
            return attribute.name, attribute.ref_attr_name
        if attribute.type == ir.AttributeType.GRAPH:
            return attribute.name, self._graph(attribute.as_graph(), depth)
        if attribute.type == ir.AttributeType.TENSOR:
            return attribute.name, tensor_fingerprint(attribute.as_tensor())
        return ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True)


class _Sink:
    """A file that only hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update


def tensor_fingerprint(tensor: ir.TensorProtocol) -> bytes:
    sink = _Sink()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(sink)
    elif tensor.dtype == ir.DataType.STRING:
        sink.write(_digest(tensor.numpy().tolist()))
    else:
        sink.write(tensor.tobytes())
    return _digest(tensor.dtype.name, tensor.shape.numpy(), sink.hash.digest())


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
