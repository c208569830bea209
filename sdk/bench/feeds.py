"""Fits inputs to the shape and batch size that are to be timed."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import numpy as np

from sdk.accuracy.replay.golden import input_shapes
from sdk.base.input_shapes import shapes_by_input
from sdk.base.text import format_limit, format_size
from sdk.errors import InputError
from sdk.hardware.load import available_memory
from sdk.interface import Array, Tensors, TensorSpec, format_shape
from sdk.limits import MAX_BENCH_INPUT_BYTES, MIB
from sdk.store.reader import ExampleShapes

Shapes = Mapping[str, Sequence[int]]

# Calls take turns on a few inputs, since the work may depend on the values.
MOST_FEEDS = 8
_FEEDS_BYTES = 8 * MIB


def typical(samples: Sequence[Tensors]) -> list[Tensors]:
    """Return a few samples that have the shape of the sample of median size."""
    shapes = input_shapes(samples)
    middle = sorted(shapes, key=lambda each: sum(map(math.prod, each.values())))[len(shapes) // 2]
    first, *others = (index for index, each in enumerate(shapes) if each == middle)
    feeds = samples[first]
    count = _count_within_budget(sum(array.nbytes for array in feeds.values()))
    return [feeds, *(samples[index] for index in others[: count - 1])]


def shapes_of(sample: Tensors, wanted: Shapes | None = None) -> dict[str, tuple[int, ...]]:
    """Return the shapes of `sample`, with those in `wanted` replaced."""
    own = {name: array.shape for name, array in sample.items()}
    return {**own, **shapes_by_input(wanted or {}, own)}


def distinct_shapes(rows: Sequence[Mapping[str, tuple[int, ...]]]) -> ExampleShapes:
    """By input, each shape that it has in `rows`. An engine is built and cached for these."""
    return {name: tuple(dict.fromkeys(row[name] for row in rows)) for name in rows[0]}


def batch_of(specs: Sequence[TensorSpec], shapes: Shapes) -> int:
    lead = _lead(specs, shapes)
    return 1 if lead is None else shapes[lead.name][0]


def with_batch(
    specs: Sequence[TensorSpec], shapes: Shapes, batch: int | None
) -> dict[str, tuple[int, ...]]:
    """Return `shapes` with `batch` on the first input's first axis and on axes that match it."""
    sizes = {name: list(shape) for name, shape in shapes.items()}
    own = batch_of(specs, shapes)
    if batch is not None and batch != own:
        lead = _lead(specs, shapes)
        if lead is None:
            raise InputError("the model's inputs have no batch axis")
        label = lead.shape[0] if lead.shape else "?"
        if isinstance(label, int):
            raise InputError(
                f"input {lead} has a fixed batch size. For an ONNX model, free it with "
                "`edge edit --batch N`"
            )
        for spec in specs:
            declared = spec.shape or ("?",) * len(sizes[spec.name])
            named = [axis for axis, size in enumerate(declared) if size == label != "?"]
            if not named and declared and isinstance(declared[0], str):
                named = [0] if sizes[spec.name][0] == own else []
            for axis in named:
                sizes[spec.name][axis] = batch
    return {name: tuple(shape) for name, shape in sizes.items()}


def fitted(samples: Sequence[Tensors], shapes: Shapes) -> list[Tensors]:
    """Inputs of exactly `shapes`, whose values are those of the samples, repeated or cut short."""
    size = sum(math.prod(shapes[name]) * array.itemsize for name, array in samples[0].items())
    return [
        {name: _wrapped(name, array, shapes[name]) for name, array in sample.items()}
        for sample in samples[: count_for(size)]
    ]


def count_for(size: int) -> int:
    """Return how many inputs to cycle through, if one call's inputs take `size` bytes."""
    if size > MAX_BENCH_INPUT_BYTES:
        limit = format_limit(MAX_BENCH_INPUT_BYTES)
        raise InputError(f"one call's inputs take {size:,} bytes, over the limit of {limit}")
    if size > available_memory() / 4:
        raise InputError(f"inputs of {format_size(size)} take over a quarter of the free memory")
    return _count_within_budget(size)


def _count_within_budget(size: int) -> int:
    return min(MOST_FEEDS, max(1, _FEEDS_BYTES // max(size, 1)))


def _lead(specs: Sequence[TensorSpec], shapes: Shapes) -> TensorSpec | None:
    return next((spec for spec in specs if shapes[spec.name]), None)


def _wrapped(name: str, array: Array, shape: Sequence[int]) -> Array:
    if array.shape == tuple(shape):
        return array
    if array.ndim != len(shape) or not array.size:
        raise InputError(
            f"samples of {name!r} are {format_shape(array.shape)}, and cannot fill "
            f"{format_shape(tuple(shape))}"
        )
    return np.ascontiguousarray(array[np.ix_(*map(np.mod, map(np.arange, shape), array.shape))])
