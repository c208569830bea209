"""Finds the tensors that fp16 cannot hold.

Running the converted model would not tell: ONNX Runtime's CPU computes it in fp32 anyway.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from host_tools.graph.naming import fresh_tensor_names
from host_tools.graph.running import answers
from sdk.interface import Tensors

# fp16 ends at 65,504, and inputs will come that are larger than any sample.
LARGEST = 65504 / 4
# Below its smallest normal number, fp16 loses digits and then gives zero.
SMALLEST = 2.0**-14

# They square their input inside, where no probe can see it.
_SQUARING = {
    *("GlobalLpPool", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LRN"),
    *("LpNormalization", "LpPool", "MeanVarianceNormalization", "RMSNormalization", "ReduceL2"),
}
_SUMS = {"ReduceMean", "ReduceSum"}
_ON_THE_WAY_TO_A_DIVISOR = {"Sqrt", "Pow", "Reciprocal", "Expand", "Reshape", "Unsqueeze"}


def is_single(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(ir.DataType.FLOAT)


def needing_fp32(model: ir.Model, samples: Sequence[Tensors]) -> set[ir.Node]:
    """The nodes of the main graph that read or write such a tensor."""
    peaks = _peaks(model, samples)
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
        or (node.op_type in _SQUARING and peaks.get(node.inputs[0], 0) ** 2 > LARGEST)
    }


def _towards_divisor(value: ir.Value, operators: set[str]) -> Iterator[ir.Value]:
    """What one of `operators` makes of `value`, and the steps from there to a divisor."""
    for reader in value.consumers():
        if reader.op_type in operators:
            yield reader.outputs[0]
            yield from _towards_divisor(reader.outputs[0], _ON_THE_WAY_TO_A_DIVISOR)


def _is_summed_square(node: ir.Node) -> bool:
    """A hand-written variance or norm: it overflows from 256 on, whatever the samples show."""
    square = node.op_type == "Pow" or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
    return square and any(after.op_type in _SUMS for after in node.successors())


def _peaks(model: ir.Model, samples: Sequence[Tensors]) -> dict[ir.Value | None, float]:
    """The largest finite magnitude of each float32 tensor. An infinity is one in fp16 too."""
    graph = model.graph
    peaks: dict[ir.Value | None, float] = {}
    for value in graph.initializers.values():
        if is_single(value) and value.const_value is not None:
            size = np.abs(value.const_value.numpy())
            peaks[value] = float(np.max(size, where=np.isfinite(size), initial=0))
    computed = [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]
    watched = {value.name: value for value in computed if is_single(value)}
    if watched:
        probe, names = _with_probes(model, list(watched))
        results = answers(probe, samples)
        for value, name in zip(watched.values(), names, strict=True):
            peaks[value] = max(float(result[name]) for result in results)
    return peaks


def _with_probes(model: ir.Model, names: Sequence[str | None]) -> tuple[ir.Model, list[str]]:
    """A copy whose outputs are the peaks of the named tensors, and those outputs' names."""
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
