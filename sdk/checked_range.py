"""Tells whether a call lies in the range in which a lossy variant was checked.

It runs in every call, so it uses the few numpy operations that take under a microsecond to start.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from sdk.bundle.guard import CheckedRange
from sdk.interface import Array, Tensors, format_shape

# An amplitude is taken from about this many of an item's values.
_POINTS = 256


def amplitude(item: Array) -> float:
    """The mean difference between neighbours among some evenly spaced values.

    Unlike the span or the deviation, it is low for a dark picture even with a lamp or a letterbox.
    """
    points = item.ravel()[:: _stride(item.size)].astype(np.float64)
    return float(np.abs(np.diff(points)).mean()) if len(points) > 1 else 0.0


def _stride(size: int) -> int:
    # Free of the factors that channels and widths have, so it walks across columns too.
    stride = max(1, size // _POINTS)
    while stride > 1 and any(stride % factor == 0 for factor in (2, 3, 5, 7)):
        stride += 1
    return stride


class RangeCheck:
    """Safe to call from many threads."""

    def __init__(self, ranges: Sequence[CheckedRange]) -> None:
        self._checks = [(each.input, _InputCheck(each).outside) for each in ranges]

    def outside(self, feeds: Tensors) -> str | None:
        """None for a call in the range, or else how it leaves it. The text holds no input value."""
        for name, outside in self._checks:
            why = outside(feeds[name])
            if why is not None:
                return why
        return None


class _InputCheck:
    def __init__(self, checked: CheckedRange) -> None:
        self._checked = checked
        self._name = f"input '{checked.input}'"
        self._beyond = f"{self._name} has values beyond the checked range"
        self._faint = f"{self._name} is fainter than the checked range"
        self._ends = (checked.low[0], checked.high[0]) if len(checked.low) == 1 else None
        self._columns = np.array([checked.low, checked.high]) if len(checked.low) > 1 else None
        # Nearly every call repeats the last one's shape: that shape, its items and their stride.
        self._known: tuple[tuple[int, ...] | None, int, int] = (None, 0, 0)

    def outside(self, values: Array) -> str | None:
        shape, items, stride = self._known
        if values.shape != shape:
            if not self._has_checked_size(values):
                return f"{self._name} has the unchecked shape {format_shape(values.shape)}"
            items = len(values) if self._checked.batched else 1
            stride = _stride(values.size // items)
            self._known = values.shape, items, stride
        # Both searches stop at a NaN, which then fails its comparison.
        if self._ends is not None:
            low, high = self._ends
            if not (low <= values.item(values.argmin()) and values.item(values.argmax()) <= high):
                return self._beyond
        elif self._columns is not None:
            inside = (values >= self._columns[0]) & (values <= self._columns[1])
            if not inside.item(inside.argmin()):
                return self._beyond
        least = self._checked.least_amplitude
        if least and _least_amplitude(values, items, stride) < least:
            return self._faint
        return None

    def _has_checked_size(self, values: Array) -> bool:
        sizes = self._checked.sizes
        if not values.size or (sizes and len(sizes) != values.ndim):
            return False
        if self._columns is not None and values.shape[-1:] != self._columns.shape[1:]:
            return False
        pairs = zip(values.shape, sizes)
        return all(least <= size <= (most or size) for size, (least, most) in pairs)


def _least_amplitude(values: Array, items: int, stride: int) -> float:
    """The least `amplitude` among the items of a batch."""
    points = values.ravel()[::stride] if items == 1 else values.reshape(items, -1)[:, ::stride].T
    if points.dtype != np.float32:
        points = points.astype(np.float64)
    steps = points[1:] - points[:-1]
    totals = np.sign(steps).dot(steps) if items == 1 else np.abs(steps).sum(axis=0).min()
    return float(totals) / max(len(steps), 1)
