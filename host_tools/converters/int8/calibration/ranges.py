"""Calibrators: each chooses the range that a tensor's 256 steps cover."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from sdk.interface import Array

# The product of two steps is a bias's step, and must stay far from the least float32.
SMALLEST_STEP = 1e-12
_BINS = 2048
_SHARES_KEPT = np.linspace(1, 0.05, 39)
_VALUES_PER_SAMPLE = 1 << 16


class Range(NamedTuple):
    """A range of values, which always includes zero."""

    low: float = 0.0
    high: float = 0.0

    def including(self, values: Array) -> "Range":
        low, high = values.min(initial=self.low), values.max(initial=self.high)
        if not np.isfinite([low, high]).all():
            return self.including(values[np.isfinite(values)])
        return Range(float(low), float(high))

    def grid(self) -> tuple[np.float32, np.uint8]:
        """Return the scale and the zero point."""
        scale = (self.high - self.low) / 255
        scale = scale if scale > SMALLEST_STEP else 1 / 255
        return np.float32(scale), np.uint8(round(-self.low / scale))


Ranges = Mapping[str, Range]


def clipped_ranges(full: Ranges, samples: Iterable[Mapping[str, Array]]) -> dict[str, Ranges]:
    """Return ranges that give up rare extremes for finer steps, by their calibrator's name."""
    counts = {name: np.zeros(_BINS) for name in full}
    random = np.random.default_rng(0)
    for tensors in samples:
        for name, array in tensors.items():
            values, weight = array.ravel(), max(1, array.size / _VALUES_PER_SAMPLE)
            if weight > 1:
                values = values[random.integers(array.size, size=_VALUES_PER_SAMPLE)]
            if full[name].high - full[name].low > 1e-20:
                counts[name] += weight * np.histogram(values, _BINS, full[name])[0]
    return {
        "least-squares": {
            name: least_squares(full[name], counts[name], _SHARES_KEPT, skip_zeros=True)
            for name in full
        },
        "percentile": {name: _percentile(full[name], counts[name], 1e-5) for name in full},
    }


def _percentile(full: Range, counts: Array, tail: float) -> Range:
    if not counts.any():
        return full
    edges, shares = np.linspace(*full, _BINS + 1), np.cumsum(counts) / counts.sum()
    first, last = np.searchsorted(shares, [tail, 1 - tail])
    return Range(min(0, edges[first]), max(0, edges[last + 1]))


def least_squares(full: Range, counts: Array, shares: Array, *, skip_zeros: bool) -> Range:
    """Return the range with the least squared error from clipping and rounding together.

    `counts` is a histogram over `full`. Each end is tried at each of these `shares` of itself.
    With `skip_zeros`, values in the bins at zero are taken to be exact, as they are after a Relu.
    """
    if not counts.any():
        return full
    edges = np.linspace(*full, len(counts) + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    lows, highs = full.low * shares, full.high * shares
    below = np.square(np.maximum(lows[:, None] - centres, 0)) @ counts
    above = np.square(np.maximum(centres - highs[:, None], 0)) @ counts
    rounded = (counts[np.abs(centres) > edges[1] - edges[0]] if skip_zeros else counts).sum()
    rounding = rounded * np.square((highs - lows[:, None]) / 255) / 12
    low, high = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
    return Range(lows[low], highs[high])
