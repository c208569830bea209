"""Describes the samples of one input by statistics that reveal no single sample.

Statistics are per channel and never per position, since a fixed camera's mean image is its scene.
Each is rounded and rests on several different values, since an extreme belongs to one sample.
"""

import math
from collections.abc import Sequence

import numpy as np

from sdk.accuracy.replay import hash_stream
from sdk.accuracy.replay.generated import ChannelStatistics, Distribution, spatial_axes
from sdk.interface import Array

# A statistic of fewer different rows or values than this would tell too much about each.
MIN_DISTINCT = 8
_MAX_VALUES = 2**18
# The most channels of each kind. A longer axis is taken for positions, as in a sequence.
_COLOURS, _SENSORS, _COLUMNS = 4, 16, 64
# The pixels of an 8-bit picture never differ this much in size, so these are a table's columns.
_UNITS_APART = 256
_LARGEST_INTEGER = 2.0**62


def describe(arrays: Sequence[Array], channel_axis: int | None = None) -> Distribution:
    """Summarise distinct samples. Without a `channel_axis`, their shapes suggest one."""
    if arrays[0].dtype.kind in "OU":
        return Distribution("str", "words")
    dtype = arrays[0].dtype.name
    arrays = [each for each in arrays if each.size] or [np.zeros(1, dtype)]
    pooled = _channel(_rows(arrays, None)[:, 0], dtype)
    if len({each.ndim for each in arrays}) > 1 or not arrays[0].ndim:
        return Distribution(dtype, channels=(pooled,))
    if pattern := _pattern(arrays, dtype):
        return pattern
    axis = _channel_axis(arrays) if channel_axis is None else channel_axis
    channels: tuple[ChannelStatistics, ...] = (pooled,)
    coherence = 0.0
    rows = _rows(arrays, axis)
    if axis is None or len(np.unique(rows[:: -(-len(rows) // 1024)], axis=0)) < MIN_DISTINCT:
        axis = None
    else:
        channels = tuple(_channel(column, dtype) for column in rows.T)
        coherence = _coherence(rows)
    octaves, level = _spectrum(arrays, axis, _rows(arrays, axis))
    return Distribution(dtype, "noise", channels, axis, octaves, level, coherence)


def pick_rows(rows: Array, most: int) -> Array:
    """Pick at most `most` rows, at fixed places that follow no period of the layout."""
    return rows[hash_stream.integers("some", most, len(rows))] if len(rows) > most else rows


def as_numbers(values: Array) -> Array:
    """Convert to float64, with NaN for infinity and for the huge numbers that masks use."""
    values = values.astype(np.float64)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def _rows(arrays: Sequence[Array], axis: int | None) -> Array:
    """Gather values from all samples, with a column for each channel. Infinity becomes NaN."""
    width = 1 if axis is None else arrays[0].shape[axis]
    share = max(MIN_DISTINCT, _MAX_VALUES // width // len(arrays))
    parts = []
    for array in arrays:
        rows = (array if axis is None else np.moveaxis(array, axis, -1)).reshape(-1, width)
        parts.append(pick_rows(rows, share))
    return as_numbers(np.concatenate(parts))


def _channel(values: Array, dtype: str) -> ChannelStatistics:
    values = values[~np.isnan(values)]
    if not values.size:
        return ChannelStatistics(0, 0, 0, 0, whole=False)
    if not dtype.startswith("float"):
        values = values.clip(-_LARGEST_INTEGER, _LARGEST_INTEGER)
    least, most, whole = float(values.min()), float(values.max()), bool((values % 1 == 0).all())
    peak, are_few = max(-least, most), len(values) < MIN_DISTINCT
    # A constant is a setting, not private data.
    if least == most and (not are_few or peak in (0, 1)):
        return ChannelStatistics(least, 0, least, least, whole)
    step = _power_of_two((peak if are_few else float(values.std())) / 4)
    grid = max(step, 1) if whole else step
    low, high = math.ceil(least / grid) * grid, math.floor(most / grid) * grid
    if low >= high:  # Any value between them would be the sample's, so only its size is kept.
        size = math.copysign(_power_of_two(peak), most if most == peak else least)
        low, high = sorted((float(math.trunc(size / 2)) if whole else size / 2, size))
    elif not are_few:
        mean, deviation = (round(x / step * 2) * step / 2 for x in (values.mean(), values.std()))
        return ChannelStatistics(mean, deviation, low, high, whole)
    return ChannelStatistics((low + high) / 2, (high - low) / 4, low, high, whole)


def _power_of_two(value: float) -> float:
    return math.ldexp(0.5, math.frexp(value)[1])


def _pattern(arrays: Sequence[Array], dtype: str) -> Distribution | None:
    """Recognise padding masks, and positions that count up."""
    if max(each.shape[-1] for each in arrays) < 2 or arrays[0].ndim > 3:
        return None
    start = float(arrays[0].flat[0])
    if start in (0, 1, 2) and all((a == np.arange(a.shape[-1]) + start).all() for a in arrays):
        return Distribution(dtype, "ramp", (ChannelStatistics(start, 0, start, start, whole=True),))
    if not all(((a == 0) | (a == 1)).all() for a in arrays) or all(a.all() for a in arrays):
        return None
    binary = (ChannelStatistics(0.5, 0.5, 0, 1, whole=True),)
    if all(a[..., 0].all() and (a[..., 1:] <= a[..., :-1]).all() for a in arrays):
        return Distribution(dtype, "ones_first", binary)
    if all(a[..., -1].all() and (a[..., 1:] >= a[..., :-1]).all() for a in arrays):
        return Distribution(dtype, "ones_last", binary)
    return None


def _channel_axis(arrays: Sequence[Array]) -> int | None:
    shape, last = arrays[0].shape, arrays[0].ndim - 1
    fixed = [a for a in range(last + 1) if all(each.shape[a] == shape[a] for each in arrays)]
    if last >= 2:
        axis, other = sorted((1, last), key=lambda axis: (axis not in fixed, shape[axis]))
        longest = max(each.shape[other] for each in arrays)
        if axis in fixed and (shape[axis] <= _COLOURS or shape[axis] <= min(_SENSORS, longest / 4)):
            return axis
    if last not in fixed or last > 2:
        return None
    rows = np.nan_to_num(_rows(arrays, last))
    peaks = np.abs(rows).max(axis=0)
    # Statistics per column would reveal tokens that all samples share, such as a prompt.
    if arrays[0].dtype.kind != "f" and ((np.ptp(rows, axis=0) == 0) & (peaks > 1)).any():
        return None
    if last < 2 and shape[last] <= _COLUMNS:
        return last
    has_units = peaks.any() and peaks.max() > _UNITS_APART * np.quantile(peaks[peaks > 0], 0.1)
    return last if has_units else None


def _moments(rows: Array) -> tuple[Array, Array]:
    """Return each channel's mean and deviation. A deviation of 0 becomes infinity."""
    known = np.ma.masked_invalid(rows)
    mean, deviation = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    return mean, np.where(deviation > 0, deviation, np.inf)


def _coherence(rows: Array) -> float:
    """Return the mean correlation between two channels, such as red and green."""
    mean, deviation = _moments(rows)
    varying = int(np.isfinite(deviation).sum())
    if varying < 2:
        return 0.0
    total = np.nansum((rows - mean) / deviation, axis=1)
    return _share((np.square(total).mean() - varying) / (varying * (varying - 1)))


def _spectrum(
    arrays: Sequence[Array], axis: int | None, rows: Array
) -> tuple[tuple[float, ...], float]:
    """Return the `octaves` and `level` that give noise the samples' correlation at each lag."""
    rank = arrays[0].ndim
    along = [-1 if each == axis else 1 for each in range(rank)]
    deviation = _moments(rows)[1].reshape(along)
    squares: dict[int, list[float]] = {}
    for array in arrays[:: max(1, sum(each.size for each in arrays) // (2 * _MAX_VALUES))]:
        values = np.nan_to_num(as_numbers(array) / deviation)
        for spatial in spatial_axes(rank, axis):
            line = np.moveaxis(values, spatial, 0)
            for octave in range((len(line) // 2).bit_length() if len(line) >= MIN_DISTINCT else 0):
                steps = line[2**octave :] - line[: -(2**octave)]
                squares.setdefault(octave, []).append(float(np.square(steps).mean()))
    if not squares:
        return (1.0,), 0.0
    correlation = np.array([1, *(1 - np.mean(each) / 2 for each in squares.values())])
    correlation = np.minimum.accumulate(correlation.clip(0, 1))
    # Blocks of side s correlate by 1 - lag / s, so their share is in the change of slope at s.
    lags = np.array([0, *(2**octave for octave in squares)])
    slopes = np.append(-np.diff(correlation) / np.diff(lags), 0)
    shares = np.append((-np.diff(slopes) * lags[1:]).clip(0), correlation[-1])
    *octaves, level = map(_share, shares / shares.sum())
    return tuple(octaves), level


def _share(value: float) -> float:
    return round(min(max(float(value), 0), 1), 3)
