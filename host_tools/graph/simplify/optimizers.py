"""Runs onnxsim, onnxslim and onnxscript with only the steps that are asked for.

Each function may modify the model that it is given, and returns the simplified one. The libraries
are imported late, because that takes seconds.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.graph.shapes import infer_shapes
from host_tools.graph.simplify.passes import LibrarySteps
from host_tools.graph.simplify.portions import Optimize, through_protobuf
from host_tools.graph.walking import count_operators

# This is onnxscript's own default.
_MAX_ONNXSCRIPT_ELEMENTS = 512 * 512

_BATCHED_GEMM = "fuse_matmul_add_bias_into_gemm_batched"

# onnxsim and onnxslim keep their options in global variables.
_one_at_a_time = threading.Lock()


def run_onnxsim(model: ir.Model, steps: LibrarySteps) -> ir.Model:
    with _one_at_a_time, _hidden("torch"):
        import onnxsim
        from onnxsim import onnxsim_cpp2py_export as core

    wanted = {*steps.onnxsim.split(), "eliminate_deadend", "eliminate_unused_initializer"}
    # The first call also registers the steps that the second lists.
    offered = core._list_other_optimizers() + core._list_optimizers()

    def run(chosen: set[str], proto: onnx.ModelProto) -> onnx.ModelProto:
        result: onnx.ModelProto = onnxsim.simplify(
            proto,
            skipped_optimizers=[name for name in offered if name not in chosen],
            skip_constant_folding="constant_folding" not in chosen,
            tensor_size_threshold=f"{steps.folded_bytes}B",
        )[0]
        return result

    # This step wraps each Gemm in Reshapes, which cancel out in some models and not in others.
    choices = [wanted - {_BATCHED_GEMM}]
    if _BATCHED_GEMM in wanted and any(map(_is_dense_layer, model.graph)):
        choices.append(wanted)
    starts = [*(model.clone() for _ in choices[1:]), model]
    results = map(_through_protobuf, starts, (partial(run, chosen) for chosen in choices))
    return min(results, key=lambda result: count_operators(result).total())


def _is_dense_layer(node: ir.Node) -> bool:
    return node.op_type == "MatMul" and any(
        reader.op_type == "Add" and any(v is not None and v.is_initializer() for v in reader.inputs)
        for reader in node.outputs[0].consumers()
    )


def run_onnxslim(model: ir.Model, steps: LibrarySteps) -> ir.Model:
    import onnxslim
    from onnxslim.core import OptimizationSettings
    from onnxslim.core.pattern.registry import get_fusion_patterns

    wanted = {*steps.onnxslim.split(), "graph_fusion"}
    stages = OptimizationSettings.keys()

    def run(proto: onnx.ModelProto) -> onnx.ModelProto:
        # Its own inference may decide that two sizes which vary are equal. ONNX's does not.
        result: onnx.ModelProto = onnxslim.slim(
            onnx.shape_inference.infer_shapes(proto, data_prop=True),
            no_shape_infer=True,
            skip_optimizations=[name for name in stages if name not in wanted],
            skip_fusion_patterns=[name for name in get_fusion_patterns() if name not in wanted],
            size_threshold=steps.folded_bytes,
        )
        return result

    return _through_protobuf(model, run)


def run_onnxscript(model: ir.Model, steps: LibrarySteps) -> ir.Model:
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    wanted = steps.onnxscript.split()
    infer_shapes(model)
    # Its folding also removes no-ops.
    if "constant_folding" in wanted and "no_op_cast_rule" in wanted:
        most = min(steps.folded_bytes // 8, _MAX_ONNXSCRIPT_ELEMENTS)
        optimizer.fold_constants(model, onnx_shape_inference=False, output_size_limit=most)
    chosen = [getattr(rules, name) for name in wanted if name != "constant_folding"]
    if chosen:
        rewriter.RewritePass(chosen)(model)
    common.RemoveUnusedNodesPass()(model)
    return model


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Make `package` unimportable. onnxsim would spend seconds importing PyTorch for nothing."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


def _through_protobuf(model: ir.Model, run: Optimize) -> ir.Model:
    with _one_at_a_time:
        return through_protobuf(model, run)


OPTIMIZERS: dict[str, Callable[[ir.Model, LibrarySteps], ir.Model]] = {
    "onnxsim": run_onnxsim,
    "onnxslim": run_onnxslim,
    "onnxscript": run_onnxscript,
}
