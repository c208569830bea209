"""Names the operators of a TFLite file that the Edge TPU compiler will leave to the CPU.

The limits are those published for compiler 16. Only the compiler knows them all: it also declines
operators for their size, and everything that follows an operator it cannot map.
"""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from host_tools.converters.tflite.graph import Graph, Operator
from sdk.runtimes.litert.edgetpu import CUSTOM_OPERATOR

# The operators that map, by the newest version that TFLite had when the compiler was released.
_BY_NEWEST_VERSION = {
    1: "EXPAND_DIMS PRELU RELU_N1_TO_1 RESHAPE",
    2: "L2_NORMALIZATION RSQRT SPACE_TO_DEPTH SQUARED_DIFFERENCE SQUEEZE SUM",
    3: "AVERAGE_POOL_2D CONCATENATION LOGISTIC MAX_POOL_2D MEAN PACK REDUCE_MAX REDUCE_MIN RELU "
    "RELU6 SOFTMAX TANH TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM",
    4: "ADD MAXIMUM MINIMUM PAD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SPLIT",
    5: "CONV_2D MUL SLICE SUB TRANSPOSE",
    6: "DEPTHWISE_CONV_2D STRIDED_SLICE",
    9: "FULLY_CONNECTED",
}
_NEWEST = {kind: number for number, kinds in _BY_NEWEST_VERSION.items() for kind in kinds.split()}
_NEWEST["QUANTIZE"] = 2  # Users report that compiler 16 cannot read version 3.
_MAX_SOFTMAX_VALUES = 16_000
# Coral publishes no limit for a resize. These are the least that the compiler is known to decline.
_DECLINED_RESIZE_SIDE, _DECLINED_RESIZE_FACTOR = 512, 15


@dataclass(frozen=True)
class Unmapped:
    operator: str
    count: int
    reason: str

    def __str__(self) -> str:
        return f"{self.count} {self.operator} ({self.reason})"


def unmapped_operators(tflite_path: Path) -> list[Unmapped]:
    """List them in running order. The first matters most, since all after it runs on the CPU."""
    graph = Graph(tflite_path)
    found = Counter(
        (graph.kind(operator), reason)
        for operator in graph.operators
        if graph.kind(operator) != CUSTOM_OPERATOR
        and (reason := _general_limit(graph, operator) or _own_limit(graph, operator))
    )
    return [Unmapped(kind, count, reason) for (kind, reason), count in found.items()]


def _general_limit(graph: Graph, operator: Operator) -> str | None:
    kind, version = graph.kind(operator), graph.code(operator).version
    tensors = [*graph.variables(operator), *operator.outputs]
    # An LSTM's cell state is int16, and maps all the same.
    types = (graph.dtype(index) for index in tensors if not graph.tensors[index].isVariable)
    other_types = [dtype for dtype in types if dtype not in ("int8", "uint8")]
    if kind == "BATCH_MATMUL" and not other_types:
        return "it is not listed as supported, though it sometimes maps"
    if kind not in _NEWEST and kind not in ("DEQUANTIZE", "TILE"):
        return "the Edge TPU has no such operator"
    if other_types:
        return f"it works on {other_types[0]}, not 8-bit integers"
    if version > _NEWEST.get(kind, version):
        return f"version {version} is too new for the compiler, which will refuse the whole file"
    if any(-1 in (graph.tensors[index].shapeSignature or ()) for index in tensors):
        return "its shape is not fixed"
    for shape in map(graph.shape, tensors):
        if math.prod(shape[:-3]) > 1:
            return f"in shape {shape}, only the last three dimensions may exceed 1"
    return None


def _own_limit(graph: Graph, operator: Operator) -> str | None:
    kind, options = graph.kind(operator), operator.builtinOptions
    shape = graph.shape(operator.inputs[0])
    constants = [graph.constant(i) for i in operator.inputs if graph.is_constant(i)]
    match kind:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" | "TRANSPOSE_CONV" if (
            not graph.is_constant(operator.inputs[1])
        ):
            return "its weights are not constant"
        case "CONV_2D" | "DEPTHWISE_CONV_2D" if options.dilationHFactor != options.dilationWFactor:
            return "its dilation differs between height and width"
        case "CONV_2D" if graph.shape(operator.inputs[1])[-1] != shape[-1]:
            return "it has groups, which the compiler cannot read"
        case "FULLY_CONNECTED" if not graph.quantization(operator.inputs[1]):
            return "its weights have a scale for each channel, which the compiler predates"
        case "FULLY_CONNECTED" | "SOFTMAX" if math.prod(graph.shape(operator.outputs[0])[:-1]) > 1:
            return "its result has more than one row"
        case "SOFTMAX" if shape[-1] > _MAX_SOFTMAX_VALUES:
            return f"it has more than {_MAX_SOFTMAX_VALUES} values"
        case "AVERAGE_POOL_2D" | "MAX_POOL_2D" | "CONCATENATION" if (
            graph.activation(operator) != "NONE"
        ):
            return "it has a fused activation"
        case "CONCATENATION" if constants:
            stored = next(filter(graph.is_constant, operator.inputs))
            zero = (graph.quantization(stored) or (0, 0))[1]
            if len(operator.inputs) > 2 or (constants[0] != zero).any():
                return "a constant input must be all zeros, and one of two"
        case "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" if constants and shape:
            axes = constants[-1] % len(shape)
            if 0 in axes and len(shape) > 1:
                return "it reduces the batch"
            if kind == "MEAN" and len(shape) - 1 in axes and shape[-1] % 4:
                return f"it averages {shape[-1]} channels, which is not a multiple of 4"
        case "PAD" if constants and constants[-1][0].any():
            return "it pads the batch"
        case "PACK" if options is None or options.axis % (len(shape) + 1) == 0:
            return "it stacks along the batch"
        case "SPLIT" if constants and constants[0] % len(graph.shape(operator.inputs[1])) == 0:
            return "it splits the batch"
        case "STRIDED_SLICE" if constants and (constants[-1] != 1).any():
            return "its stride is not 1"
        # Coral does not list TILE, but its own DeepLab has one that broadcasts, and that maps.
        case "TILE" if any(old not in (1, new) for old, new in _sizes(graph, operator)):
            return "it repeats an axis of more than one value"
        case "RESIZE_BILINEAR" if any(
            new > old and (new >= _DECLINED_RESIZE_SIDE or new >= _DECLINED_RESIZE_FACTOR * old)
            for old, new in _sizes(graph, operator)
        ):
            return "the compiler declines a resize this large, to keep its precision"
        case "PRELU" if math.prod(graph.shape(operator.inputs[1])[:-1]) > 1:
            return "its slope varies within a channel"
    return None


def _sizes(graph: Graph, operator: Operator) -> list[tuple[int, int]]:
    """Return each axis's size before and after an operator that keeps the rank."""
    before, after = graph.shape(operator.inputs[0]), graph.shape(operator.outputs[0])
    return list(zip(before, after, strict=False))
