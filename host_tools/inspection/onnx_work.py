"""Counts the multiply-adds of convolutions, matrix products and recurrent layers."""

import math
from collections import Counter

import onnx_ir as ir

from host_tools.graph.shapes import infer_shapes, is_fixed
from host_tools.graph.walking import bodies, operator_name

# The input that holds each convolution's kernel.
_KERNELS = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_PRODUCTS = {
    "DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulInteger",
    "MatMulIntegerToFloat", "MatMulNBits", "QGemm", "QLinearMatMul",
}  # fmt: skip
_NOT_MODELLED = (
    "Attention",
    "DeformConv",
    "GroupQueryAttention",
    "MultiHeadAttention",
    "QAttention",
)
_SHAPE_ARITHMETIC_ELEMENTS = 16


class _UnknownSizeError(Exception):
    pass


def multiply_adds(model: ir.Model) -> tuple[Counter[str], int]:
    """Return the count by operator, and how many nodes were not counted. Modifies `model`."""
    counts, uncounted = _of_graph(model.graph)
    if uncounted and all(is_fixed(value.shape) for value in model.graph.inputs):
        from onnxscript import optimizer

        # ONNX's inference stops at most shapes that the graph itself computes.
        limit = _SHAPE_ARITHMETIC_ELEMENTS
        try:
            optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=limit)
        except (RuntimeError, ir.passes.PassError):
            return counts, uncounted
        infer_shapes(model)
        return _of_graph(model.graph)
    return counts, uncounted


def _of_graph(graph: ir.Graph) -> tuple[Counter[str], int]:
    counts: Counter[str] = Counter()
    uncounted = 0
    for node in graph:
        # Only one branch of an If runs. A loop's body counts once.
        inner = [_of_graph(body) for body in bodies(node)]
        if inner:
            counts += max((found for found, _ in inner), key=lambda found: found.total())
            uncounted += sum(missed for _, missed in inner)
        try:
            counts[operator_name(node)] += _of_node(node)
        except (_UnknownSizeError, LookupError):
            uncounted += 1
    return counts, uncounted


def _of_node(node: ir.Node) -> int:
    kind, inputs = node.op_type, node.inputs
    if kind in _KERNELS:
        return math.prod(_sizes(node.outputs[0])) * math.prod(_sizes(inputs[_KERNELS[kind]])[1:])
    if kind == "ConvTranspose":
        return math.prod(_sizes(inputs[0])) * math.prod(_sizes(inputs[1])[1:])
    if kind in _PRODUCTS:
        depth = _sizes(inputs[0])[-2 if node.attributes.get_int("transA", 0) else -1]
        return math.prod(_sizes(node.outputs[0])) * depth
    if kind in ("GRU", "LSTM", "RNN"):
        weights = math.prod(_sizes(inputs[1])) + math.prod(_sizes(inputs[2]))
        return math.prod(_sizes(inputs[0])[:2]) * weights
    if kind == "Einsum" and len(inputs) > 1:
        terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0]
        if "." in terms or len(inputs) > 2:
            raise _UnknownSizeError
        letters = zip(terms.replace(",", ""), _sizes(inputs[0]) + _sizes(inputs[1]), strict=False)
        return math.prod(dict(letters).values())
    if kind in _NOT_MODELLED:
        raise _UnknownSizeError
    return 0


def _sizes(value: ir.Value | None) -> tuple[int, ...]:
    if value is None or value.shape is None or not is_fixed(value.shape):
        raise _UnknownSizeError
    return value.shape.numpy()
