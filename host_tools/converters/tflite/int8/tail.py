"""Keeps the end of a model in float when it picks winners, or joins values of unlike ranges.

In int8 an index, a score and a box would share one scale, and close scores would tie. So the graph
is cut after its last layers, only the part before is quantized, and the tail is joined on again.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from host_tools.converters.base import NotApplicableError
from host_tools.converters.tflite.graph import Graph, Operator
from host_tools.converters.tflite.int8.calibration import Feed, spans
from host_tools.converters.tflite.rewrites import WEIGHTED, with_constant
from host_tools.graph.analysis.selections import MAX_TAIL_WEIGHTS

_SELECTIONS = ("ARG_MAX", "ARG_MIN", "TOPK_V2", *(f"NON_MAX_SUPPRESSION_V{n}" for n in (4, 5)))
_PRODUCTS = (*WEIGHTED, "BATCH_MATMUL", "CONV_3D", "TRANSPOSE_CONV", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
# The first version of DEQUANTIZE that takes int8.
_DEQUANTIZE_VERSION = 2
# The narrower part of such a join would keep under 5 of its 8 bits.
_UNLIKE_RATIO = 8

# Indices into the list of a graph's operators.
Tail = Sequence[int]


def find_tail(graph: Graph, path: Path, feeds: Sequence[Feed]) -> Tail:
    """Return the operators after the last layers that feed or follow a selection or join."""
    selections = graph.of_kind(*_SELECTIONS)
    selected = _following(graph.operators, selections)
    layers = [each for each in graph.operators if _is_layer(graph, each, each in selected)]
    # YOLO decodes a box's side as a small product of a softmax.
    decoding = _following(graph.operators, graph.of_kind("SOFTMAX"))
    layers = [each for each in layers if not (each in decoding and _is_small_product(graph, each))]
    head = _leading_to(graph.operators, layers)
    rest = [operator for operator in graph.operators if operator not in head]
    after_layers = _following(graph.operators, layers)
    ending = [each for each in rest if each in after_layers and each not in selected]
    causes = [*selections, *_unlike_joins(graph, ending, path, feeds)]
    tail = _following(rest, _leading_to(rest, _following(rest, causes)))
    return [place for place, operator in enumerate(graph.operators) if operator in tail]


def cut_tail(graph: Graph, places: Tail) -> None:
    """Remove the tail, and make whatever it read from the head an output."""
    if not (tail := [graph.operators[place] for place in places]):
        return
    graph.inputs[:], graph.outputs[:] = _ends_of_head(graph, tail)
    graph.operators[:] = [operator for operator in graph.operators if operator not in tail]
    if not graph.operators:
        raise NotApplicableError("No layer comes before the final ArgMax, TopK or NMS.")
    graph.name_ends(*graph.end_names())


def join_tail(head: Graph, whole: Graph, places: Tail) -> None:
    """Give the quantized `head` the tail of `whole`, and its inputs and outputs."""
    tail = [whole.operators[place] for place in places]
    inputs, outputs = _ends_of_head(whole, tail)
    in_head = dict(zip([*inputs, *outputs], [*head.inputs, *head.outputs], strict=True))
    in_tail = {-1: -1}

    def placed(index: int) -> int:
        if index in in_tail:
            return in_tail[index]
        if index in in_head and head.dtype(in_head[index]) == whole.dtype(index):
            return in_head[index]
        in_tail[index] = copy = head.copy_tensor(whole, index)
        if index in inputs:
            head.operators.insert(0, head.new_operator("QUANTIZE", [copy], in_head.pop(index)))
        elif index in outputs:
            head.operators.append(head.new_operator("DEQUANTIZE", [in_head[index]], copy))
            head.code(head.operators[-1]).version = _DEQUANTIZE_VERSION
        return copy

    for operator in tail:
        head.operators.append(head.copy_operator(whole, operator, placed))
    for ends, wanted in ((head.inputs, whole.inputs), (head.outputs, whole.outputs)):
        ends[:] = [in_head[index] if index in in_head else placed(index) for index in wanted]
    head.name_ends(*whole.end_names())


def _unlike_joins(
    graph: Graph, operators: list[Operator], path: Path, feeds: Sequence[Feed]
) -> list[Operator]:
    """Find operators that put wide and narrow values in one tensor, such as boxes and scores."""
    joins = [each for each in operators if graph.kind(each) in ("CONCATENATION", "PACK")]
    widths = spans(graph, path, feeds) if joins else {}
    parts = {
        join: np.array([widths.get(index, 0) for index in (*join.inputs, *join.outputs)])
        for join in joins
    }
    for operator in operators:
        if graph.kind(operator) == "MUL" and (found := with_constant(graph, operator)):
            parts[operator] = np.abs(found[1])
    return [
        operator
        for operator, sizes in parts.items()
        if (sizes[sizes > 0] * _UNLIKE_RATIO < sizes.max()).any()
    ]


def _is_layer(graph: Graph, operator: Operator, is_after_a_selection: bool) -> bool:
    kind = graph.kind(operator)
    if is_after_a_selection:
        return kind in _PRODUCTS and not _is_small_product(graph, operator)
    is_embedding = kind == "GATHER" and graph.is_constant(operator.inputs[0])
    return is_embedding or kind in (*_PRODUCTS, *_RESIZES)


def _is_small_product(graph: Graph, operator: Operator) -> bool:
    is_product = graph.kind(operator) in _PRODUCTS
    return is_product and math.prod(graph.shape(operator.inputs[1])) <= MAX_TAIL_WEIGHTS


def _following(operators: list[Operator], starts: Iterable[Operator]) -> set[Operator]:
    return _reached(operators, set(starts), "inputs", "outputs")


def _leading_to(operators: list[Operator], ends: Iterable[Operator]) -> set[Operator]:
    return _reached(operators[::-1], set(ends), "outputs", "inputs")


def _reached(operators: list[Operator], seeds: set[Operator], near: str, far: str) -> set[Operator]:
    reached, tensors = set(), set[int]()
    for operator in operators:
        if operator in seeds or tensors.intersection(getattr(operator, near)):
            reached.add(operator)
            tensors.update(getattr(operator, far))
    return reached


def _ends_of_head(graph: Graph, tail: list[Operator]) -> tuple[list[int], list[int]]:
    head = [operator for operator in graph.operators if operator not in tail]
    tail_reads = {index for operator in tail for index in operator.inputs}
    tail_writes = {index for operator in tail for index in operator.outputs}
    only_for_tail = tail_reads.difference(graph.outputs, *(operator.inputs for operator in head))
    crossing = [index for operator in head for index in operator.outputs if index in tail_reads]
    outputs = [index for index in graph.outputs if index not in tail_writes]
    return (
        [index for index in graph.inputs if index not in only_for_tail],
        [*outputs, *(index for index in crossing if index not in outputs)],
    )
