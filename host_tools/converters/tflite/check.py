"""Finds what keeps a model from becoming TFLite, as far as is known without converting it."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from host_tools.graph.analysis.integers import narrowing_problem
from host_tools.graph.specs import input_specs
from host_tools.graph.weights import all_graphs
from sdk.base.text import format_limit
from sdk.interface import TensorSpec, format_shape
from sdk.limits import MAX_TFLITE_WEIGHT_BYTES

# The ONNX operators that onnx2tf can lower to TFLite's builtins; a test compares the two lists.
_CONVERTIBLE = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow Cast CastLike Ceil Celu CenterCropPad Clip Col2Im Compress Concat
    ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT DeformConv
    DepthToSpace DequantizeLinear Det Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp
    Expand EyeLike Flatten Floor FusedConv FusedMatMul GRU Gather GatherElements GatherND Gelu
    Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNorm
    GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If
    InstanceNormalization Inverse IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul MatMulInteger Max MaxPool
    MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Min Mish Mod Mul
    MultiHeadAttention Neg NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot
    OptionalHasElement Or PRelu Pad Pow QGemm QLinearAdd QLinearAveragePool QLinearConcat
    QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid
    QLinearSoftmax QuantizeLinear RNN RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    RoiAlign RotaryEmbedding Round STFT Scatter ScatterElements ScatterND Selu Shape Shrink
    Sigmoid Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze StringNormalizer Sub Sum Tan Tanh TensorScatter
    ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Upsample Where Xor
"""
CONVERTIBLE = frozenset(_CONVERTIBLE.split())


def unconvertible(model: ir.Model) -> list[str]:
    """Return a sentence for each obstacle. The converter may still refuse an operator's options."""
    return [*shape_problems(input_specs(model)), *graph_problems(model)]


def shape_problems(inputs: Sequence[TensorSpec]) -> list[str]:
    """Report the inputs that vary in anything but one shared batch size on the first axis."""
    batches = {spec.shape[0] for spec in inputs if spec.shape and isinstance(spec.shape[0], str)}
    first_fixed = 1 if len(batches) == 1 else 0
    free, flags = [], []
    for spec in inputs:
        shape = ("?",) if spec.shape is None else spec.shape
        if spec.shape is None or any(isinstance(size, str) for size in shape[first_fixed:]):
            typed = "x".join(str(size) if isinstance(size, int) else "SIZE" for size in shape)
            free.append(f"'{spec.name}' has shape {format_shape(spec.shape)}")
            flags.append(f"--shape {spec.name}={typed}")
    problem = f"Input {', and '.join(free)}. In TFLite only the batch may vary."
    return [f"{problem} Give the sizes that your app uses: {' '.join(flags)}"] if free else []


def graph_problems(model: ir.Model) -> list[str]:
    functions = {(function.domain, function.name) for function in model.functions.values()}
    unknown = [
        node
        for graph in all_graphs(model)
        for node in graph
        if node.op_type not in CONVERTIBLE
        and node.op_type != "Constant"
        and (node.domain, node.op_type) not in functions
    ]
    problems = []
    for kind, count in Counter(node.op_type for node in unknown).items():
        first = next(node for node in unknown if node.op_type == kind)
        where = f"it makes '{first.outputs[0].name}'" + (f"; {count} nodes" if count > 1 else "")
        problems.append(
            f"The operator {kind} has no TFLite equivalent ({where}). Export the model without "
            "it, or cut it off with `edge extract`."
        )
    if narrowing := narrowing_problem(model, "TFLite"):
        problems.append(narrowing)
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_TFLITE_WEIGHT_BYTES:
        problems.append(
            f"The weights exceed {format_limit(MAX_TFLITE_WEIGHT_BYTES)}, the most for one TFLite "
            "file. See `edge split`."
        )
    return problems
