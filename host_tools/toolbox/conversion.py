"""`convert`: writes a model in another format, if the result gives the same answers."""

import dataclasses
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from host_tools.base.options import flag
from host_tools.base.worker import BuildWorker
from host_tools.builder.options import for_build, given_options
from host_tools.builder.variants import CONVERTED_FAMILIES, RECIPES, VariantRecipe
from host_tools.converters.base import Converted
from host_tools.converters.tensorrt.engine import build_engine
from host_tools.converters.tflite.graph import Graph
from host_tools.evaluation.options import EvaluationOptions
from host_tools.graph.checking.equivalence import Check
from host_tools.graph.checking.staging import write_checked
from host_tools.graph.files.loading import load_model
from host_tools.models.identify import IdentifiedModel, Model
from host_tools.models.pytorch.export import export_onnx, export_torchscript
from host_tools.samples.options import has_samples
from host_tools.toolbox.comparing.comparison import compare
from host_tools.toolbox.export_samples import sample_reader
from host_tools.toolbox.job import ToolJob, open_job, refuse_inaccurate
from host_tools.toolbox.options import check_tool_options
from host_tools.toolbox.sources import Buildable, export_keywords, make_buildable
from sdk.base.files import replacing, sha256_of_file
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import suggest
from sdk.bundle.manifest import Accuracy, Binding, Verdict
from sdk.errors import ChildError, ConversionError, InferenceError, InputError
from sdk.interface import TensorSpec
from sdk.runtimes.ends import Ends
from sdk.runtimes.model_formats import ONNX, PYTORCH, TENSORRT, TFLITE, ModelFormat
from sdk.runtimes.paired_files import weights_line

# What `to` may be, and the format of the file that it writes.
_FORMATS = {"onnx": ONNX, "torchscript": PYTORCH, **CONVERTED_FAMILIES, "tensorrt": TENSORRT}
_ENGINE_PRECISIONS = ("fp32", "fp16", "int8")
_ADVICE = "Try a higher --precision or more samples, or set the limit with --max-drop or --min-snr."
_NOT_COMPARED = (
    "It was not compared on the samples, which cannot be done with a state, fixed numbers or noise."
)


@dataclass(frozen=True)
class StoredTensor:
    """An input or output as a TFLite runtime shows it, to a caller that does not use `sdk`."""

    name: str
    # The tensor in the file, which is `original.transpose(axes)`.
    tensor: TensorSpec
    axes: tuple[int, ...] | None
    # If the tensor is quantized, its real value is `(stored - zero_point) * scale`.
    scale: float | None
    zero_point: int | None


@dataclass(frozen=True)
class ExportCheck:
    """How an export was compared with the PyTorch model itself."""

    # One of "trace", "script" or "torch.export".
    method: str
    input_shapes: tuple[dict[str, tuple[int, ...]], ...]
    snr_db: float


@dataclass(frozen=True, kw_only=True)
class Conversion:
    path: Path
    # The file of external ONNX weights, which must be kept beside the model.
    weights: Path | None = None
    format: str
    # This is None for a PyTorch export, which keeps the model's own precision.
    precision: str | None = None
    size: int
    # The inputs and outputs are listed as `sdk.load` presents them.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stored: tuple[StoredTensor, ...] = ()
    # At least one of `accuracy` and `export` is set.
    accuracy: Accuracy | None = None
    export: ExportCheck | None = None
    notes: tuple[str, ...] = ()


def convert(
    model: Model,
    output: str | os.PathLike[str],
    *,
    to: str,
    precision: str | None = None,
    opset: int | None = None,
    progress: Progress = ignore_progress,
    **options: Unpack[EvaluationOptions],
) -> Conversion:
    """Convert an ONNX or PyTorch model to the format `to`, and write it to `output`.

    `to` is "onnx", "torchscript", "tflite", "edgetpu", "ncnn" or "tensorrt". By default TFLite is
    int8 if there are samples and fp32 if not, and a TensorRT engine is fp16. If the result does
    not give the model's answers, nothing is written and `ConversionError` is raised.
    """
    check_tool_options(options)
    _check_choices(to, precision, opset, options)
    chosen, path = for_build(options), Path(output)
    written = _FORMATS[to]
    with open_job(model, path, written, chosen) as (found, folder):
        if written in (ONNX, PYTORCH):
            return _export(found, path, to, opset, options, folder, progress)
        if found.format == TFLITE and to != "edgetpu":
            raise InputError("A TFLite file converts only --to edgetpu. Give the ONNX model.")
        source = make_buildable(found, chosen, folder, progress)
        with BuildWorker(progress) as worker:
            if written == TENSORRT:
                return _to_engine(source, path, precision, folder, worker)
            recipes = _recipes_by_precision(to)
            usual = "int8" if "int8" in recipes and has_samples(options) else None
            recipe = recipes[precision or usual or next(iter(recipes))]
            if recipe.needs_samples and found.format != TFLITE and not has_samples(options):
                raise InputError("int8 is calibrated on real inputs. Add --samples.")
            return _to_variant(source, path, recipe, folder, worker)


def _recipes_by_precision(to: str) -> dict[str, VariantRecipe]:
    recipes = RECIPES.values() if to in CONVERTED_FAMILIES else ()
    return {each.precision: each for each in recipes if each.family == to and not each.fp16_of}


def _check_choices(
    to: str, precision: str | None, opset: int | None, options: EvaluationOptions
) -> None:
    if to not in _FORMATS:
        raise InputError(f"There is no format {to!r}. {suggest(str(to), _FORMATS)}")
    written = _FORMATS[to]
    precisions = _ENGINE_PRECISIONS if written == TENSORRT else _recipes_by_precision(to)
    if precision is not None and precision not in precisions:
        fix = f"Give {' or '.join(precisions)}." if precisions else "Use `edge quantize` for that."
        raise InputError(f"--to {to} has no --precision {precision}. {fix}")
    unused = ["opset"] if opset is not None and written != ONNX else []
    unused += ["set"] if options.get("set") and written == ONNX else []
    if written == PYTORCH or (written == ONNX and not has_samples(options)):
        unused += [name for name in given_options(options) if name not in export_keywords(options)]
    if unused:
        raise InputError(f"--to {to} would ignore {flag(unused[0])}. Leave it out.")


def _export(
    found: IdentifiedModel,
    path: Path,
    to: str,
    opset: int | None,
    options: EvaluationOptions,
    folder: Path,
    progress: Progress,
) -> Conversion:
    if found.format != PYTORCH:
        hint = "Use `edge simplify` or `edge quantize`." if found.format == _FORMATS[to] else ""
        raise InputError(
            f"Only a PyTorch model converts --to {to}, and this is {found.format.noun}. "
            + (hint or "Give the module, or its TorchScript or .pt2 file.")
        )
    progress("Exporting from PyTorch")
    accuracy, weights = None, None
    if _FORMATS[to] == PYTORCH:
        export = export_torchscript(found.model, path, **export_keywords(options))
        size, notes = path.stat().st_size, export.notes
    else:
        keywords = export_keywords(options)
        if opset is not None:
            keywords["opset"] = opset
        keywords["samples"] = sample_reader(options, folder)
        export = export_onnx(found.model, folder / "exported.onnx", **keywords)
        notes = export.notes
        if has_samples(options) and (export.state or export.fixed or export.draws_noise):
            notes += (_NOT_COMPARED,)
        elif has_samples(options):
            comparison = compare(found.model, export.path, progress=progress, **options)
            accuracy, notes = comparison.accuracy, (*notes, *comparison.notes)
            refuse_inaccurate(accuracy, "The model may branch on values: script it, and try again.")
        written = write_checked(load_model(export.path), path, lambda _: Check("loaded"))
        size, weights = written.size, written.weights
    return Conversion(
        path=path,
        weights=weights,
        format=to,
        size=size,
        inputs=export.inputs,
        outputs=export.outputs,
        accuracy=accuracy,
        export=ExportCheck(export.method, export.checked_shapes, export.snr_db),
        notes=tuple(dict.fromkeys(notes)),
    )


def _to_variant(
    source: Buildable, path: Path, recipe: VariantRecipe, folder: Path, worker: BuildWorker
) -> Conversion:
    named = source._replace(options=for_build(source.options, variants=[recipe.name]))
    job = ToolJob(named, folder, worker, recipe.calibrates)
    original = job.original
    if original.is_ready_made and original.precision != "int8":
        raise InputError("The Edge TPU runs only int8. Give the ONNX model, with --samples.")
    converted, accuracy = job.make(recipe)
    refuse_inaccurate(accuracy, _ADVICE)
    bindings = (converted.input_bindings, converted.output_bindings)
    ends = Ends(original.inputs, original.outputs, original.judged, *bindings)
    if original.is_ready_made:  # The compiler keeps the names that a record refers to.
        ends = original.format.recorded_ends(original.path) or ends
    if recipe.format.append_ends:
        draft = Path(shutil.copyfile(converted.path, folder / "result"))
        recipe.format.append_ends(draft, ends)
        if converted.weights:
            with draft.open("ab") as file:
                file.write(weights_line(sha256_of_file(converted.weights)))
        converted = dataclasses.replace(converted, path=draft)
    notes = [*job.notes, *converted.notes]
    if converted.mapped_operators:
        notes += [
            "{} of {} operators run on the Edge TPU".format(*converted.mapped_operators),
            "the answers checked are those of the int8 file that the compiler was given; on a "
            "computer with an Edge TPU, `edge compare` checks the compiled one",
        ]
    return Conversion(
        path=path,
        format=recipe.family,
        precision=recipe.precision,
        weights=recipe.format.weights_beside(path),
        stored=_stored(Graph(converted.path), ends) if recipe.format == TFLITE else (),
        size=publish(converted, recipe.format, path),
        inputs=ends.inputs,
        outputs=ends.outputs,
        accuracy=accuracy,
        notes=tuple(notes),
    )


def _stored(graph: Graph, ends: Ends) -> tuple[StoredTensor, ...]:
    def stored(binding: Binding, indices: list[int]) -> StoredTensor:
        index = next(index for index in indices if graph.name(index) == binding.tensor)
        spec = TensorSpec(binding.tensor, graph.dtype(index), graph.shape(index))
        scale, zero_point = graph.quantization(index) or (None, None)
        return StoredTensor(binding.name, spec, binding.axes, scale, zero_point)

    return (
        *(stored(binding, graph.inputs) for binding in ends.input_bindings),
        *(stored(binding, graph.outputs) for binding in ends.output_bindings),
    )


def _to_engine(
    source: Buildable, path: Path, precision: str | None, folder: Path, worker: BuildWorker
) -> Conversion:
    job = ToolJob(source, folder, worker, calibrate=precision != "fp32")
    original, samples = job.original, job.evaluator.samples
    precision = precision or ("int8" if original.precision == "int8" else "fp16")
    simplified = job.builder.convert(RECIPES["onnx-fp32"])
    # The sizes of synthetic inputs are guesses, which must not decide what the engine takes.
    real = () if samples.synthetic else samples.feeds
    shapes = {spec.name: [feeds[spec.name].shape for feeds in real] for spec in original.inputs}
    engine = build_engine(
        simplified.path,
        folder / "result.engine",
        precision=precision,
        example_shapes=shapes,
        samples=job.evaluator.calibration,
        progress=worker.progress,
    )
    worker.progress("Checking the engine")
    on_gpu = replace(
        job.runner_config, path=str(engine.path), runtime="tensorrt", provider="tensorrt"
    )
    try:
        accuracy = job.evaluator.verdict(job.evaluator.run(on_gpu), on_gpu)
        if accuracy.verdict != Verdict.INACCURATE and precision != "fp32":
            accuracy = job.probe_beyond_samples(on_gpu, Converted(engine.path), accuracy)
    except (InferenceError, ChildError) as cause:
        raise ConversionError(f"The engine does not run, so it was not written: {cause}") from cause
    refuse_inaccurate(accuracy, _ADVICE)
    notes = [*job.notes, *simplified.notes, *engine.notes]
    notes.append(f"it loads only with TensorRT {engine.tensorrt}, on a GPU like this {engine.gpu}")
    if engine.shapes:
        notes.append(f"it takes {engine.shapes}")
    added = tuple(spec for spec in original.judged if spec not in original.outputs)
    if added:
        names = ", ".join(spec.name for spec in added)
        notes.append(f"it also gives {names}, on which it was judged, before the final selection")
    return Conversion(
        path=path,
        format="tensorrt",
        precision=precision,
        size=publish(Converted(engine.path), TENSORRT, path),
        inputs=original.inputs,
        outputs=(*original.outputs, *added),
        accuracy=accuracy,
        notes=tuple(notes),
    )


def publish(converted: Converted, model_format: ModelFormat, path: Path) -> int:
    """Copy the result to `path`, with its weights if they are a second file. Returns the size."""
    weights, size = model_format.weights_beside(path), 0
    if weights and converted.weights:
        # Remove the old model first, so that it is never paired with the new weights.
        path.unlink(missing_ok=True)
        size = _copy(converted.weights, weights)
    return size + _copy(converted.path, path)


def _copy(draft: Path, path: Path) -> int:
    with draft.open("rb") as source, replacing(path) as file:
        shutil.copyfileobj(source, file)
    return draft.stat().st_size
