"""Takes nodes out of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from host_tools.graph.naming import Index
from host_tools.graph.specs import dimensions
from host_tools.graph.walking import constants, downstream
from sdk.errors import InputError

# Their result has the type and shape of their one computed input, even where those are unknown.
_SHAPE_KEEPING = {
    "Abs", "BatchNormalization", "Ceil", "Celu", "Clip", "Dropout", "Elu", "Erf", "Exp", "Floor",
    "Gelu", "GroupNormalization", "HardSigmoid", "HardSwish", "Hardmax", "Identity",
    "InstanceNormalization", "LRN", "LayerNormalization", "LeakyRelu", "Log", "LogSoftmax",
    "LpNormalization", "Mish", "Neg", "Not", "PRelu", "Reciprocal", "Relu", "Round", "Selu",
    "Sigmoid", "Sign", "Softmax", "Softplus", "Softsign", "Sqrt", "Tanh", "ThresholdedRelu",
}  # fmt: skip
# The same holds for these unless a constant is broadcast, which the known sizes would show.
_ARITHMETIC = frozenset(("Add", "Cast", "Div", "Max", "Min", "Mul", "Pow", "Sub"))


@dataclass(frozen=True)
class Removal:
    node: str
    # The tensor that the following nodes now read, or None if they were dropped instead.
    joined_to: str | None
    # Why the node could not be bypassed.
    reason: str | None = None


def remove_nodes(model: ir.Model, nodes: Sequence[ir.Node]) -> list[Removal]:
    """Bypass each node where that is well defined, else drop the outputs that depend on it.

    Nodes that nothing needs any more are left for the caller to prune.
    """
    constant = constants(model.graph)
    for function in model.functions.values():
        constant |= constants(function.graph)
    removals = []
    lost: list[ir.Value] = []
    for node in nodes:
        sources = [v for v in dict.fromkeys(node.inputs) if v is not None and v not in constant]
        results = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        reason = _obstacle(node, sources, results)
        if reason is None:
            removals.append(Removal(node.name or "", sources[0].name))
            _bypass(node, sources[0], results[0])
        elif node.graph is model.graph:
            removals.append(Removal(node.name or "", None, reason))
            lost += node.outputs
        else:
            raise InputError(
                f"{node.name!r} cannot be bypassed, since {reason}, and "
                f"{Index(model).place(node.graph)} needs its result. Remove that node instead."
            )
    gone = downstream(model.graph, lost)
    for value in [value for value in model.graph.outputs if value in gone]:
        model.graph.outputs.remove(value)
    return removals


def _obstacle(node: ir.Node, sources: list[ir.Value], results: list[ir.Value]) -> str | None:
    if len(sources) != 1:
        return f"it has {len(sources)} inputs besides its weights"
    if len(results) != 1:
        return f"{len(results)} of its outputs are used"
    source, result = sources[0], results[0]
    standard = node.domain == ""
    if standard and node.op_type in _SHAPE_KEEPING and result is node.outputs[0]:
        return None if source is node.inputs[0] else "it works on a weight"
    if source.type is None or source.type != result.type:
        return "it may change the type"
    before, after = dimensions(source.shape), dimensions(result.shape)
    if before is None or before != after:
        return "it may change the shape"
    if "?" in before and not (standard and node.op_type in _ARITHMETIC):
        return "it may change a size that varies"
    return None


def _bypass(node: ir.Node, source: ir.Value, result: ir.Value) -> None:
    graph = node.graph
    assert graph is not None
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
    else:
        # An output keeps its name, and an input or another output cannot take it.
        if source.producer() is None or source.is_graph_output() or source.graph is not graph:
            identity = ir.node("Identity", [source])
            graph.insert_before(node, identity)
            source = identity.outputs[0]
        source.type, source.shape = result.type or source.type, result.shape or source.shape
        result.replace_all_uses_with(source, replace_graph_outputs=True)
        source.name = result.name
    graph.remove(node, safe=True)
