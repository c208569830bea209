"""Turns a float TFLite graph into an all-integer one.

The ranges are chosen here. TensorFlow's quantizer then writes the file, with the operator versions
and the requantizing steps that the Edge TPU compiler was made for.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from host_tools.converters.int8.calibration.ranges import Range
from host_tools.converters.tflite.environment import run_worker
from host_tools.converters.tflite.graph import Graph, Operator, schema
from host_tools.converters.tflite.int8.calibration import Feed, measure, trim_outliers
from host_tools.converters.tflite.int8.tail import Tail, cut_tail
from host_tools.converters.tflite.rewrites import (
    FUSING,
    WEIGHTED,
    clipped,
    has_plain_weights,
    tidy,
    with_constant,
)
from sdk.base.progress import Progress
from sdk.interface import Array

# Beyond these, the operator's int8 result no longer changes.
_USEFUL_INPUTS: dict[str, tuple[float, float]] = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "LOGISTIC": (-7, 7),
    "TANH": (-4, 4),
}
_NARROWEST_RANGE = 1e-6


def quantize(
    float_file: Path, tail: Tail, feeds: Sequence[Feed], result: Path, progress: Progress
) -> None:
    """Write all but the tail, which `join_tail` then adds."""
    staged = result.with_name("staged.tflite")
    graph = Graph(float_file)
    cut_tail(graph, tail)
    for swish in graph.of_kind("HARD_SWISH"):
        _lower_hard_swish(graph, swish)
    tidy(graph)
    graph.write(staged)
    graph = Graph(staged)  # Now it numbers its tensors as the file does.

    progress(f"Calibrating TFLite int8 on {len(feeds)} samples")
    seen = measure(graph, staged, feeds)
    for minimum in graph.of_kind("MINIMUM"):
        _cap_by_saturation(graph, minimum)
    ranges = {
        index: _useful_range(graph, index, float(found.low.min()), float(found.high.max()))
        for index, found in seen.items()
    }
    inner = {index: ranges[index] for index in ranges.keys() - _ends(graph)}
    ranges |= trim_outliers(Graph(staged), staged, feeds, inner)
    for index, (low, high) in ranges.items():
        graph.tensors[index].quantization = limits = schema().QuantizationParametersT()
        limits.min, limits.max = [low], [high]
    for layer in graph.operators:
        if has_plain_weights(graph, layer) and layer.inputs[0] in seen:
            _correct_bias(graph, layer, seen[layer.inputs[0]].mean)
    graph.write(staged, share_weights=False)
    run_worker("quantize", staged, result, progress)


def _lower_hard_swish(graph: Graph, swish: Operator) -> None:
    """Rewrite HARD_SWISH, which the Edge TPU lacks.

    With z = x / sqrt(6), it is z * clip(z + sqrt(6) / 2, 0, sqrt(6)).
    """
    x, root = swish.inputs[0], math.sqrt(6)
    z, shifted, gate = (graph.add_tensor(like=x) for _ in range(3))
    factor, offset = (graph.add_constant(np.array([value])) for value in (1 / root, root / 2))
    graph.replace(
        swish,
        graph.new_operator("MUL", [x, factor], z),
        graph.new_operator("ADD", [z, offset], shifted),
        *clipped(graph, shifted, root, gate),
        graph.new_operator("MUL", [z, gate], swish.outputs[0]),
    )


def _cap_by_saturation(graph: Graph, minimum: Operator) -> None:
    """Remove a MINIMUM after a RELU, since the int8 range of its result already caps it."""
    if not (found := with_constant(graph, minimum)):
        return
    uncapped, cap = found
    before = graph.producer(uncapped)
    if before is None or cap.size != 1 or cap.item() <= 0 or not graph.only_consumer(uncapped):
        return
    kind = graph.kind(before)
    if kind == "RELU" or (kind in FUSING and graph.activation(before) == "RELU"):
        before.outputs = minimum.outputs
        graph.replace(minimum)


def _useful_range(graph: Graph, index: int, low: float, high: float) -> Range:
    """Return the part of the observed range in which the tensor's readers tell values apart."""
    readers = [] if index in graph.outputs else sorted(graph.consumers(index), key=graph.kind)
    kinds = [graph.kind(reader) for reader in readers]
    if len(kinds) == 1 and kinds[0] in _USEFUL_INPUTS:
        floor, ceiling = _USEFUL_INPUTS[kinds[0]]
        low, high = max(low, floor), min(high, ceiling)
    elif kinds == ["ADD", "MUL"]:  # z * relu(z + offset) is 0 for every z below -offset.
        add, product = readers
        found = with_constant(graph, add)
        if (
            found
            and graph.activation(add) == "RELU"
            and graph.only_consumer(add.outputs[0]) is product
        ):
            floor = -float(found[1].max())
            # One step further, because rounding the zero point shifts the whole range.
            low = max(low, floor - abs(high - floor) / 254)
    return Range(min(low, 0), max(high, _NARROWEST_RANGE))


def _ends(graph: Graph) -> set[int]:
    """Return the inputs and all that follows the last layers, where rare extremes matter."""
    ends = set(graph.outputs)
    for operator in reversed(graph.operators):
        if graph.kind(operator) not in WEIGHTED and ends.intersection(operator.outputs):
            ends.update(operator.inputs)
    return ends.union(graph.inputs)


def _correct_bias(graph: Graph, layer: Operator, input_mean: Array) -> None:
    """Rounding the weights will shift each output channel's mean: take that off the bias."""
    kind = graph.kind(layer)
    weights = np.moveaxis(graph.constant(layer.inputs[1]), WEIGHTED[kind], 0)
    rows = weights.reshape(len(weights), -1)
    peaks = np.abs(rows).max(axis=None if kind == "FULLY_CONNECTED" else 1, keepdims=True)
    steps = np.maximum(peaks / 127, np.finfo(np.float32).tiny)
    errors = np.rint(rows / steps) * steps - rows
    if kind == "DEPTHWISE_CONV_2D":
        shift = errors.sum(axis=1) * np.repeat(input_mean, len(rows) // len(input_mean))
    elif weights.shape[-1] == len(input_mean):
        shift = (errors.reshape(len(rows), -1, len(input_mean)) * input_mean).sum(axis=(1, 2))
    else:  # It has groups.
        return
    layer.inputs[2] = graph.add_constant(graph.constant(layer.inputs[2]) - shift)
