"""Puts a QuantizeLinear and a DequantizeLinear on the input and the weights of each layer.

ONNX Runtime's quantizer can write this too, but searches the whole model for each tensor. The
names, order and encoding here follow its own, because other bytes would give a model a new version,
for which every device builds its engine again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from host_tools.converters.editor import Editor, constant_of, data_of, operand, weights_of
from host_tools.converters.int8.qdq import output_axis
from host_tools.graph.walking import reads
from sdk.interface import Array

_INT32_STEPS = np.float64(2**32 - 2)


def write_pairs(
    model: ir.Model, layers: Sequence[ir.Node], peaks: Mapping[ir.Value, float], top: int
) -> None:
    """Quantize `layers` in place. `peaks` has the largest magnitude of each one's input.

    Weights stay float behind their pair, since TensorRT 8 refuses int8 ones. A bias gets no pair,
    since TensorRT refuses int32. Nor does a result, or its layer could not fuse with an activation.
    """
    edit, axes = Editor(model), {node.inputs[1]: output_axis(node) for node in layers}
    scales: dict[ir.Value, Array] = {}
    readers = defaultdict(list)
    for node in layers:
        data, weights = data_of(node), node.inputs[1]
        assert weights is not None
        if data not in scales and data not in axes:
            scales[data] = _scale(np.asarray(peaks[data]), top)
        if weights not in scales:
            array = np.moveaxis(weights_of(node), axes[weights], 0)
            scales[weights] = _scale(np.abs(array).reshape(len(array), -1).max(axis=1), top)
        readers[data].append(node)
    for node in layers:
        weights, bias = node.inputs[1], constant_of(operand(node, 2))
        is_plain = data_of(node) not in axes and axes[weights] == output_axis(node)
        if weights is not None and bias is not None and is_plain:
            scales[weights] = _fitting_bias(scales[weights], scales[data_of(node)], bias)

    for value, scale in scales.items():
        zero = _constant(edit, f"{value.name}_zero_point", np.zeros_like(scale, np.int8))
        grid = [_constant(edit, f"{value.name}_scale", scale), zero]
        if value not in axes and len(readers[value]) > 1:  # A shared pair would fuse with none.
            for number, node in enumerate(readers[value], 1):
                node.replace_input_with(0, _pair(edit, value, grid, None, f"_{number}"))
        else:
            _put_pair_before_readers(edit, value, grid, axes.get(value))
    _sort_breadth_first(model.graph)
    model.producer_name, model.producer_version = "onnx.quantize", "0.1.0"


def _scale(peaks: Array, top: int) -> Array:
    steps = peaks.astype(np.float64) / top
    return np.where(steps < np.finfo(np.float32).tiny, 1, steps).astype(np.float32)


def _fitting_bias(scale: Array, input_scale: Array, bias: Array) -> Array:
    """Widen the step of a nearly dead channel, for a runtime that puts its bias in 32 bits."""
    least = (np.float32(1.0001) * (2 * np.abs(bias))).astype(np.float64) / _INT32_STEPS
    shortfall = least / (scale.astype(np.float64) * input_scale)
    return np.asarray(scale * np.maximum(shortfall, 1), np.float32)


def _constant(edit: Editor, stem: str, array: Array) -> ir.Value:
    value = edit.constant(stem, array)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    listed = onnx.helper.make_tensor(value.name or "", kind, array.shape, array.ravel().tolist())
    value.const_value = ir.serde.deserialize_tensor(listed)
    return value


def _pair(
    edit: Editor, value: ir.Value, grid: Sequence[ir.Value], axis: int | None, suffix: str = ""
) -> ir.Value:
    stem, attributes = value.name, {} if axis is None else {"axis": axis}
    for operator in ("QuantizeLinear", "DequantizeLinear"):
        result = ir.Value(name=edit.tensor_name(f"{stem}_{operator}_Output{suffix}"))
        name = f"{stem}_{operator}{suffix}"
        edit.graph.append(
            ir.node(operator, [value, *grid], attributes, outputs=[result], name=name)
        )
        value = result
    return value


def _put_pair_before_readers(
    edit: Editor, value: ir.Value, grid: Sequence[ir.Value], axis: int | None
) -> None:
    uses = value.uses()
    restored = _pair(edit, value, grid, axis)
    if value.is_graph_output() and value.producer() is not None:
        restored.name = edit.tensor_name(f"{value.name}_QuantizeLinear_Input")
        earlier = {reader for reader, _ in uses}
        edit.take_over(value, restored, but=[n for n in value.consumers() if n not in earlier])
        value.type = value.shape = None
        return
    for reader, index in uses:
        if reader.graph is edit.graph:  # Bodies stay in float.
            reader.replace_input_with(index, restored)


def _sort_breadth_first(graph: ir.Graph) -> None:
    waiting, readers = {}, defaultdict(list)
    for node in graph:
        waiting[node] = len(needed := reads(node))
        for value in needed:
            readers[value].append(node)
    order = [node for node, count in waiting.items() if not count]
    known = sorted({*graph.inputs, *graph.initializers.values()}, key=lambda v: v.name or "")
    known += (value for node in order for value in node.outputs)
    for value in known:  # It grows meanwhile.
        for node in readers[value]:
            waiting[node] -= 1
            if not waiting[node]:
                order.append(node)
                known += node.outputs
    graph.extend(order)
