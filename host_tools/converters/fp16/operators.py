"""Lists the operators that stay in fp32 whatever values they see."""

import onnx_ir as ir

from host_tools.converters.editor import operand
from host_tools.graph.walking import RANDOM_OPERATORS

# These count, rank or place things, and fp16 has whole numbers only up to 2,048.
_NEED_EXACT_VALUES = {"CumSum", "GridSample", "Range", "RoiAlign", "TopK", *RANDOM_OPERATORS}
# TensorRT's ONNX parser assumes fp32 for these. In fp16, it misreads the weights of
# InstanceNormalization (version 8) and the factor of Mean (version 10). It gives the others an
# fp32 constant or result, and version 10 refuses to mix the two types.
_FP32_IN_TENSORRT = {
    *("Celu", "GRU", "InstanceNormalization", "IsInf", "Mean", "MeanVarianceNormalization"),
    "Shrink",
}
ALWAYS_FP32 = _NEED_EXACT_VALUES | _FP32_IN_TENSORRT

# The positions of a recurrent operator's optional inputs.
_SEQUENCE_LENGTHS = 4
_INITIAL_STATES = {"LSTM": (5, 6), "RNN": (5,)}


def tensorrt_needs_fp32(node: ir.Node) -> bool:
    """Return True if TensorRT's ONNX parser mishandles this node in fp16."""
    if node.op_type == "Gemm":
        factors = ("alpha",) if operand(node, 2) is None else ("alpha", "beta")
        attributes = filter(None, map(node.attributes.get, factors))
        return any(attribute.value != 1 for attribute in attributes)
    if states := _INITIAL_STATES.get(node.op_type):
        # The parser fills a missing state, and the steps past a sequence's end, with fp32 zeros.
        lacks_a_state = any(operand(node, position) is None for position in states)
        return lacks_a_state or operand(node, _SEQUENCE_LENGTHS) is not None
    return node.op_type in _FP32_IN_TENSORRT
