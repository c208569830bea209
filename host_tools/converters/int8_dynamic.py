"""Dynamic int8: the weights of matrix products, with activations scaled anew on every call."""

import onnx_ir as ir
from onnxruntime import quantization

from host_tools.converters.base import Converted, NotApplicableError, Source
from host_tools.converters.int8_common import (
    SEVEN_BIT_NOTE,
    has_weights,
    load_float_model,
    needs_seven_bit_weights,
    quantize_file,
)

_PRODUCTS = ("MatMul", "Gemm", "LSTM")


def to_dynamic_int8(source: Source) -> Converted:
    model = load_float_model(source.path)
    products, convolutions = _weights(model, _PRODUCTS), _weights(model, ("Conv", "ConvTranspose"))
    if not products:
        raise NotApplicableError(
            "the model has no float32 MatMul, Gemm or LSTM weights to quantize"
        )
    # A convolution uses each weight at many positions, so it does most of the work long before it
    # holds most of the weights. Quantized dynamically, it gets several times slower.
    if convolutions * 4 > products:
        raise NotApplicableError("the work is in convolutions, which only static int8 speeds up")
    seven_bits = needs_seven_bit_weights(source.target)
    return quantize_file(
        quantization.quantize_dynamic,
        model,
        source.folder,
        notes=(SEVEN_BIT_NOTE,) if seven_bits else (),
        op_types_to_quantize=[*_PRODUCTS],
        per_channel=True,
        reduce_range=seven_bits,
    )


def _weights(model: ir.Model, op_types: tuple[str, ...]) -> int:
    layers = (node for node in model.graph if node.op_type in op_types and has_weights(node))
    return sum(node.inputs[1].const_value.size for node in layers)  # type: ignore[union-attr, misc]
