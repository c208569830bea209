"""`quantize`: writes one smaller ONNX file, and measures its accuracy and speed."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import onnx_ir as ir
from msgspec.structs import replace

from host_tools.base.memory import collecting_rarely
from host_tools.base.worker import BuildWorker
from host_tools.builder.options import for_build
from host_tools.builder.variants import RECIPES, VariantRecipe
from host_tools.converters.opsets import opset_of
from host_tools.evaluation.options import EvaluationOptions
from host_tools.graph.checking.equivalence import Check
from host_tools.graph.checking.staging import write_checked
from host_tools.graph.cutting import with_header_of
from host_tools.graph.files.loading import load_model, size_of
from host_tools.models.identify import Model
from host_tools.samples.options import has_samples
from host_tools.toolbox.coverage import Coverage, check_mode, coverage
from host_tools.toolbox.job import ToolJob, open_job, refuse_inaccurate
from host_tools.toolbox.options import check_tool_options
from host_tools.toolbox.sources import make_buildable
from host_tools.toolbox.speed import Speed, measure_speed
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.manifest import Accuracy, Verdict
from sdk.errors import InputError
from sdk.hardware.targets import find_target
from sdk.runtimes.model_formats import ONNX, TFLITE

_RECIPES = {
    # A build skips this variant for a convolutional model. Here the user has asked for it.
    "dynamic": dataclasses.replace(
        RECIPES["onnx-int8-dynamic"],
        converter="host_tools.converters.int8.dynamic:quantize_dynamic",
    ),
    "static": RECIPES["onnx-int8"],
    "fp16": RECIPES["onnx-fp16"],
}
_IF_NOT_FASTER = {
    "dynamic": "Convolutions gain only from --mode static.",
    "static": "Small layers gain little from int8; `edge deploy` races the variants on the device.",
    "fp16": "fp16 is for GPUs, and otherwise only makes the file smaller.",
}
# Timings this close are a tie.
_TIE = 0.05


@dataclass(frozen=True)
class Quantized:
    path: Path
    # The file of external weights, which must be kept beside the model.
    weights: Path | None
    mode: str
    size_before: int
    size: int
    # The operators of the simplified graph, which is the graph that gets quantized.
    operators: tuple[Coverage, ...]
    accuracy: Accuracy
    speed: Speed
    # Reasons not to use the file as it is: it is slower, unproven or inaccurate.
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@collecting_rarely()
def quantize(
    model: Model,
    output: str | os.PathLike[str],
    *,
    mode: str,
    target: str = "local",
    keep_inaccurate: bool = False,
    progress: Progress = ignore_progress,
    **options: Unpack[EvaluationOptions],
) -> Quantized:
    """Quantize an ONNX or PyTorch model, write it to `output` as ONNX, and measure it.

    `mode` is "dynamic" or "static" for int8, or "fp16". Static int8 needs `samples`. If the result
    is inaccurate, nothing is written and `ConversionError` is raised, unless you pass
    `keep_inaccurate`.
    """
    check_tool_options(options, target)
    recipe = _find_recipe(mode, target)
    if recipe.needs_samples and not has_samples(options):
        raise InputError("--mode static is calibrated on real inputs. Add --samples.")
    chosen = for_build(options, variants=[recipe.name])
    with open_job(model, output, ONNX, chosen) as (found, folder), BuildWorker(progress) as worker:
        if found.format == TFLITE:
            raise InputError(
                "A TFLite file cannot be quantized. Give its ONNX model to: "
                "edge convert MODEL --to tflite --precision int8 --samples PATH"
            )
        source = make_buildable(found, chosen, folder, progress)
        job = ToolJob(source, folder, worker, recipe.calibrates, target)
        converted, accuracy = job.make(recipe)
        if not keep_inaccurate:
            refuse_inaccurate(
                accuracy,
                "Try another --mode or more samples, or add --keep-inaccurate and find the layer "
                "at fault with `edge compare --layers`.",
            )
        progress("Timing both")
        quick = replace(job.runner_config, outputs=job.original.outputs)
        sample = job.evaluator.samples.feeds[0]
        speed = worker.call(measure_speed, quick, replace(quick, path=str(converted.path)), sample)

        simplified = job.builder.convert(RECIPES["onnx-fp32"])
        given, result = load_model(source.model), load_model(converted.path)
        operators = coverage(load_model(simplified.path), result, mode)
        written = write_checked(_like(given, result), Path(output), lambda _: Check("loaded"))
        notes = [*job.notes, *simplified.notes, *converted.notes]
        if opset_of(result) != opset_of(given):
            notes.append(f"the opset was {opset_of(given)}, and had to become {opset_of(result)}")
        return Quantized(
            path=written.path,
            weights=written.weights,
            mode=mode,
            size_before=size_of(given),
            size=written.size,
            operators=operators,
            accuracy=accuracy,
            speed=speed,
            warnings=warnings_for(accuracy, speed, mode),
            notes=tuple(dict.fromkeys(notes)),
        )


def warnings_for(accuracy: Accuracy, speed: Speed, mode: str) -> tuple[str, ...]:
    warnings = []
    if accuracy.verdict != Verdict.PASSED:
        warnings.append(f"The result is {accuracy.verdict}: {accuracy.reason}.")
    if speed.speedup < 1 + _TIE:
        is_slower = speed.speedup < 1 - _TIE
        how = f"{1 / speed.speedup:.2f}x slower" if is_slower else "no faster"
        warnings.append(f"On this computer it is {how} than the original. {_IF_NOT_FASTER[mode]}")
    return tuple(warnings)


def _find_recipe(mode: str, target: str) -> VariantRecipe:
    # This is the only static int8 that TensorRT takes.
    is_for_tensorrt = mode == "static" and "onnx-int8-symmetric" in find_target(target).variants
    return RECIPES["onnx-int8-symmetric"] if is_for_tensorrt else _RECIPES[check_mode(mode)]


def _like(given: ir.Model, result: ir.Model) -> ir.Model:
    """Give `result` the header of `given`, and drop the outputs added for the accuracy check."""
    held = {value.name: value for value in result.graph.outputs}
    result.graph.outputs.clear()
    result.graph.outputs.extend([held[value.name] for value in given.graph.outputs])
    like = with_header_of(given, result.graph, result.functions.values())
    like.ir_version = result.ir_version
    return like
