"""Tells a new input from one that was audited already, such as the next frame of a still scene.

A hard input that stays in view for an hour is one piece of evidence, and not thousands.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from sdk.bundle.guard import CheckedRange
from sdk.bundle.manifest import Manifest
from sdk.interface import Array, Tensors

# An input is reduced to the means of this many cells, which averages a sensor's noise away.
_SIDE = 12
_CELLS = _SIDE * _SIDE
# It is new if, against each earlier one, some cell differs by this much of the cells' spread.
_NEW = 0.5
_MOST_INPUTS = 4


def sketch_if_new(manifest: Manifest, feeds: Tensors, seen: Sequence[bytes]) -> bytes | None:
    """Return the sketch of a call's inputs without their state, unless it is like one `seen`."""
    own = {spec.name: feeds[spec.name] for spec in manifest.interface.plain_inputs}
    guard = next((each.guard for each in manifest.variants if each.guard), None)
    cells, steps = sketch(own or feeds, guard.ranges if guard else ())
    return None if is_repeat(cells, steps, seen) else cells.tobytes()


def sketch(feeds: Tensors, ranges: Sequence[CheckedRange]) -> tuple[Array, Array]:
    """Return the cells of a call's largest inputs, and how far each must move to count."""
    columns = {each.input: each for each in ranges if len(each.low) > 1}
    largest = sorted(feeds, key=lambda name: -feeds[name].size)[:_MOST_INPUTS]
    cells, steps = np.zeros((2, len(largest), _CELLS), np.float32)
    for row, name in enumerate(sorted(largest)):
        if len(own := _cells(_on_one_scale(feeds[name], columns.get(name)))):
            cells[row, : len(own)], steps[row] = own, _NEW * own.std()
    return cells.ravel(), steps.ravel()


def is_repeat(cells: Array, steps: Array, earlier: Sequence[bytes]) -> bool:
    known = np.frombuffer(b"".join(earlier), np.float32).reshape(-1, len(cells))
    return bool((np.abs(known - cells) <= steps).all(axis=1).any())


def _on_one_scale(values: Array, columns: CheckedRange | None) -> Array:
    """Scale a table's columns by their ranges, or the largest would hide the others."""
    if values.dtype.kind in "OU":
        return np.frombuffer("\0".join(map(str, values.flat)).encode(errors="replace"), np.uint8)
    if columns is None:
        return values
    low, span = np.array(columns.low), np.subtract(columns.high, columns.low)
    return np.asarray((np.moveaxis(values, columns.axis, -1) - low) / np.where(span > 0, span, 1))


def _cells(values: Array) -> Array:
    if values.size <= _CELLS:
        return values.ravel().astype(np.float32)
    axes = sorted(range(values.ndim), key=lambda axis: -values.shape[axis])
    is_picture = values.ndim > 1 and values.shape[axes[1]] >= _SIDE
    counts = dict.fromkeys(axes[:2], _SIDE) if is_picture else {axes[0]: _CELLS}
    for axis, count in sorted(counts.items(), reverse=True):
        size = values.shape[axis]
        starts = np.arange(min(count, size)) * size // min(count, size)
        sums = np.add.reduceat(values, starts, axis, np.float32)
        values = np.moveaxis(np.moveaxis(sums, axis, -1) / np.diff(starts, append=size), -1, axis)
    return np.ravel(values.mean(tuple(set(axes) - set(counts))))
