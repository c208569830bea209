"""Quantizes as TensorRT requires: signed int8 around zero, on the inputs of each layer."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization

from host_tools.base.memory import collecting_rarely
from host_tools.converters.base import Converted, ConverterInput
from host_tools.converters.editor import Editor, constant_of, operand, weights_of
from host_tools.converters.int8.ort_quantizer import quantized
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
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.naming import fresh_tensor_names, name_nodes
from sdk.errors import ConversionError
from sdk.interface import Tensors

_FOR_TENSORRT = {
    "ActivationSymmetric": True,
    # TensorRT refuses an int32 bias.
    "QuantizeBias": False,
    # Version 8 refuses int8 weights, so they stay float in the file, each behind its own pair.
    "AddQDQPairToWeight": True,
    "DedicatedQDQPair": True,
    # TensorRT fuses a layer with its activation only if nothing stands between them.
    "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"],
}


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
    layers, feeds = weighted_layers(model), iter(source.calibration)
    _detach_unusual_biases(model, layers)
    top = top_step(seven_bits=False)
    round_weights(model, layers, source.calibration, top, source.folder).apply(layers)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Tensors | None:
            return next(feeds, None)

    quantizer = partial(
        quantization.quantize_static,
        calibration_data_reader=Reader(),
        nodes_to_quantize=[node.name for node in layers],
        op_types_to_quantize=sorted({node.op_type for node in layers}),
        per_channel=True,
        activation_type=quantization.QuantType.QInt8,
        weight_type=quantization.QuantType.QInt8,
        extra_options=_FOR_TENSORRT,
    )
    with quantized(quantizer, model, source.folder) as result:
        return save_tidily(result, source.folder / "model.onnx")


def _detach_unusual_biases(model: ir.Model, layers: Sequence[ir.Node]) -> None:
    """Move a bias into an Add if the quantizer would drop its beta, or fail on its shape."""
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
