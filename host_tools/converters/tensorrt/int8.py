"""Quantizes as TensorRT requires: signed int8 around zero, on the inputs of each layer."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.converters.base import Converted, ConverterInput
from host_tools.converters.editor import Editor, constant_of, data_of, operand, weights_of
from host_tools.converters.int8.calibration.activations import watch
from host_tools.converters.int8.calibration.ranges import Range
from host_tools.converters.int8.preparing import (
    load_float_model,
    require_samples,
    save_tidily,
    top_step,
)
from host_tools.converters.int8.qdq import output_axis
from host_tools.converters.int8.rounding import round_weights
from host_tools.converters.int8.static import weighted_layers
from host_tools.converters.tensorrt.check import quantization_faults
from host_tools.converters.tensorrt.pairs import write_pairs
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.naming import fresh_tensor_names, name_nodes
from sdk.errors import ConversionError


@collecting_rarely()
def to_symmetric_int8(source: ConverterInput) -> Converted:
    model = load_model(_quantize_layers(source).path)
    _quantize_shortcuts(model)
    if faults := quantization_faults(model):
        raise ConversionError(f"TensorRT would refuse the result: {faults[0]}")
    path = source.folder / "symmetric.onnx"
    return Converted(path, save_model(model, path))


def _quantize_layers(source: ConverterInput) -> Converted:
    require_samples(source)
    model = load_float_model(source.path)
    layers = weighted_layers(model)
    _detach_unusual_biases(model, layers)
    top = top_step(seven_bits=False)
    round_weights(model, layers, source.calibration, top, source.folder).apply(layers)
    write_pairs(model, layers, _input_peaks(model, layers, source), top)
    return save_tidily(model, source.folder / "model.onnx")


def _input_peaks(
    model: ir.Model, layers: Sequence[ir.Node], source: ConverterInput
) -> dict[ir.Value, float]:
    ranges = dict.fromkeys(map(data_of, layers), Range())
    for tensors in watch(model, ranges, source.calibration, source.folder, fused=False):
        for value, array in tensors.items():
            ranges[value] = ranges[value].including(array)
    return {value: max(-low, high) for value, (low, high) in ranges.items()}


def _detach_unusual_biases(model: ir.Model, layers: Sequence[ir.Node]) -> None:
    """Move a bias into an Add unless it is plain: one value for each channel, and no beta."""
    edit = Editor(model)
    for gemm in layers:
        bias, beta = constant_of(operand(gemm, 2)), gemm.attributes.get_float("beta", 1.0)
        if bias is None or (
            beta == 1 and bias.shape == (weights_of(gemm).shape[output_axis(gemm)],)
        ):
            continue
        stem, product = f"{gemm.name}_bias", gemm.outputs[0]
        total = edit.node("Add", [product, edit.constant(stem, bias * np.float32(beta))], stem)
        edit.graph.insert_after(gemm, total)
        edit.take_over(product, total.outputs[0], but=[total])
        edit.mark_changed(product)
        gemm.resize_inputs(2)


def _quantize_shortcuts(model: ir.Model) -> None:
    """Quantize residual shortcuts, so that TensorRT runs a block's end as one int8 kernel."""
    graph, fresh = model.graph, fresh_tensor_names(model)
    for node in [node for node in graph if node.op_type == "Add"]:
        for branch, shortcut in (node.inputs, node.inputs[::-1]):
            assert branch is not None and shortcut is not None
            writer = branch.producer()
            known = [
                reader for reader in shortcut.consumers() if reader.op_type == "QuantizeLinear"
            ]
            if writer and writer.op_type == "Conv" and known and not shortcut.is_initializer():
                value, scaling = shortcut, known[0].inputs[1:]
                for operator in ("QuantizeLinear", "DequantizeLinear"):
                    result = ir.Value(name=fresh.like(f"{shortcut.name}_shortcut"))
                    graph.insert_before(
                        node, ir.node(operator, [value, *scaling], outputs=[result])
                    )
                    value = result
                node.replace_input_with(node.inputs.index(shortcut), value)
                break
    name_nodes(model)
