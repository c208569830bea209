"""Builds a TensorRT engine file on this computer, for this computer's GPU."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.fp16.conversion import to_fp16
from host_tools.converters.opsets import lowest_precision
from host_tools.converters.tensorrt.int8 import to_symmetric_int8
from host_tools.graph.analysis.integers import narrowing_problem
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.files.loading import load_model
from host_tools.graph.specs import input_specs, output_specs
from sdk.base.process import Child
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import suggest
from sdk.errors import ConversionError, InferenceError, InputError, UnavailableError
from sdk.hardware.targets import find_target
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.backends import find_backend, probe
from sdk.runtimes.tensorrt.profiles import Examples

_CONVERTERS = {"fp32": None, "fp16": to_fp16, "int8": to_symmetric_int8}
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class BuiltEngine:
    path: Path
    precision: str
    # The engine loads only with this TensorRT, on this kind of GPU.
    tensorrt: str
    gpu: str
    # The input shapes that it takes, in words.
    shapes: str
    notes: tuple[str, ...]


def build_engine(
    onnx_path: Path,
    output: Path,
    *,
    precision: str = "fp16",
    example_shapes: Examples | None = None,
    samples: Sequence[Tensors] = (),
    progress: Progress = ignore_progress,
) -> BuiltEngine:
    """Build an engine. A float32 model is first converted to `precision`; int8 needs `samples`.

    Inputs that vary get a range around `example_shapes` and the samples' shapes. The engine's
    answers are not compared here.
    """
    if precision not in _CONVERTERS:
        raise InputError(f"There is no precision {precision!r}. {suggest(precision, _CONVERTERS)}")
    model = load_model(onnx_path)
    if (found := lowest_precision(model)) not in ("fp32", precision):
        raise InputError(f"'{onnx_path}' is {found} already. Build it as {found}.")
    if (found, precision) == ("fp32", "int8") and not samples:
        raise InputError("An int8 engine is calibrated on real inputs. Add --samples.")
    shapes = _all_shapes(input_specs(model), example_shapes or {}, samples)
    with Child() as child, tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        capability = child.call(probe, "tensorrt", "tensorrt", timeout=_PROBE_SECONDS)
        if not capability.available:
            fix = f" Run: {capability.fix}" if capability.fix else ""
            raise UnavailableError(f"{capability.reason}{fix}")
        converted = Converted(Path(onnx_path))
        if found != precision and (convert := _CONVERTERS[precision]):
            source = _source(model, onnx_path, shapes, samples, Path(folder), progress)
            try:
                converted = convert(source)
            except NotApplicableError as cause:
                raise ConversionError(
                    f"The model cannot be converted to {precision}: {cause}. Give --precision fp32."
                ) from cause
        if narrowing := narrowing_problem(model, "TensorRT"):
            raise ConversionError(narrowing)
        try:
            taken = child.call(
                "sdk.runtimes.tensorrt.backend:build_file",
                *(str(converted.path), str(output), precision, shapes),
                timeout=find_backend("tensorrt", "tensorrt").load_limit,
                progress=progress,
            )
        except InferenceError as cause:
            raise ConversionError(
                f"{cause} `edge inspect --target jetson` may tell more."
            ) from cause
    version, gpu = capability.version or "", capability.hardware or ""
    return BuiltEngine(output, precision, version, gpu, taken, converted.notes)


def _all_shapes(
    inputs: Sequence[TensorSpec], given: Examples, samples: Sequence[Tensors]
) -> Examples:
    names = [spec.name for spec in inputs]
    for name in given:
        if name not in names:
            raise InputError(f"The model has no input {name!r}. {suggest(name, names)}")
    return {
        name: [*given.get(name, ()), *(feeds[name].shape for feeds in samples)] for name in names
    }


def _source(
    model: ir.Model,
    path: Path,
    shapes: Mapping[str, Sequence[tuple[int, ...]]],
    samples: Sequence[Tensors],
    folder: Path,
    progress: Progress,
) -> ConverterInput:
    inputs, outputs = input_specs(model), output_specs(model)
    sized = [
        TensorSpec(spec.name, spec.dtype, next(iter(shapes[spec.name]), spec.shape))
        for spec in inputs
    ]
    examples = samples[:2] or synthetic_inputs(sized, 2)
    target = find_target("jetson")
    return ConverterInput(
        Path(path), inputs, outputs, samples, examples, target, folder, progress=progress
    )
