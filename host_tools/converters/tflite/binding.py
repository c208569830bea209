"""Finds the original model's tensors in a TFLite file, and proves the match by values.

The converter moves channels last in some tensors and not in others, and a shape such as 1x8x8x8
cannot tell which. So every mapping that the shapes allow is run, and the answers decide.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from host_tools.converters.base import Converted, ConverterInput
from host_tools.converters.tflite.interface import describe
from host_tools.converters.tflite.layouts import disturbed, fits, moved, relative_error
from host_tools.graph.files.checks import check_file
from sdk.bundle.manifest import Binding
from sdk.errors import ConversionError, InferenceError, InputError
from sdk.interface import Tensors, TensorSpec, format_shape
from sdk.runtimes.backends import open_runner
from sdk.runtimes.model_formats import ONNX, format_by_magic
from sdk.runtimes.rows import batched_inputs
from sdk.runtimes.runner import Runner, RunnerConfig

_MAX_MAPPINGS = 256
_PROBES = 3
# These shares of an output's spread tell a wrong mapping from rounding. Accuracy is checked later.
FLOAT_TOLERANCE = 0.01
INT8_TOLERANCE = 0.5


def bind(source: ConverterInput, path: Path, tolerance: float = FLOAT_TOLERANCE) -> Converted:
    """Return `path` with the bindings under which it gives the source's answers."""
    file = describe(path)
    probes = _probes(source)
    runtime = (format_by_magic(check_file(source.path)) or ONNX).runtime
    original = open_runner(
        RunnerConfig(path=str(source.path), runtime=runtime, provider="cpu", threads=1)
    )
    expected = [original.run(feeds) for feeds in probes]
    choices = [list(fits(s.name, probes[0][s.name].shape, file.inputs)) for s in source.inputs]
    mappings = []
    try:
        for inputs in itertools.islice(itertools.product(*choices), _MAX_MAPPINGS):
            if len({binding.tensor for binding in inputs}) == len(file.inputs):
                runner = _open(source, Converted(path, input_bindings=inputs), file.outputs)
                answers = [runner.run(feeds) for feeds in probes]
                mappings.append(
                    (inputs, [_best(s.name, expected, answers) for s in source.outputs])
                )
        if not mappings:
            raise ConversionError(
                f"The TFLite file takes {_listed(file.inputs)}, which does not fit the model's "
                f"{_listed(source.inputs)}."
            )
        inputs, outputs = min(mappings, key=lambda mapping: sum(error for error, _ in mapping[1]))
        error, worst = max(outputs, key=lambda output: output[0])
        if error > tolerance:
            raise ConversionError(
                f"The TFLite file does not give the model's output '{worst.name}': at best it is "
                f"off by {error:.0%} of its spread. Find the operator at fault by cutting the "
                "model with `edge extract`."
            )
        bound = Converted(path, None, inputs, tuple(binding for _, binding in outputs))
        _confirm_batch(source, bound, original, probes, tolerance)
    except InferenceError as cause:
        raise ConversionError(f"The converted file does not run. {cause}") from cause
    return bound


def open_bound(source: ConverterInput, converted: Converted) -> Runner:
    return _open(source, converted, source.outputs)


def single_rows(source: ConverterInput, samples: Sequence[Tensors]) -> Iterator[Tensors]:
    """Yield each sample's rows, as feeds with a batch of one."""
    batched = batched_inputs(source.inputs)
    for feeds in samples:
        for row in range(min((len(feeds[name]) for name in batched), default=1)):
            yield {**feeds, **{name: feeds[name][row : row + 1] for name in batched}}


def _open(source: ConverterInput, converted: Converted, outputs: tuple[TensorSpec, ...]) -> Runner:
    return open_runner(
        RunnerConfig(
            path=str(converted.path),
            runtime="litert",
            provider="cpu",
            threads=1,
            inputs=source.inputs,
            outputs=outputs,
            input_bindings=converted.input_bindings,
            output_bindings=converted.output_bindings,
        )
    )


def _probes(source: ConverterInput) -> list[Tensors]:
    """Return examples with noise added, since a blank or symmetric one fits any layout."""
    random = np.random.default_rng(0)
    rows = itertools.islice(itertools.cycle(single_rows(source, source.examples)), _PROBES)
    return [{name: disturbed(array, random) for name, array in feeds.items()} for feeds in rows]


def _best(name: str, expected: list[Tensors], answers: list[Tensors]) -> tuple[float, Binding]:
    wanted = [outputs[name] for outputs in expected]
    tensors = [TensorSpec(key, array.dtype.name, array.shape) for key, array in answers[0].items()]
    matches = []
    for binding in fits(name, wanted[0].shape, tensors):
        laid_out = [moved(array, binding.axes) for array in wanted]
        matches.append(
            (relative_error(laid_out, [outputs[binding.tensor] for outputs in answers]), binding)
        )
    if not matches:
        raise ConversionError(
            f"The TFLite file has no output that fits '{name}' {format_shape(wanted[0].shape)}. "
            f"It gives {_listed(tensors)}."
        )
    return min(matches, key=lambda match: match[0])


def _confirm_batch(
    source: ConverterInput,
    bound: Converted,
    original: Runner,
    probes: list[Tensors],
    tolerance: float,
) -> None:
    """Check that rows are independent, since the runner serves a batch one row at a time."""
    batched = batched_inputs(source.inputs)
    if not batched:
        return
    batch = probes[0] | {name: np.concatenate([row[name] for row in probes]) for name in batched}
    try:
        expected, found = original.run(batch), open_bound(source, bound).run(batch)
        differing = [
            f"output '{name}' differs"
            for name, array in found.items()
            if array.shape != expected[name].shape
            or relative_error([expected[name]], [array]) > tolerance
        ]
    except (InferenceError, InputError, ValueError):
        differing = ["that fails"]
    if differing:
        example = "x".join(map(str, probes[0][batched[0]].shape))
        raise ConversionError(
            f"The first dimension of '{batched[0]}' may vary, and TFLite needs fixed shapes. Run "
            f"on one row at a time, {differing[0]}. Fix the size, such as with "
            f"--shape {batched[0]}={example}"
        )


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"'{spec.name}' {format_shape(spec.shape)}" for spec in specs)
