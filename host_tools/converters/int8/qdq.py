"""Writes static int8 in QDQ format: standard operators, which a runtime fuses into int8 kernels.

ONNX Runtime's own quantizer calibrates again and walks every channel in Python each time. A search
needs many candidates of one model, so this module writes them from ranges that are known already.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from host_tools.converters.editor import (
    Editor,
    constant_of,
    data_of,
    operand,
    scalar_of,
    sole_reader,
    weights_of,
)
from host_tools.converters.int8.calibration.ranges import SMALLEST_STEP, Range, Ranges
from sdk.interface import Array

WEIGHTED = ("Conv", "Gemm", "MatMul")
# These only move or pick values, so their output keeps the grid of their input.
MOVERS = frozenset(
    {"MaxPool", "Resize", "Split", "Slice", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}
)
_LARGEST_BIAS = 2**30


def activations_of(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are uint8 when the node is quantized."""
    inputs = node.inputs if node.op_type in ("Add", "Mul", "Concat") else node.inputs[:1]
    return [value for value in inputs if value is not None]


def results_of(node: ir.Node) -> list[ir.Value]:
    """Return the results that are uint8 when the node is quantized."""
    if node.op_type in ("Gemm", "MatMul"):  # Their kernels write floats, which spares a rounding.
        return []
    clamp = sole_reader(node.outputs[0])
    if clamp and node.op_type not in MOVERS and _is_clamp(clamp):
        # The clamp fuses into the node, whose range then spends nothing on what is cut off.
        return list(clamp.outputs)
    return list(node.outputs)


def breaks_in_int8(node: ir.Node) -> bool:
    """Whether ONNX Runtime, 1.19 or later, has an int8 kernel for it that fails or is wrong."""
    given = node.attributes
    if node.op_type == "AveragePool":
        counts_overhang = given.get_int("ceil_mode") and given.get_int("count_include_pad")
        return bool(counts_overhang) or "dilations" in given
    return node.op_type == "Resize" and (
        "axes" in given
        or given.get_string("mode") == "cubic"
        or given.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    )


def _is_clamp(node: ir.Node) -> bool:
    return node.op_type == "Relu" or (node.op_type == "Clip" and scalar_of(operand(node, 1)) == 0)


def write_qdq(model: ir.Model, nodes: Collection[ir.Node], ranges: Ranges, top: int) -> None:
    """Make `nodes` int8 in place: uint8 activations, and weights from `-top` to `top`."""
    writer = _Writer(model, ranges, top)
    for node in [node for node in model.graph if node in nodes]:
        writer.quantize(node)
    for node in [node for node in model.graph if node not in nodes]:
        if node.op_type in (*WEIGHTED, "ConvTranspose") or breaks_in_int8(node):
            writer.keep_float(node)


class _Writer:
    def __init__(self, model: ir.Model, ranges: Ranges, top: int) -> None:
        self._editor, self._ranges, self._top = Editor(model), ranges, top
        # What an int8 node reads in place of a tensor, and the range of that.
        self._restored: dict[ir.Value, ir.Value] = {}
        self._range: dict[ir.Value, Range] = {}
        self._weights: dict[tuple[ir.Value | None, int], tuple[ir.Value, Array]] = {}
        # Taking over an output swaps names, so they are read first.
        self._names = {value: value.name for node in model.graph for value in node.outputs}

    def quantize(self, node: ir.Node) -> None:
        for index, value in enumerate(activations_of(node)):
            node.replace_input_with(index, self._read(value, node))
        incoming = self._range[data_of(node)]
        if node.op_type in WEIGHTED:
            self._quantize_weights(node, incoming.grid()[0])
        for result in results_of(node):
            covered = incoming if node.op_type in MOVERS else self._measured(result)
            value, writer = result, result.producer()
            assert writer is not None
            if writer.op_type == "Relu":  # A range that starts at zero does its work.
                self._editor.replace(writer, node.outputs[0])
                value, writer = node.outputs[0], node
            pair = self._pair(value, covered)
            self._editor.graph.insert_after(writer, pair)
            self._editor.take_over(value, pair[-1].outputs[0], but=pair)

    def keep_float(self, layer: ir.Node) -> None:
        """Stop ONNX Runtime from quantizing a float layer between two QDQ pairs, as it would."""
        readers = [
            reader for value in results_of(layer) or layer.outputs for reader in value.consumers()
        ]
        if data_of(layer) in self._range and any(r.op_type == "QuantizeLinear" for r in readers):
            copy = self._editor.before(layer, "Sum", [data_of(layer)], f"{layer.name}_in_float")
            layer.replace_input_with(0, copy)
        if layer.op_type == "Resize" and (data := data_of(layer)).const_value is None:
            # ONNX Runtime also moves channels last, which breaks such a Resize. A Reshape stops it.
            shape = self._editor.before(layer, "Shape", [data], f"{layer.name}_shape")
            same = self._editor.before(layer, "Reshape", [data, shape], f"{layer.name}_as_is")
            layer.replace_input_with(0, same)

    def _read(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._range:
            return value
        if value not in self._restored:
            pair = self._pair(value, self._measured(value))
            self._editor.graph.insert_before(reader, pair)
            self._restored[value] = pair[-1].outputs[0]
        return self._restored[value]

    def _measured(self, value: ir.Value) -> Range:
        if (constant := constant_of(value)) is not None:
            return Range().including(constant)
        return self._ranges[self._names.get(value) or value.name or ""]

    def _pair(self, value: ir.Value, covered: Range) -> list[ir.Node]:
        edit, name, (scale, zero) = self._editor, value.name, covered.grid()
        grid = [edit.constant(f"{name}_scale", scale), edit.constant(f"{name}_zero_point", zero)]
        if (constant := constant_of(value)) is None:
            steps = [edit.node("QuantizeLinear", [value, *grid], f"{name}_quantized")]
            whole = steps[0].outputs[0]
        else:
            rounded = (np.rint(constant / scale) + zero).clip(0, 255).astype(np.uint8)
            steps, whole = [], edit.constant(f"{name}_quantized", rounded)
        steps.append(edit.node("DequantizeLinear", [whole, *grid], f"{name}_dequantized"))
        self._range[steps[-1].outputs[0]] = covered
        return steps

    def _quantize_weights(self, node: ir.Node, input_scale: np.float32) -> None:
        weights, bias = weights_of(node), constant_of(operand(node, 2))
        axis = output_axis(node)
        if bias is not None and bias.shape != (weights.shape[axis],):
            bias = None  # It stays in float.
        key = (node.inputs[1], axis)
        if bias is not None or key not in self._weights:
            steps = weight_steps(weights, axis, self._top)
            scale = steps.ravel()
            if bias is not None:  # Even a nearly dead channel must fit its bias in 32 bits.
                scale = np.maximum(scale, np.abs(bias / input_scale) / np.float32(_LARGEST_BIAS))
            whole = whole_steps(weights, scale.reshape(steps.shape))
            self._weights[key] = (self._per_channel(node, 1, whole, scale, axis), scale)
        restored, scale = self._weights[key]
        node.replace_input_with(1, restored)
        if bias is not None:
            whole = np.rint(bias / (scale * input_scale).astype(np.float64)).astype(np.int32)
            node.replace_input_with(2, self._per_channel(node, 2, whole, scale * input_scale, 0))

    def _per_channel(
        self, node: ir.Node, index: int, whole: Array, scale: Array, axis: int
    ) -> ir.Value:
        name = (node.inputs[index] or node).name
        parts = {
            "quantized": whole,
            "scale": scale,
            "zero_point": np.zeros_like(scale, whole.dtype),
        }
        inputs = [self._editor.constant(f"{name}_{role}", part) for role, part in parts.items()]
        return self._editor.before(
            node, "DequantizeLinear", inputs, f"{name}_dequantized", axis=axis
        )


def output_axis(node: ir.Node) -> int:
    """Return the axis of a layer's weights that runs over its output channels."""
    is_first = node.op_type == "Conv" or node.attributes.get_int("transB")
    return 0 if is_first else weights_of(node).ndim - 1


def weight_steps(weights: Array, axis: int, top: int) -> Array:
    """Return the step of each output channel, shaped to divide the weights."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    peaks = np.abs(weights).max(others, initial=0, keepdims=True)
    return np.asarray(np.maximum(peaks / np.float32(top), SMALLEST_STEP), np.float32)


def whole_steps(weights: Array, steps: Array) -> Array:
    return np.asarray(np.rint(weights / steps), np.int8)
