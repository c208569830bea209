"""Bounds the values of a tensor, from the bounds of its operator's inputs.

No bound can be proved for sizes or for a network's activations. They get a typical bound, `USUAL`,
so that only what the graph then does to them counts.
"""

import math
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from host_tools.graph.weights import is_bulky

USUAL = 4096

# For each operator, the inputs whose values it passes on unchanged. None stands for all inputs.
MOVES: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Cast", "CastLike", "Compress", "DepthToSpace", "Expand", "Flatten"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Identity", "Reshape"), (0,)),
    **dict.fromkeys(("ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze"), (0,)),
    **dict.fromkeys(("Tile", "Transpose", "Trilu", "Unsqueeze"), (0,)),
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SplitToSequence"), (0,)),
    **dict.fromkeys(("Pad", "Scatter", "ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("Concat", "SequenceConstruct"), None),
    "SequenceInsert": (0, 1),
    "Where": (1, 2),
    "OneHot": (2,),
}
_KEEPS_BOUNDS = {"Ceil", "Floor", "ReduceMax", "ReduceMean", "ReduceMin", "Round", "TopK", "Unique"}
_PLACES = {"ArgMax", "ArgMin", "MaxPool", "NonMaxSuppression", "NonZero"}
_WITHIN_ONE = {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
_QUANTIZED = {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"}
_MASK_NAME = re.compile(r"(?<![a-z])masks?(?![a-z])")
_LENGTH_NAME = re.compile(r"(?<![a-z])(seq)?len(gth)?s?(?![a-z])")


class ValueOrigin(IntEnum):
    """What a tensor's values depend on. A result has the highest origin of its operands."""

    WEIGHTS = 0
    SIZES = 1
    VALUES = 2


class Bounds(NamedTuple):
    low: float
    high: float
    origin: ValueOrigin

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def hull(parts: Iterable[Bounds]) -> Bounds:
    lows, highs, origins = zip(*parts, strict=True)
    return Bounds(min(lows), max(highs), max(origins))


def around_zero(peak: float, origin: ValueOrigin) -> Bounds:
    return Bounds(-peak, peak, origin)


def is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def within_type(bounds: Bounds, value: ir.Value) -> Bounds:
    if value.dtype == ir.DataType.BOOL:
        return Bounds(0, 1, bounds.origin)
    if value.dtype is None or not is_integer(value):
        return bounds
    low, high = float(value.dtype.min), float(value.dtype.max)
    if bounds.low > high or bounds.high < low:
        return Bounds(low, high, bounds.origin)
    return Bounds(max(bounds.low, low), min(bounds.high, high), bounds.origin)


def input_bounds(value: ir.Value) -> Bounds:
    """Bound a graph input by its type, or by its name if that suggests a mask or a length."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", value.name or "").lower()
    if _MASK_NAME.search(name):
        return Bounds(0, 1, ValueOrigin.VALUES)
    if _LENGTH_NAME.search(name):
        return Bounds(0, USUAL, ValueOrigin.VALUES)
    # A runtime that narrows refuses an integer input beyond 32 bits: see `check_32_bits`.
    limit = 2**31 - 1 if is_integer(value) else math.inf
    return within_type(around_zero(limit, ValueOrigin.VALUES), value)


def stored_bounds(tensor: ir.TensorProtocol) -> Bounds:
    """Bound a weight. Large weights are not read, unless they are tables of wide integers."""
    is_table = tensor.dtype.is_integer() and tensor.dtype.bitwidth >= 32
    if tensor.dtype == ir.DataType.STRING or (is_bulky(tensor) and not is_table):
        return around_zero(1, ValueOrigin.WEIGHTS)
    values = tensor.numpy()
    if values.dtype.kind not in "biuf" or not values.size or np.isnan(values).any():
        return around_zero(1, ValueOrigin.WEIGHTS)
    return Bounds(float(values.min()), float(values.max()), ValueOrigin.WEIGHTS)


def moved_places(node: ir.Node) -> Sequence[int]:
    """Return the indices of the inputs that the node only moves, or () if it computes."""
    if node.domain or node.attributes.get_string("reduction", "none") != "none":
        return ()
    places = MOVES.get(node.op_type, ())
    return [i for i, x in enumerate(node.inputs) if x and (places is None or i in places)]


def only_counts(node: ir.Node, result: ir.Value) -> bool:
    """Whether an integer result is a size, an index or a quantized value, whatever the inputs."""
    kind = node.op_type
    if kind in ("TopK", "Unique"):
        return result is not node.outputs[0]
    return bool(node.domain) or kind in (*_PLACES, *_QUANTIZED, "Shape", "Size")


def result_bounds(node: ir.Node, result: ir.Value, read: Sequence[Bounds | None]) -> Bounds:
    """Bound `result`. `read` has the bounds of the node's inputs, with None for omitted ones."""
    kind, given = node.op_type, [each for each in read if each is not None]
    origin = max((each.origin for each in given), default=ValueOrigin.WEIGHTS)
    if kind in ("Shape", "Size"):
        return Bounds(0, USUAL, ValueOrigin.SIZES)
    if kind in ("Constant", "ConstantOfShape"):
        return _filling(node)
    if places := moved_places(node):
        found = hull(each for place in places if (each := read[place]))
    elif is_integer(result) and only_counts(node, result):
        found = Bounds(0, _places(node), origin)
    elif given and (computed := _computed(node, read, given, is_integer(result))):
        found = computed
    else:
        found = hull(given) if is_integer(result) and given else around_zero(USUAL, origin)
    if origin == ValueOrigin.SIZES and found.peak > USUAL:
        found = around_zero(USUAL, origin)
    return within_type(found._replace(origin=origin), result)


def _filling(node: ir.Node) -> Bounds:
    for attribute in node.attributes.values():
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        return stored_bounds(attribute.value if is_tensor else ir.tensor(attribute.value))
    return Bounds(0, 0, ValueOrigin.WEIGHTS)


def _places(node: ir.Node) -> int:
    """Return the longest axis of the first input, which bounds any index into it."""
    shape = node.inputs[0].shape if node.inputs and node.inputs[0] else None
    return max((size if isinstance(size, int) else USUAL for size in shape or ()), default=USUAL)


def _terms(node: ir.Node) -> float:
    """Return how many values go into one sum."""
    before, after = (value.shape if value else None for value in (node.inputs[0], node.outputs[0]))
    if before is None or after is None or not node.op_type.startswith("Reduce"):
        return _places(node)
    if before.is_dynamic() or after.is_dynamic():
        return _places(node)
    return math.prod(before.numpy()) / max(math.prod(after.numpy()), 1)


def _computed(
    node: ir.Node, read: Sequence[Bounds | None], given: list[Bounds], whole: bool
) -> Bounds | None:
    """Apply the operator's rule for bounds, or return None if it has none."""
    a, b, origin = given[0], given[-1], ValueOrigin.VALUES
    match node.op_type:
        case kind if kind in _KEEPS_BOUNDS:
            return a
        case kind if kind in _WITHIN_ONE:
            return around_zero(1, origin)
        case "Abs" | "Neg" | "Relu":
            return around_zero(a.peak, origin)
        case "Add" | "Sum" | "Sub" | "BitwiseOr" | "BitwiseXor" | "BitwiseAnd":
            return around_zero(sum(each.peak for each in given), origin)
        case "Mul":
            return around_zero(_product(a, b, whole), origin)
        case "Div" if b.origin == ValueOrigin.WEIGHTS and (b.low > 0 or b.high < 0):
            return around_zero(a.peak / min(abs(b.low), abs(b.high)), origin)
        case "Div":
            return around_zero(a.peak, origin)
        case "Mod":
            return around_zero(b.peak, origin)
        case "Min":
            return Bounds(min(x.low for x in given), min(x.high for x in given), origin)
        case "Max":
            return Bounds(max(x.low for x in given), max(x.high for x in given), origin)
        case "Clip":
            floor, cap = (*read[1:], None, None)[:2]
            low = floor.low if floor else node.attributes.get_float("min", -math.inf)
            high = cap.high if cap else node.attributes.get_float("max", math.inf)
            return Bounds(min(max(a.low, low), high), max(min(a.high, high), low), origin)
        case "Range":
            return hull(given[:2])
        case "CumSum" | "ReduceL1" | "ReduceSum" if whole:
            return around_zero(a.peak * _terms(node), origin)
        case "Einsum" | "Gemm" | "MatMul" | "ReduceSumSquare" if whole:
            other = given[1] if len(given) > 1 and node.op_type != "ReduceSumSquare" else a
            return around_zero(_product(a, other, whole) * _terms(node), origin)
        case "Pow" if whole:
            return around_zero(_power(a.peak, b.high), origin)
        case "ReduceProd" if whole:
            return around_zero(_power(a.peak, _terms(node)), origin)
        case "BitShift" if node.attributes.get_string("direction") == "LEFT":
            return around_zero(_product(a, around_zero(_power(2, b.high), origin), whole), origin)
    return None


def _product(a: Bounds, b: Bounds, whole: bool) -> float:
    if not (a.peak and b.peak):
        return 0
    origins = {a.origin, b.origin}
    # An index times a size is another index, and two activations make a third.
    stays_usual = ValueOrigin.WEIGHTS not in origins and (ValueOrigin.SIZES in origins or not whole)
    return max(a.peak, b.peak) if stays_usual else a.peak * b.peak


def _power(base: float, exponent: float) -> float:
    return math.exp2(min(math.log2(max(base, 1)) * max(exponent, 1), 64))
