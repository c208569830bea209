"""Dynamic int8: the weights of matrix products, with activations scaled anew on every call."""

import onnx_ir as ir
from onnxruntime import quantization

from host_tools.converters.base import Converted, NotApplicableError, Source
from host_tools.converters.int8_common import (
    SEVEN_BIT_NOTE,
    has_weights,
    load_float_model,
    needs_seven_bit_weights,
    nothing_to_quantize,
    quantize_file,
    top_step,
)
from host_tools.converters.int8_outliers import bypass_outliers
from host_tools.converters.int8_rounding import round_weights

PRODUCTS = ("MatMul", "Gemm", "LSTM")


def to_dynamic_int8(source: Source) -> Converted:
    model = load_float_model(source.path)
    # A convolution uses each weight at many positions, so it does most of the work long before it
    # holds most of the weights. Quantized dynamically, it gets several times slower.
    if 0 < _weights(model, PRODUCTS) < 4 * _weights(model, ("Conv", "ConvTranspose")):
        raise NotApplicableError("the work is in convolutions, which only static int8 speeds up")
    return _quantize(model, source)


def quantize_dynamic(source: Source) -> Converted:
    """Quantize the matrix products, however little of the work they are."""
    return _quantize(load_float_model(source.path), source)


def _quantize(model: ir.Model, source: Source) -> Converted:
    if not _weights(model, PRODUCTS):
        raise nothing_to_quantize(model, "MatMul, Gemm or LSTM")
    seven_bits = needs_seven_bit_weights(source.target)
    in_float = bypass_outliers(model, source.calibration, source.folder)
    layers = [
        n for n in model.graph if n.op_type in PRODUCTS and has_weights(n) and n not in in_float
    ]
    round_weights(model, layers, source.calibration, top_step(seven_bits), source.folder)
    notes = [SEVEN_BIT_NOTE] if seven_bits else []
    if in_float:
        notes.append(f"outsized input channels of {len(in_float)} layers stay in float")
    return quantize_file(
        quantization.quantize_dynamic,
        model,
        source.folder,
        notes=tuple(notes),
        nodes_to_exclude=[node.name for node in in_float],
        op_types_to_quantize=[*PRODUCTS],
        per_channel=True,
        reduce_range=seven_bits,
    )


def _weights(model: ir.Model, op_types: tuple[str, ...]) -> int:
    layers = (node for node in model.graph if node.op_type in op_types and has_weights(node))
    return sum(node.inputs[1].const_value.size for node in layers)  # type: ignore[union-attr, misc]
