"""Reads from a model's graph what the accuracy check cannot see in answers. Runs in the worker."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from host_tools.graph.analysis.selections import selecting_nodes
from host_tools.graph.checking.noise import hold_noise
from host_tools.graph.cutting import cut, region_between
from host_tools.graph.files.saving import save_model
from host_tools.graph.specs import describe
from host_tools.graph.walking import ancestry, reads
from host_tools.models.original import Structure
from sdk.accuracy.decisions import Decision

# A TopK of more than this many gives a shortlist, which is not a decision.
_FEW_WINNERS = 10
_SQUASHING, _LINEAR = ("Sigmoid", "Softmax"), ("Gemm", "MatMul", "Conv")
_PASSING = ("Identity", "Reshape", "Flatten", "Squeeze", "Cast")


def read_structure(model: ir.Model, judged: Sequence[ir.Value], folder: Path) -> Structure:
    graph = model.graph
    lookups = tuple(value.name or "" for value in graph.inputs if _is_lookup(value, graph))
    results = [value for value in graph.outputs if value not in judged]
    if not results:
        return Structure(lookups=lookups, squashed=tuple(_squashed(graph)))
    sources = ancestry(results, stop=set(judged))[1]
    inputs = [value for value in sources if not value.is_initializer()]
    tail = cut(model, region_between(graph, inputs, results))
    hold_noise(tail)
    save_model(tail, folder / "tail.onnx")
    picks = tuple(each for each in _picks(graph) if each.output in {v.name for v in judged})
    return Structure(folder / "tail.onnx", tuple(map(describe, results)), picks, lookups)


def _squashed(graph: ir.Graph) -> Iterator[tuple[str, bool]]:
    for output in graph.outputs:
        node = output.producer()
        while node is not None and node.op_type in _PASSING and node.inputs[0] is not None:
            node = node.inputs[0].producer()
        if node is not None and node.op_type in (*_SQUASHING, *_LINEAR):
            yield output.name or "", node.op_type in _SQUASHING


def _picks(graph: ir.Graph) -> Iterator[Decision]:
    """Yield the decisions of a final ArgMax, ArgMin or TopK.

    Detectors yield none, because they also pick a class for each empty cell, which no app sees.
    """
    nodes = [node for node in selecting_nodes(graph) if node is not None]
    if any(node.op_type == "NonMaxSuppression" or _is_shortlist(node) for node in nodes):
        return
    for node in nodes:
        if node.op_type in ("ArgMax", "ArgMin", "TopK") and (scores := node.inputs[0]):
            given, is_top = node.attributes, node.op_type == "TopK"
            is_highest = given.get_int("largest", 1) if is_top else node.op_type == "ArgMax"
            axis = given.get_int("axis", -1 if is_top else 0)
            yield Decision(scores.name or "", "highest" if is_highest else "lowest", axis)


def _is_shortlist(node: ir.Node) -> bool:
    if node.op_type != "TopK":
        return False
    if len(node.inputs) == 1:
        return (node.attributes.get_int("k") or 0) > _FEW_WINNERS
    count = node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1])
    return not count or bool(count.numpy().max() > _FEW_WINNERS)


def _is_lookup(value: ir.Value, graph: ir.Graph) -> bool:
    """Whether an integer input only indexes or is compared, so its size never reaches a layer."""
    if value.dtype is None or not value.dtype.is_integer():
        return False
    carried = {value}
    for node in graph:
        read = reads(node)[:1] if node.op_type.startswith("Gather") else reads(node)
        if node.op_type in ("Shape", "Size", "OneHot") or carried.isdisjoint(read):
            continue
        if any(each.dtype is None or each.dtype.is_floating_point() for each in node.outputs):
            return False
        carried.update(each for each in node.outputs if each.dtype != ir.DataType.BOOL)
    return True
