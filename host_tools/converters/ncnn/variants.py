"""The variant `ncnn-fp32`."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.ncnn.pnnx import run_pnnx
from host_tools.converters.ncnn.trials import Trials
from host_tools.converters.tools import needs_extra
from host_tools.graph.analysis.integers import narrowing_problem
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import needs_weights_file, save_model
from host_tools.graph.simplify.passes import MAX_FOLDED_BYTES
from host_tools.graph.simplify.simplification import simplify_model
from sdk.interface import format_shape
from sdk.runtimes.ncnn.backend import MAX_RANK
from sdk.runtimes.ncnn.library import import_runtime, is_installed
from sdk.runtimes.rows import batched_inputs


def to_ncnn_fp32(source: ConverterInput) -> Converted:
    """pnnx reports success whatever it wrote, so the result counts only once it has agreed."""
    _refuse_unusable_tensors(source)
    if not is_installed():
        raise needs_extra("ncnn")
    path = source.folder / "model.onnx"
    model, trials = load_model(source.path), Trials(source)
    trials.require_no_untried_limit(model)
    save_model(_for_one_row(model, source), path)
    converted = run_pnnx(source, path, trials.examples_for_pnnx())
    _refuse_unknown_layers(converted.path)
    trials.require_agreement(converted)
    notes = ("A batch runs one row at a time.",) if batched_inputs(source.inputs) else ()
    return replace(converted, notes=notes)


def _refuse_unusable_tensors(source: ConverterInput) -> None:
    for spec in (*source.inputs, *source.outputs):
        if spec.dtype != "float32":
            raise NotApplicableError(
                f"'{spec.name}' is {spec.dtype}, and ncnn takes and gives only float32."
            )
    for spec in source.inputs:
        if not spec.shape or len(spec.shape) > MAX_RANK + 1:
            raise NotApplicableError(
                f"Input '{spec.name}' has the shape {format_shape(spec.shape)}, and ncnn takes 1 "
                f"to {MAX_RANK} dimensions besides the batch."
            )
    batched = batched_inputs(source.inputs)
    if len({spec.shape[0] for spec in source.inputs if spec.shape and spec.name in batched}) > 1:
        raise NotApplicableError(
            f"The first dimensions of {' and '.join(map(repr, batched))} vary on their own, and "
            "in ncnn they must be one batch. Fix the sizes with --shape."
        )


def _for_one_row(model: ir.Model, source: ConverterInput) -> ir.Model:
    for value in model.graph.inputs:
        # pnnx would drop the first kind and number the rest anew, and it crashes on the second.
        if not value.uses() or value.is_graph_output():
            raise NotApplicableError(
                f"Input '{value.name}' is unused or is an output too, which pnnx cannot convert. "
                "Export the model without that input or output."
            )
    if batched := batched_inputs(source.inputs):
        for value in model.graph.inputs:
            if value.name in batched and value.shape is not None:
                value.shape = ir.Shape([1, *value.shape[1:]])
        model = simplify_model(model, {}, MAX_FOLDED_BYTES)
        if idle := [value.name for value in model.graph.inputs if not value.uses()]:
            raise NotApplicableError(
                f"With a batch of one, the answers do not depend on '{idle[0]}', and ncnn runs one "
                "row at a time. Fix the size of the batch with --shape."
            )
    if problem := narrowing_problem(model, "ncnn"):
        raise NotApplicableError(problem)
    if needs_weights_file(model):
        raise NotApplicableError("The weights are too large for pnnx. See `edge split`.")
    return model


def _refuse_unknown_layers(param: Path) -> None:
    """pnnx writes an operator that it cannot convert as a layer of that name."""
    ncnn = import_runtime()
    lines = param.read_text(errors="replace").splitlines()[2:]
    kinds = {line.split()[0] for line in lines if line.strip()}
    # Its own expressions only feed such a layer, and mean nothing to the user.
    unknown = sorted(kind for kind in kinds if ncnn.layer_to_index(kind) < 0)
    if named := [kind for kind in unknown if not kind.startswith("pnnx.")] or unknown:
        raise NotApplicableError(
            f"These operators have no ncnn layer as this model uses them: {', '.join(named)}. "
            "Export the model without them, or cut them off with `edge extract`."
        )
