"""Finds what TensorRT would refuse in a model, without running TensorRT.

The facts are from NVIDIA's ONNX parser for TensorRT 8.5 or 10.15, whichever is stricter. A model
that passes may still fail to build; the device has the last word.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
from onnx import defs

from host_tools.converters.editor import operand
from host_tools.converters.fp16.operators import tensorrt_needs_fp32
from host_tools.graph.analysis.integers import wide_integers
from host_tools.graph.specs import type_name
from host_tools.graph.walking import constants, operator_name
from host_tools.graph.weights import all_graphs

_NEVER = {
    *("AffineGrid", "Bernoulli", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "ConvInteger", "DFT", "Det"),
    *("DynamicQuantizeLinear", "ImageDecoder", "MatMulInteger", "MaxRoiPool", "MaxUnpool"),
    *("MelWeightMatrix", "Multinomial", "NegativeLogLikelihoodLoss", "QLinearConv"),
    *("QLinearMatMul", "RegexFullMatch", "SoftmaxCrossEntropyLoss", "SplitToSequence"),
    *("TfIdfVectorizer", "Unique"),
}
_NEVER_FAMILIES = ("Optional", "Sequence", "String")
# These operators are of opset 17 or before, and yet not in TensorRT 8.5.
_LATER = {
    *("BlackmanWindow", "CastLike", "HammingWindow", "HannWindow", "Hardmax", "IsInf"),
    *("LayerNormalization", "STFT"),
}
_OPSET_OF_JETPACK_5 = 17
_TYPES = {"bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64"}
# The inputs that must be known when the engine is built, by their places.
_CONSTANT_INPUTS = {
    "CumSum": {1: "axis"},
    "InstanceNormalization": {1: "scale", 2: "B"},
    "OneHot": {1: "depth"},
    "Slice": {3: "axes"},
    "Squeeze": {1: "axes"},
    "TopK": {1: "K"},
    "Unsqueeze": {1: "axes"},
}
_UNSIGNED_OR_WIDE = {ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.INT32}


def unsupported(model: ir.Model) -> list[str]:
    """Return one line for each known kind of obstacle, with the nodes that have it."""
    fixed = constants(model.graph)
    ends = [
        f"{value.name!r} is {kind}, which TensorRT cannot take or give"
        for value in dict.fromkeys([*model.graph.inputs, *model.graph.outputs])
        if value.type is not None and (kind := type_name(value.type)) not in _TYPES
    ]
    operators = _grouped(model, lambda node: _operator_faults(node, fixed))
    wide = wide_integers(model)
    narrowed = [f"{wide}, which TensorRT would not keep exact"] if wide else []
    return [*ends, *operators, *narrowed, *quantization_faults(model)]


def quantization_faults(model: ir.Model) -> list[str]:
    return _grouped(model, _quantization_faults)


def _grouped(model: ir.Model, faults_of: Callable[[ir.Node], Iterator[str]]) -> list[str]:
    found = defaultdict(list)
    for node in (node for graph in all_graphs(model) for node in graph):
        if node.op_identifier() not in model.functions:
            for fault in faults_of(node):
                found[f"{operator_name(node)} {fault}"].append(node.name or node.outputs[0].name)
    return [
        f"{fault} ({names[0]!r}{f' and {len(names) - 1} more' if len(names) > 1 else ''})"
        for fault, names in found.items()
    ]


def _operator_faults(node: ir.Node, fixed: set[ir.Value]) -> Iterator[str]:
    kind = node.op_type
    if node.domain or not defs.has(kind):
        if not kind.endswith("_TRT"):  # The plugins that come with TensorRT.
            yield "needs a TensorRT plugin"
        return
    if kind in _NEVER or kind.startswith(_NEVER_FAMILIES):
        yield "is not supported"
    elif kind in _LATER or not defs.has(kind, _OPSET_OF_JETPACK_5):
        yield "needs a later TensorRT than JetPack 5's 8.5"
    takes_fp16 = any(value and value.dtype == ir.DataType.FLOAT16 for value in node.inputs)
    if takes_fp16 and tensorrt_needs_fp32(node):
        yield "must be in fp32"
    for place, role in _CONSTANT_INPUTS.get(kind, {}).items():
        if (value := operand(node, place)) is not None and value not in fixed:
            yield f"needs a constant {role!r}"
    if kind == "MaxPool" and len(node.outputs) > 1 and node.outputs[1].name:
        yield "cannot give its indices"
    if kind.endswith("Pool") and set(_attribute(node, "dilations", ())) - {1}:
        yield "cannot be dilated"
    if kind == "Resize" and _attribute(node, "antialias", 0):
        yield "cannot antialias"
    if _attribute(node, "coordinate_transformation_mode", "") == "tf_crop_and_resize":
        yield "cannot crop"
    if kind == "ScatterND" and _attribute(node, "reduction", "none") != "none":
        yield "cannot reduce"


def _quantization_faults(node: ir.Node) -> Iterator[str]:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return
    given = (operand(node, 1), operand(node, 2))
    scale, zero = (ir.convenience.get_const_tensor(value) if value else None for value in given)
    if scale is not None and not (scale.numpy() > 0).all():
        yield "needs scales above zero"
    if zero is not None and (zero.dtype in _UNSIGNED_OR_WIDE or zero.numpy().any()):
        yield "must be int8 with a zero point of 0, as in the variant onnx-int8-symmetric"


def _attribute(node: ir.Node, name: str, default: Any) -> Any:
    attribute = node.attributes.get(name)
    return default if attribute is None or attribute.is_ref() else attribute.value
