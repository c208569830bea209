"""Tells which operators of an ONNX model work on integers."""

import onnx_ir as ir

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_INTEGER_OPERATORS = (
    "QLinear",
    "QGemm",
    "QAttention",
    "DynamicQuantize",
    "MatMulNBits",
    "MatMulInteger",
    "ConvInteger",
    "GatherBlockQuantized",
)
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def is_quantized(node: ir.Node, constant: set[ir.Value]) -> bool:
    if node.op_type in _CONVERSIONS:
        return False
    if node.op_type.startswith(_INTEGER_OPERATORS):
        return True
    inputs = [value for value in node.inputs if value is not None]
    restored = [v for v in inputs if (p := v.producer()) and p.op_type == "DequantizeLinear"]
    if any(value in constant for value in restored):
        return True
    if node.op_type == "Gather" and inputs[0] in constant and inputs[0].dtype in _BYTES:
        return True
    readers = [reader.op_type for value in node.outputs for reader in value.consumers()]
    computed = [value for value in inputs if value not in constant]
    return bool(restored) and restored == computed and set(readers) == {"QuantizeLinear"}
