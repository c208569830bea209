"""Bounds how deep a model nests and how far it expands, so that later steps may recurse freely."""

from dataclasses import dataclass

import onnx_ir as ir

from host_tools.graph.walking import bodies, operator_name
from host_tools.graph.weights import tensor_attributes, tensor_bytes, value_bytes
from sdk.base.text import format_limit
from sdk.errors import InputError
from sdk.limits import MAX_BODY_DEPTH, MAX_FUNCTION_DEPTH, MAX_INLINED_NODES, MAX_ONNX_BYTES

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def check_nesting(model: ir.Model, label: str) -> None:
    """Refuse a model that nests or expands too far, in time proportional to its file's size."""
    survey = _Survey(model, label)
    inlined = survey.graph(model.graph, depth=0, callers=())
    for key in model.functions:
        if key not in survey.known:  # Inlining also expands those that nothing calls.
            inlined.include(survey.function(key, depth=0, callers=()))
    if inlined.nodes > MAX_INLINED_NODES:
        raise InputError(
            f"{label} has local functions that expand to {inlined.nodes:,} nodes, and the limit is "
            f"{MAX_INLINED_NODES:,}. Export it in parts, or with a Loop for what repeats."
        )
    if inlined.constant_bytes > MAX_ONNX_BYTES:
        raise InputError(
            f"{label} has local functions whose constants expand to over "
            f"{format_limit(MAX_ONNX_BYTES + 1)}. Export it with those as the functions' inputs."
        )


def too_deep(label: str) -> InputError:
    return InputError(
        f"{label} nests If, Loop or Scan more than {MAX_BODY_DEPTH} deep. "
        "Export it with fewer levels."
    )


@dataclass
class _Extent:
    # How deep bodies and function calls nest below a graph.
    bodies: int = 0
    calls: int = 0
    # What comes out of local functions, once each call is replaced by its body.
    nodes: int = 0
    constant_bytes: int = 0

    def include(self, inner: "_Extent", *, bodies: int = 0, calls: int = 0) -> None:
        self.bodies = max(self.bodies, inner.bodies + bodies)
        self.calls = max(self.calls, inner.calls + calls)
        self.nodes += inner.nodes
        self.constant_bytes += inner.constant_bytes


_Callers = tuple[ir.OperatorIdentifier, ...]


class _Survey:
    def __init__(self, model: ir.Model, label: str) -> None:
        self._functions, self._label = model.functions, label
        self.known: dict[ir.OperatorIdentifier, _Extent] = {}

    def graph(self, graph: ir.Graph, depth: int, callers: _Callers) -> _Extent:
        self._check_depths(depth, len(callers))
        extent = _Extent()
        if callers:
            tensors = (each.as_tensor() for node in graph for each in tensor_attributes(node))
            extent.nodes = len(graph)
            extent.constant_bytes = sum(map(tensor_bytes, tensors))
            extent.constant_bytes += sum(map(value_bytes, graph.initializers.values()))
        for node in graph:
            for body in bodies(node):
                extent.include(self.graph(body, depth + 1, callers), bodies=1)
            if (key := node.op_identifier()) in callers:
                raise InputError(
                    f"{self._label} has a local function, {operator_name(node)!r}, that calls "
                    "itself, which ONNX forbids. Export it with a Loop instead."
                )
            if key in self._functions:
                self._refuse_graph_arguments(node)
                extent.include(self.function(key, depth, callers), calls=1)
        # A function is walked only once, and another call of it may lie deeper.
        self._check_depths(depth + extent.bodies, len(callers) + extent.calls)
        return extent

    def function(self, key: ir.OperatorIdentifier, depth: int, callers: _Callers) -> _Extent:
        if key not in self.known:
            self.known[key] = self.graph(self._functions[key].graph, depth, (*callers, key))
        return self.known[key]

    def _refuse_graph_arguments(self, call: ir.Node) -> None:
        """Refuse a graph as an argument, since a function could repeat it and hide its size."""
        defaults = self._functions[call.op_identifier()].attributes
        if any(each.type in _GRAPHS for each in (*call.attributes.values(), *defaults.values())):
            raise InputError(
                f"{self._label} passes a graph to the local function {operator_name(call)!r}, "
                "which is not supported. Export it without functions."
            )

    def _check_depths(self, bodies: int, calls: int) -> None:
        if bodies > MAX_BODY_DEPTH:
            raise too_deep(self._label)
        if calls > MAX_FUNCTION_DEPTH:
            raise InputError(
                f"{self._label} nests local functions more than {MAX_FUNCTION_DEPTH} deep. "
                "Export it with fewer levels, or without functions."
            )
