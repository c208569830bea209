"""Static int8: weights and activations, with ranges taken from the calibration samples."""

from collections.abc import Collection, Mapping
from typing import Any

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
from host_tools.converters.int8_rounding import round_weights
from sdk.interface import Tensors

# Operators with int8 kernels, worth keeping in int8 on the way from one convolution to the next.
BETWEEN_CONVOLUTIONS = frozenset(
    {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "Split", "Slice", "Pad"}
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
    | {"Reshape", "Transpose", "Squeeze", "Unsqueeze"}
)
WEIGHTED = ("Conv", "Gemm", "MatMul")


def to_static_int8(source: Source) -> Converted:
    return quantize_static(source, seven_bit_weights=needs_seven_bit_weights(source.target))


def quantize_static(
    source: Source,
    *,
    symmetric: bool = False,
    seven_bit_weights: bool = False,
    between: Collection[str] = BETWEEN_CONVOLUTIONS,
    keep_float: Collection[str] = (),
    extra_options: Mapping[str, Any] | None = None,
) -> Converted:
    """Quantize to QDQ form, with int8 weights per channel.

    Activations are uint8, or int8 around zero when `symmetric`. `keep_float` names nodes to leave
    alone, and `extra_options` goes to ONNX Runtime's quantizer.
    """
    if not source.calibration:
        raise NotApplicableError("it is calibrated on real inputs; add --samples")
    model = load_float_model(source.path)
    nodes = [
        node for node in nodes_to_quantize(model.graph, between) if node.name not in keep_float
    ]
    if not any(node.op_type in WEIGHTED for node in nodes):
        raise nothing_to_quantize(model, "Conv, Gemm or MatMul")
    round_weights(model, nodes, source.calibration, top_step(seven_bit_weights), source.folder)
    feeds = iter(source.calibration)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Tensors | None:
            return next(feeds, None)

    types = quantization.QuantType
    return quantize_file(
        quantization.quantize_static,
        model,
        source.folder,
        notes=(SEVEN_BIT_NOTE,) if seven_bit_weights else (),
        calibration_data_reader=Reader(),
        nodes_to_quantize=[node.name for node in nodes],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        per_channel=True,
        reduce_range=seven_bit_weights,
        activation_type=types.QInt8 if symmetric else types.QUInt8,
        weight_type=types.QInt8,
        extra_options={
            "ActivationSymmetric": symmetric,
            # Their int8 kernels can write floats, which spares the scores a rounding.
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
            **(extra_options or {}),
        },
    )


def nodes_to_quantize(graph: ir.Graph, between: Collection[str]) -> list[ir.Node]:
    """The layers with weights, and what lies on the way to a convolution.

    What follows the last layers stays in float. It costs little, and it is where a detector joins
    coordinates in the hundreds to scores below one, which no single int8 range can hold.
    """
    chosen: set[ir.Node] = set()
    leads_to_convolution: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in WEIGHTED and has_weights(node):
            chosen.add(node)
            if node.op_type == "Conv":
                leads_to_convolution.add(node)
        elif node.op_type not in ("Gemm", "MatMul", "Softmax", "LayerNormalization") and any(
            reader in leads_to_convolution for reader in node.successors()
        ):
            leads_to_convolution.add(node)
            if node.op_type in between and node.outputs[0].dtype == ir.DataType.FLOAT:
                chosen.add(node)
    for node in graph:
        # It melts into the convolution before it, whose range then spends nothing on negatives.
        if node.op_type in {"Relu", "Clip"} & set(between) and any(
            writer.op_type == "Conv" and writer in chosen for writer in node.predecessors()
        ):
            chosen.add(node)
    return [node for node in graph if node in chosen]
