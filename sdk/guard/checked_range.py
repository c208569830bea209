"""Tells whether a call lies in the range in which a lossy variant was checked.

It runs in every call, so it uses the few numpy operations that take under a microsecond to start.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from sdk.bundle.guard import CheckedRange
from sdk.interface import Array, Tensors, format_shape

# An amplitude is taken from about this many of an item's values.
_POINTS = 256
_MOST_COLOURS = 4


def amplitudes(values: Array, batched: bool) -> Array:
    """For each item, the mean difference between neighbours among some evenly spaced values.

    Unlike the span or the deviation, it is low for a dark picture even with a lamp or a letterbox.
    """
    points = spaced_values(values, batched)
    return np.asarray(np.abs(np.diff(points)).sum(axis=1) / max(points.shape[1] - 1, 1))


def spaced_values(values: Array, batched: bool) -> Array:
    """Return evenly spaced values of the input, in one row for each item of the batch."""
    items = len(values) if batched else 1
    return values.reshape(items, -1)[:, :: _stride(values.shape, items)].astype(np.float64)


def nonzeros(values: Array, batched: bool) -> list[int]:
    """Return the number of nonzero values in each item of the batch."""
    if not batched or len(values) == 1:
        return [int(np.count_nonzero(values))]
    return list(np.count_nonzero(values.reshape(len(values), -1), axis=1).tolist())


def _stride(shape: tuple[int, ...], items: int) -> int:
    # The stride stays on one colour, because differences between colours are not amplitude.
    colours = shape[-1] if len(shape) > 2 and shape[-1] <= _MOST_COLOURS else 1
    stride = max(1, math.prod(shape) // (items * colours * _POINTS))
    # A stride without small prime factors shares none with usual widths, so it visits all columns.
    while stride > 1 and any(stride % factor == 0 for factor in (2, 3, 5, 7)):
        stride += 1
    return stride * colours


class RangeCheck:
    """Tests a call's inputs against their checked ranges. It is thread-safe."""

    def __init__(self, ranges: Sequence[CheckedRange]) -> None:
        self._checks = [(each.input, _InputCheck(each).outside) for each in ranges]

    def outside(self, feeds: Tensors) -> str | None:
        """Return how a call leaves the range, or None if it is inside. No input value is quoted."""
        for name, outside in self._checks:
            why = outside(feeds[name])
            if why is not None:
                return why
        return None


class _InputCheck:
    def __init__(self, checked: CheckedRange) -> None:
        self._checked, self._name = checked, f"input '{checked.input}'"
        self._ends = (checked.low[0], checked.high[0]) if len(checked.low) == 1 else None
        self._columns = None
        if len(checked.low) > 1:
            later_axes = (1,) * (-1 - checked.axis)
            ends = np.reshape([checked.low, checked.high], (2, -1, *later_axes))
            self._columns = tuple(ends.astype(np.float32))
        self._least, self._most = checked.least_amplitude, checked.most_amplitude or math.inf
        self._has_amplitude = self._least > 0 or self._most < math.inf
        self._has_offset = (checked.most_floor, checked.least_ceiling) != (None, None)
        # The last call's shape and the stride of a lone item, since nearly every call repeats them.
        self._known: tuple[tuple[int, ...] | None, int] = (None, 0)

    def outside(self, values: Array) -> str | None:
        shape, stride = self._known
        if values.shape != shape:
            if not self._has_checked_size(values):
                return f"{self._name} has the unchecked shape {format_shape(values.shape)}"
            is_alone = len(values) == 1 if self._checked.batched else True
            stride = _stride(values.shape, 1) if is_alone and values.dtype == np.float32 else 0
            self._known = values.shape, stride
        # Both searches stop at a NaN, which then fails its comparison.
        if self._ends is not None:
            low, high = self._ends
            if not (low <= values.item(values.argmin()) and values.item(values.argmax()) <= high):
                return f"{self._name} has values beyond the checked range"
        elif self._columns is not None:
            inside = (values >= self._columns[0]) & (values <= self._columns[1])
            if not inside.item(inside.argmin()):
                return f"{self._name} has values beyond the checked range"
        if self._checked.nonzeros:
            counts, (fewest, most) = nonzeros(values, self._checked.batched), self._checked.nonzeros
            if min(counts) < fewest or max(counts) > most:
                return f"{self._name} has fewer or more values set than the checked range"
        if self._has_offset and self._is_offset(values):
            return f"{self._name} has an offset, such as haze, beyond the checked range"
        if not self._has_amplitude:
            return None
        if stride:  # The same as `amplitudes`, in a third of the time.
            points = values.ravel()[::stride]
            steps = points[1:] - points[:-1]
            return self._amplitude_fault(float(np.sign(steps).dot(steps)) / (len(steps) or 1))
        faults = map(self._amplitude_fault, amplitudes(values, self._checked.batched).tolist())
        return next(filter(None, faults), None)

    def _is_offset(self, values: Array) -> bool:
        floor, ceiling = self._checked.most_floor, self._checked.least_ceiling
        points = spaced_values(values, self._checked.batched)
        is_raised = floor is not None and points.min(axis=1).max() > floor
        return bool(is_raised or (ceiling is not None and points.max(axis=1).min() < ceiling))

    def _amplitude_fault(self, amplitude: float) -> str | None:
        if amplitude > self._most:
            return f"{self._name} varies more strongly than the checked range"
        if amplitude < self._least and (amplitude or not self._checked.flat):
            return f"{self._name} is fainter than the checked range"
        return None

    def _has_checked_size(self, values: Array) -> bool:
        checked = self._checked
        if not values.size or (checked.sizes and len(checked.sizes) != values.ndim):
            return False
        if self._columns is not None and (
            values.ndim < -checked.axis or values.shape[checked.axis] != len(checked.low)
        ):
            return False
        pairs = zip(values.shape, checked.sizes)
        return all(least <= size <= (most or size) for size, (least, most) in pairs)
