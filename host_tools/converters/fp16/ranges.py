"""Finds the tensors that fp16 cannot hold, and how much headroom the others leave.

Running the converted model would not tell: ONNX Runtime's CPU computes it in fp32 anyway.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from host_tools.graph.checking.running import answers
from host_tools.graph.naming import fresh_tensor_names
from host_tools.graph.walking import downstream
from sdk.errors import InferenceError
from sdk.interface import Tensors

# The largest fp16 number, and the value from which fp16 rounds to infinity.
_END, _INFINITE = 65504, 65520
# Inputs will come that are larger than any sample.
LARGEST = _END / 4
# Below its smallest normal number, fp16 loses digits and then gives zero.
SMALLEST = 2.0**-14

# These operators square their input internally, where no probe can see it.
SQUARING = {
    *("GlobalLpPool", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LRN"),
    *("LpNormalization", "LpPool", "MeanVarianceNormalization", "RMSNormalization", "ReduceL2"),
}
_SUMS = {"ReduceMean", "ReduceSum"}
_ON_THE_WAY_TO_A_DIVISOR = {"Sqrt", "Pow", "Reciprocal", "Expand", "Reshape", "Unsqueeze"}
_MAX_DOUBLINGS = 16
_SAMPLES_GROWN = 3

# The largest finite magnitude of each float32 tensor. An infinity is one in fp16 too.
Peaks = dict[ir.Value | None, float]


def is_single(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(ir.DataType.FLOAT)


def needing_fp32(model: ir.Model, measured: Sequence[Peaks]) -> set[ir.Node]:
    """Return the main graph's nodes that read or write a tensor which fp16 cannot hold."""
    peaks = _weight_peaks(model.graph)
    peaks.update({value: max(each[value] for each in measured) for value in measured[0]})
    delicate = {value for value, peak in peaks.items() if peak > LARGEST or 0 < peak < SMALLEST}
    for value in model.graph.initializers.values():
        weight = value.const_value
        if weight is not None and weight.size == 1 and 0 < peaks.get(value, 0) < SMALLEST:
            # An epsilon guards against a blank input, which the samples may well lack.
            delicate.update(_towards_divisor(value, {"Add", "Max", "Clip"}))
    for node in filter(_is_summed_square, model.graph):
        delicate.add(node.outputs[0])
        for total in _towards_divisor(node.outputs[0], _SUMS):
            delicate.update([total, *_towards_divisor(total, {"Add"})])
    return {
        node
        for node in model.graph
        if not delicate.isdisjoint([*node.inputs, *node.outputs])
        or (node.op_type in SQUARING and peaks.get(node.inputs[0], 0) ** 2 > LARGEST)
    }


def headroom(
    model: ir.Model,
    halved: Collection[ir.Node],
    samples: Sequence[Tensors],
    measured: Sequence[Peaks],
) -> float | None:
    """Return the factor by which float inputs can grow, or None if no fp16 node follows them."""
    inputs = [each for each in model.graph.inputs if each.dtype and each.dtype.is_floating_point()]
    growing, names = downstream(model.graph, inputs), {value.name for value in inputs}
    ends = {value for node in halved for value in (*node.inputs, *node.outputs)}
    narrowed = ends & growing & measured[0].keys()
    squared = narrowed & {node.inputs[0] for node in halved if node.op_type in SQUARING}
    if not narrowed:
        return None

    def largest(peaks: Peaks) -> float:
        return max(max(peaks[v], peaks[v] ** 2 if v in squared else 0) for v in narrowed)

    order = sorted(range(len(samples)), key=lambda index: -largest(measured[index]))
    most = _END / max(largest(measured[order[0]]), _END / 2**_MAX_DOUBLINGS)
    # Products and exponentials grow faster than the inputs, so the way there is tried in steps.
    factors = [*(2.0**power for power in range(1, _MAX_DOUBLINGS) if 2**power < most), most]
    loudest = [samples[index] for index in order[:_SAMPLES_GROWN]]
    grown = [
        {name: np.asarray(x * factor) if name in names else x for name, x in sample.items()}
        for factor in factors
        for sample in loudest
    ]
    with suppress(InferenceError):  # Then the original refuses such inputs too.
        for index, peaks in enumerate(measure_peaks(model, grown)):
            if largest(peaks) >= _INFINITE:
                return [1.0, *factors][index // len(loudest)]
    return most


def _towards_divisor(value: ir.Value, operators: set[str]) -> Iterator[ir.Value]:
    """Yield the results of `operators` on `value`, and the steps from there to a divisor."""
    for reader in value.consumers():
        if reader.op_type in operators:
            yield reader.outputs[0]
            yield from _towards_divisor(reader.outputs[0], _ON_THE_WAY_TO_A_DIVISOR)


def _is_summed_square(node: ir.Node) -> bool:
    """Whether this is a hand-written variance or norm, which overflows for inputs from 256 on."""
    square = node.op_type == "Pow" or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
    return square and any(after.op_type in _SUMS for after in node.successors())


def _weight_peaks(graph: ir.Graph) -> Peaks:
    peaks: Peaks = {}
    for value in graph.initializers.values():
        if is_single(value) and value.const_value is not None:
            size = np.abs(value.const_value.numpy())
            peaks[value] = float(np.max(size, where=np.isfinite(size), initial=0))
    return peaks


def measure_peaks(model: ir.Model, samples: Sequence[Tensors]) -> list[Peaks]:
    """Return the peaks of the inputs and the computed tensors, for each sample."""
    graph = model.graph
    computed = [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]
    watched = {value.name: value for value in computed if is_single(value)}
    if not watched:
        return [{} for _ in samples]
    probe, names = _with_probes(model, list(watched))
    return [
        {value: float(result[name]) for value, name in zip(watched.values(), names, strict=True)}
        for result in answers(probe, samples)
    ]


def _with_probes(model: ir.Model, names: Sequence[str | None]) -> tuple[ir.Model, list[str]]:
    """Return a copy whose outputs are the peaks of the named tensors, and those outputs' names."""
    probe = model.clone()
    graph, fresh = probe.graph, fresh_tensor_names(probe)
    values = {value.name: value for node in graph for value in node.outputs}
    values.update({value.name: value for value in graph.inputs})

    def add(operator: str, *inputs: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        result = ir.Value(name=fresh.like("peak"))
        graph.append(ir.node(operator, inputs, attributes, outputs=[result], name=result.name))
        return result

    zero, infinity = (
        add("Constant", value=ir.tensor(np.array(x, np.float32))) for x in (0, np.inf)
    )
    graph.outputs.clear()
    for name in names:
        size = add("Abs", values[name])
        peak = add("ReduceMax", add("Where", add("Less", size, infinity), size, zero), keepdims=0)
        peak.dtype = ir.DataType.FLOAT
        graph.outputs.append(peak)
    return probe, [value.name or "" for value in graph.outputs]
