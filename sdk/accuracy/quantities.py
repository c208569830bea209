"""Says when an embedding or a regression has changed, although it holds no decision.

The yardstick is how far the answers to different inputs lie from their mean. A fine-tune moves an
answer by much less. A model that is unrelated, permuted or stuck moves it by that much or more.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from sdk.accuracy.noise import Mismatch, find_masks
from sdk.bundle.reading import Reading, Rule
from sdk.interface import Array

# An answer has changed once its squared error is this share of the typical squared distance. For
# an embedding that is a cosine of 0.75, after the mean is taken away.
_CHANGED = 0.5
# Up to this many numbers in an item may each have a unit of their own.
_FEW_CHANNELS = 16
# A channel counts for at most this many times the yardstick, so that an idle one cannot decide.
_MOST_OF_A_CHANNEL = 2


def read_values(output: str, answers: Sequence[Array]) -> Reading:
    """Measure how the output varies over these answers to real samples."""
    items = [row for values in answers if values.dtype.kind not in "OU" for row in _items(values)]
    if len(items) < 2:
        return Reading(output, Rule.VALUES)
    is_alike = len({len(row) for row in items}) == 1
    centre = sum(items) / len(items) if is_alike else np.mean([row.mean() for row in items])
    if is_alike and len(items[0]) <= _FEW_CHANNELS:
        variance = np.square(np.array(items) - centre).mean(axis=0)
    else:
        variance = np.mean([np.square(row - centre).mean() for row in items], keepdims=True)
    # What varies only by its rounding has no spread to go by.
    if variance.max() <= 1e-10 * np.square(centre).mean():
        return Reading(output, Rule.VALUES)
    variance = np.where(variance > 1e-10 * np.square(centre).min(), variance, variance.max())
    distances = [(np.square(row - centre) / variance).mean() for row in items]
    # Rounded, so that the last bits of a sum do not decide the version.
    typical, *spread = (float(f"{x:.3g}") for x in (np.median(distances), *np.sqrt(variance)))
    return Reading(output, Rule.VALUES, spread=tuple(spread), typical=typical or 1.0)


def compare_values(reading: Reading, wanted: Array, got: Array) -> tuple[Array, Array]:
    """For each item: whether it changed, and its error's energy as a share of the variation's.

    That share is a hundredth, which is one point, at a signal to noise of 20 dB.
    """
    if wanted.shape != got.shape:
        raise Mismatch
    if wanted.dtype.kind in "OU" or got.dtype.kind in "OU":
        differs = np.ravel(wanted != got)
        return differs, differs
    ours, theirs = _items(wanted), _items(got)
    if not ours.size:
        return np.zeros(0), np.zeros(0)
    if len(reading.spread) in (1, ours.shape[1]):
        variance = np.square(reading.spread)
    else:
        variance = ours.var(axis=1, keepdims=True)
        variance = np.where(variance > 0, variance, np.square(ours).mean(axis=1, keepdims=True))
    with np.errstate(over="ignore"):
        errors = np.square(theirs - ours) / np.maximum(variance, 1e-30)
    capped = errors / reading.typical
    if len(reading.spread) > 1:
        capped = np.minimum(capped, _MOST_OF_A_CHANNEL)
    return capped.mean(axis=1) > _CHANGED, np.minimum(errors.mean(axis=1), 1)


def _items(values: Array) -> Array:
    """One row for each item of the batch, with zeros for infinities and masked scores."""
    if not values.size:
        return np.zeros((0, 0))
    rows = values.reshape(len(values) if values.ndim > 1 else 1, -1).astype(np.float64)
    return np.where(np.isfinite(rows) & ~find_masks(rows), rows, 0)
