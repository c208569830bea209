"""Compares an export with its model, on the example and on other inputs.

Tracing keeps one path through the code, and is silent when another input would take another path,
so the example alone proves little.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from host_tools.graph.checking.same_answers import EXPORT_DB, FP16_EXPORT_DB, require_same_answers
from host_tools.models.pytorch.program import Program
from sdk.accuracy.noise import Mismatch
from sdk.errors import ConversionError, InferenceError, InputError
from sdk.interface import Array, Dimension, Tensors, TensorSpec, format_shape
from sdk.runtimes.runner import Runner


class ExportCase(NamedTuple):
    feeds: Tensors
    expected: Tensors


def make_cases(program: Program) -> list[ExportCase]:
    """Run the model on the example, then on the other values and sizes that it accepts."""
    example = program.example
    cases = [ExportCase(example, program.run(example))]
    cases += _accepted(program, _other_values(example))
    varied, sizes = cases[-1].feeds, _dynamic_sizes(program, example)
    cases += _accepted(program, [varied | each for each in _other_numbers(program)])
    for label, size in sizes.items():
        for changes in _ways_to_vary(label, sizes):
            resized = [_resized(program, varied, sizes | change) for change in changes]
            if accepted := _accepted(program, resized):
                cases += accepted
                break
        else:
            raise InputError(
                f"The model fails when the axis {label!r} is {size + 1} or {2 * size} instead of "
                f"{size}. Fix that size with --shape or by leaving it out of dynamic_axes, "
                "or free it in the model's code."
            )
    return cases


def _ways_to_vary(label: str, sizes: dict[str, int]) -> Iterator[list[dict[str, int]]]:
    """Yield ways to resize an axis: alone, with axes of equal size, or with all in proportion."""
    size = sizes[label]
    for labels in ([label], [other for other in sizes if sizes[other] == size]):
        yield [dict.fromkeys(labels, new) for new in sorted({1, size + 1, 2 * size} - {size})]
    yield [{other: 2 * sizes[other] for other in sizes}]


def _accepted(program: Program, inputs: list[Tensors]) -> list[ExportCase]:
    cases = []
    for feeds in inputs:
        with suppress(Exception):
            cases.append(ExportCase(feeds, program.run(feeds)))
    return cases


def _other_values(example: Tensors) -> list[Tensors]:
    """Return one feed with negative floats and padded masks, and one with positive floats."""
    random = np.random.default_rng(0)

    def draw(array: Array, sign: int) -> Array:
        if array.dtype.kind == "f":
            peak = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0
            return np.asarray(sign * random.uniform(0, peak, array.shape), array.dtype)
        # Other integers might index past the end of a table.
        padded = array.copy()
        if sign < 0 and array.ndim and array.shape[-1] > 1:
            padded[..., -1] = 0
        return padded

    return [{name: draw(array, sign) for name, array in example.items()} for sign in (-1, 1)]


def _other_numbers(program: Program) -> Iterator[Tensors]:
    for name in program.numbers:
        value = program.example[name]
        others = [~value] if value.dtype == bool else [value + 1, value // 2]
        yield from ({name: np.asarray(other, value.dtype)} for other in others)


def _dynamic_sizes(program: Program, feeds: Tensors) -> dict[str, int]:
    return {
        label: array.shape[axis]
        for name, array in feeds.items()
        for axis, label in program.axes.get(name, {}).items()
    }


def _resized(program: Program, feeds: Tensors, sizes: dict[str, int]) -> Tensors:
    resized = {}
    for name, array in feeds.items():
        for axis, label in program.axes.get(name, {}).items():
            array = array.take(range(sizes[label]), axis, mode="wrap")
        resized[name] = array
    return resized


def unspecialised(program: Program) -> Tensors:
    """Return the example without dynamic axes of size 1, which torch.export takes for constants."""
    sizes = _dynamic_sizes(program, program.example)
    return _resized(program, program.example, {x: max(2, size) for x, size in sizes.items()})


def input_specs(program: Program) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            name,
            array.dtype.name,
            tuple(program.axes.get(name, {}).get(*each) for each in enumerate(array.shape)),
        )
        for name, array in program.example.items()
    )


def output_specs(program: Program, cases: list[ExportCase]) -> tuple[TensorSpec, ...]:
    """Describe the outputs. An axis that varied is dynamic, and named like the input's axis."""
    sizes = [_dynamic_sizes(program, case.feeds) for case in cases]
    labels = {tuple(each[label] for each in sizes): label for label in reversed(sizes[0])}

    def dimensions(name: str, shapes: list[tuple[int, ...]]) -> Iterator[Dimension]:
        for axis, seen in enumerate(zip(*shapes, strict=True)):
            found = seen[0] if len(set(seen)) == 1 else labels.get(seen, f"{name}_{axis}")
            yield program.axes.get(name, {}).get(axis, found)

    specs = []
    for name, array in cases[0].expected.items():
        shapes = [case.expected[name].shape for case in cases]
        one_rank = all(len(shape) == array.ndim for shape in shapes)
        shape = tuple(dimensions(name, shapes)) if one_rank else None
        specs.append(TensorSpec(name, array.dtype.name, shape))
    return tuple(specs)


def check(runner: Runner, cases: list[ExportCase]) -> float:
    """Return the lowest signal to noise of all cases, or raise `ConversionError` if one differs."""
    with closing(runner):
        return min(_check_one(runner, case, case is cases[0]) for case in cases)


def _check_one(runner: Runner, case: ExportCase, is_example: bool) -> float:
    shapes = ", ".join(f"{name} {format_shape(x.shape)}" for name, x in case.feeds.items())
    where = "on the example" if is_example else f"on other inputs, {shapes}"
    try:
        actual = runner.run({spec.name: case.feeds[spec.name] for spec in runner.inputs})
        half = any(x.dtype == np.float16 for x in (*case.feeds.values(), *actual.values()))
        min_snr_db = FP16_EXPORT_DB if half else EXPORT_DB
        return require_same_answers([case.expected], [actual], min_snr_db)
    except (InferenceError, Mismatch) as cause:
        raise ConversionError(f"{where}: {cause}") from None
