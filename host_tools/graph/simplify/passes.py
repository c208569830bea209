"""Lists the passes that a user can skip, and their names in the libraries that do the work."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.limits import MIB

MAX_FOLDED_BYTES = 64 * MIB


@dataclass(frozen=True)
class Pass:
    name: str
    description: str


@dataclass(frozen=True)
class LibrarySteps:
    """The libraries' own names for steps, with spaces between them."""

    onnxsim: str = ""
    onnxslim: str = ""
    onnxscript: str = ""
    # The largest tensor that an Expand, a Tile or the like is folded into.
    folded_bytes: int = MAX_FOLDED_BYTES

    def without_folding(self) -> "LibrarySteps":
        lists = (self.onnxsim, self.onnxslim, self.onnxscript)
        sim, slim, script = (names.replace("constant_folding", "") for names in lists)
        return replace(self, onnxsim=sim, onnxslim=slim, onnxscript=script)


# Left out on purpose: fusions into ONNX Runtime's private operators (attention), and
# onnxscript's removal of "+ 0" and "* 1", which also takes a LayerNorm's epsilon of 1e-12 for zero.
# So are two steps that take quadratic time: weight_tying and slice_split_rule.
# eliminate_if_with_const_cond crashes the process on Silero VAD, so onnxscript folds each If.
_TABLE = {
    Pass(
        "inline-functions", "Put the body of each local function in the place of its call"
    ): LibrarySteps(),
    Pass(
        "fold-constants", "Compute ahead what follows from weights and fixed shapes"
    ): LibrarySteps(
        "constant_folding eliminate_shape_op "
        "eliminate_slice_after_shape eliminate_reshape_family_on_constant fuse_concat_into_reshape "
        "eliminate_optional_get_element eliminate_optional_has_element "
        "eliminate_sequence_at_construct eliminate_sequence_length_construct",
        "constant_folding EliminationReshapeAs FusionConcatReshape",
        "constant_folding cast_constant_of_shape_rule cast_constant_of_shape_without_value_rule",
    ),
    Pass(
        "remove-no-ops", "Remove Identity, Dropout, and operators that change nothing"
    ): LibrarySteps(
        "eliminate_identity eliminate_consecutive_idempotent_ops eliminate_nop_cast "
        "eliminate_nop_concat eliminate_nop_dropout eliminate_nop_expand eliminate_nop_flatten "
        "eliminate_nop_pad eliminate_nop_reduce eliminate_nop_reshape eliminate_nop_softmax "
        "eliminate_nop_split eliminate_nop_transpose eliminate_nop_with_unit",
        "dead_node_elimination",
        "no_op_cast_rule no_op_expand_rule no_op_transpose_rule no_op_static_scatter_nd_rule "
        "no_op_dynamic_scatter_nd_rule",
    ),
    Pass("merge-duplicates", "Keep one of each set of equal nodes or weights"): LibrarySteps(
        "eliminate_common_subexpression eliminate_duplicate_initializer",
        "subexpression_elimination",
    ),
    Pass(
        "fuse-batchnorm", "Fuse BatchNormalization into Conv, ConvTranspose or Gemm"
    ): LibrarySteps(
        "fuse_bn_into_conv",
        "FusionConvBN FusionConvTransposeBN",
        "fuse_batchnorm_into_conv_rule fuse_batchnorm_into_conv_transpose_rule "
        "fuse_batchnorm_into_gemm_rule",
    ),
    Pass("fuse-bias", "Fuse a constant Add or Mul into Conv or Gemm"): LibrarySteps(
        "fuse_add_bias_into_conv fuse_mul_into_conv fuse_preceding_mul_into_conv",
        "FusionConvAdd FusionConvTransposeAdd FusionConvMul FusionConvTransposeMul "
        "FusionGemmAdd FusionGemmMul",
    ),
    Pass("fuse-pad", "Fuse Pad into Conv or a pool"): LibrarySteps(
        "fuse_pad_into_conv fuse_pad_into_pool", "FusionPadConv", "fuse_pad_into_conv_rule"
    ),
    Pass("fuse-matmul", "Make one Gemm of MatMul, Add and Transpose"): LibrarySteps(
        "fuse_matmul_add_bias_into_gemm fuse_transpose_into_gemm fuse_qkv "
        "fuse_matmul_add_bias_into_gemm_batched",
        onnxscript="one_reshape_matmul_reshape_rule two_reshapes_matmul_reshape_rule",
    ),
    Pass(
        "fuse-activations", "Use the opset's own operator for a spelled-out norm or activation"
    ): LibrarySteps(
        "fuse_gelu fuse_layer_norm fuse_rms_norm fuse_lp_normalization fuse_rope "
        "fuse_consecutive_log_softmax",
        onnxscript="successive_relu_rule successive_clip_rule successive_clip_relu_rule "
        "successive_relu_clip_rule min_min_rule max_max_rule min_max_rule max_min_rule",
    ),
    Pass("merge-transposes", "Merge chains of Transpose"): LibrarySteps(
        "fuse_consecutive_transposes",
        "EliminationTranspose EliminationTransposeViewTranspose EliminationTransposeAsReshape",
    ),
    Pass("merge-reshapes", "Merge chains of Reshape, Squeeze and Unsqueeze"): LibrarySteps(
        "fuse_consecutive_reshapes fuse_reshape_family fuse_consecutive_squeezes "
        "fuse_consecutive_unsqueezes fuse_consecutive_squeeze_unsqueeze "
        "fuse_consecutive_reduce_unsqueeze eliminate_reshape_around_elementwise",
        "EliminationReshape EliminationUnsqueeze FusionReduce",
        "squeeze_reshape_1d_rule",
    ),
    Pass("merge-concats", "Merge chains of Concat"): LibrarySteps(
        "fuse_consecutive_concats fuse_split_gather_concat", "EliminationConcat"
    ),
    Pass("merge-slices", "Merge chains of Slice"): LibrarySteps(
        "fuse_consecutive_slices", "EliminationSlice"
    ),
    Pass("merge-arithmetic", "Merge chains of Mul, Cast or reductions"): LibrarySteps(
        "fuse_consecutive_mul fuse_consecutive_reduce", onnxscript="cast_cast_rule"
    ),
}

PASSES = tuple(_TABLE)


def steps_without(skip: Collection[str]) -> LibrarySteps:
    """Return the steps of every pass that is not skipped."""
    known = [entry.name for entry in PASSES]
    for name in skip:
        if name not in known:
            raise InputError(f"There is no pass {name!r}. {suggest(name, known)}")
    chosen = [steps for entry, steps in _TABLE.items() if entry.name not in skip]
    return LibrarySteps(
        " ".join(steps.onnxsim for steps in chosen),
        " ".join(steps.onnxslim for steps in chosen),
        " ".join(steps.onnxscript for steps in chosen),
    )
