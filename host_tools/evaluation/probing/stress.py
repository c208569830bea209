"""Makes stressed copies of a sample: brighter, fainter, noisier, or of another size.

A stress has only a few strengths, so that calibration meets the strongest that a probe will.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from host_tools.evaluation.probing.extents import Box, Extent
from sdk.guard.checked_range import amplitudes, spaced_values
from sdk.interface import Array, Tensors

# These copies affect a bundle's hash, and RandomState's sequence is the same in every numpy.
Random = np.random.RandomState

# Networks halve a picture five times or so, and need each half to be whole.
_STRIDE = 32
# An open axis this short holds channels, whatever the file says.
_MAX_CHANNELS = 4


class Stress(NamedTuple):
    # An adjective for messages, as in "on noisy copies of the samples".
    label: str
    apply: Callable[[Array, Extent, Box, Random], Array]


def brighter(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    pivot = (box.low + box.high) / 2 if extent.black is None else extent.black
    return _stretched(values, pivot, box, random)


def more_contrast(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    return _stretched(values, _level(values, extent), box, random)


def shifted(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """Shift every column by the same share of its span, until one reaches a bound or beyond."""
    span = np.maximum(box.high - box.low, 1e-30)
    sign = random.choice([-1, 1])
    distance = ((box.high - values) if sign > 0 else (values - box.low)) / span
    can_move = np.broadcast_to(box.high > box.low, values.shape)
    share = distance.min(where=can_move, initial=1) + random.choice([0, 0.15])
    return np.asarray(values + sign * share * span)


def noisy(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """Add noise to a signal, or pin some of a table's columns to an end of their range."""
    if extent.amplitudes is not None and extent.columns is None:
        return np.asarray(values + random.normal(0, values.std() / 4, values.shape))
    shape = np.shape(box.low) or values.shape[-1:]
    is_pinned = random.uniform(size=shape) < 1.5 / math.sqrt(math.prod(shape) + 2)
    return np.where(is_pinned, np.where(random.uniform(size=shape) < 0.5, *box), values)


def recoloured(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """Swap and scale the colours, a change that no bound on values could detect."""
    if extent.colours is None:
        return values
    shares = (values - box.low) / np.maximum(box.high - box.low, 1e-30)
    order = [2, 1, 0] if random.uniform() < 0.5 else random.permutation(3)
    gains = random.choice([0.7, 1, 1.4], (3, *[1] * (-1 - extent.colours)))
    return np.asarray(box.low + shares.take(order, extent.colours) * gains * (box.high - box.low))


def with_a_tone(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """Add a pure tone, as a worn bearing does, where the samples may have a broad spectrum."""
    if not _is_a_wave(extent):
        return values
    steps = np.arange(values.shape[-1]) * np.pi * random.uniform() ** 2
    tone = np.sin(steps + random.uniform(0, 2 * np.pi)) * (box.high - box.low) / 2
    share = random.choice([0.3, 0.9])
    return np.asarray((1 - share) * values + share * (tone + (box.high + box.low) / 2))


def _is_a_wave(extent: Extent) -> bool:
    is_signal = extent.amplitudes is not None and not extent.nonzeros
    return is_signal and len(extent.sizes) < 4 and extent.columns != -1 and extent.sizes[-1][0] > 16


STRONGER = Stress("stronger", brighter)
SHIFTED = Stress("shifted", shifted)


def stresses_for(extents: Sequence[Extent]) -> list[Stress]:
    found = [STRONGER, Stress("higher-contrast", more_contrast), SHIFTED, Stress("noisy", noisy)]
    if any(each.colours for each in extents):
        found.append(Stress("recoloured", recoloured))
    if any(map(_is_a_wave, extents)):
        found.append(Stress("tonal", with_a_tone))
    return found


def stressed(
    feeds: Tensors,
    stress: Stress,
    extents: Sequence[Extent],
    boxes: Mapping[str, Box],
    random: Random,
) -> Tensors:
    """Apply `stress` to each input that has a box, within that box."""
    changed = dict(feeds)
    for extent in extents:
        values, box = feeds[extent.input], boxes.get(extent.input)
        if box is not None and values.size:
            result = stress.apply(values.astype(np.float64), extent, box, random)
            result = np.clip(result, *box) * ((values != 0) if extent.nonzeros else 1)
            changed[extent.input] = _like(values, result)
    return changed


def calibration_copies(samples: Sequence[Tensors], extents: Sequence[Extent]) -> Iterator[Tensors]:
    """Yield a stressed copy of each sample, so that int8's ranges cover more than the samples."""
    boxes = {each.input: each.wide for each in extents if each.wide is not None}
    stresses, random = stresses_for(extents), Random(0)
    for index, feeds in enumerate(samples if boxes else ()):
        yield stressed(feeds, stresses[index % len(stresses)], extents, boxes, random)


def fainter(feeds: Tensors, extent: Extent, amplitude: float, darker: bool) -> Tensors:
    """Fade one input to `amplitude`: towards black if `darker`, or else towards its mean."""
    values = feeds[extent.input]
    own = amplitudes(values, extent.batched).min() if values.size else 0
    if own <= amplitude:
        return feeds
    pivot = extent.black if darker and extent.black is not None else _level(values, extent)
    return feeds | {extent.input: _like(values, pivot + (values - pivot) * (amplitude / own))}


def floor_of(values: Array, extent: Extent, sign: int) -> float:
    """Return the floor as the guard measures it, or with a `sign` of -1 the negated ceiling."""
    return float((sign * spaced_values(values, extent.batched)).min(axis=1).max())


def offset(feeds: Tensors, extent: Extent, box: Box, sign: int, floor: float) -> Tensors:
    """Shift one input up or down, until `floor_of` gives `floor`."""
    values = feeds[extent.input]
    shift = sign * max(floor - floor_of(values, extent, sign), 0)
    return feeds | {extent.input: _like(values, np.clip(values + np.float64(shift), *box))}


def resizable_axes(extent: Extent) -> list[int]:
    return [
        axis
        for axis in extent.open_axes
        if not (axis == 0 and extent.batched)
        if extent.sizes[axis][1] > max(extent.sizes[axis][0], _MAX_CHANNELS)
        or extent.sizes[axis][0] > _MAX_CHANNELS
    ]


def other_size(extent: Extent, axis: int, factor: float) -> int:
    """Return the samples' largest size times `factor`, or their smallest if it is below 1."""
    least, most = extent.sizes[axis]
    step = math.gcd(least, most, _STRIDE) if len(extent.sizes) > 3 else 1
    return max(1, round((most if factor > 1 else least) * factor / step)) * step


def resized(feeds: Tensors, sizes: Mapping[str, Mapping[int, int]]) -> Tensors:
    """Cut inputs short, or repeat them from the start. `sizes` are by input and axis."""
    changed = dict(feeds)
    for name, by_axis in sizes.items():
        for axis, size in by_axis.items():
            changed[name] = changed[name].take(np.arange(size), axis, mode="wrap")
    return changed


def _stretched(values: Array, pivot: Array, box: Box, random: Random) -> Array:
    """Stretch from the pivot until a value reaches a bound, or up to twice as far."""
    offsets = values - pivot
    distance = np.where(offsets > 0, box.high - pivot, box.low - pivot)
    used = np.divide(offsets, distance, out=np.zeros_like(offsets), where=distance != 0).max()
    return np.asarray(pivot + offsets * (random.choice([1, 1.4, 2]) / used if used > 0 else 1))


def _level(values: Array, extent: Extent) -> Array:
    """Return the mean of a signal or of each channel. For a table's row, return its mid-range."""
    if extent.columns is None:
        return np.asarray(values.mean())
    others = tuple(axis for axis in range(-values.ndim, 0) if axis != extent.columns)
    if extent.seen is not None and values.size == values.shape[extent.columns]:
        return np.asarray((extent.seen.low + extent.seen.high) / 2)
    return np.asarray(values.mean(others, keepdims=True))


def _like(old: Array, new: Array) -> Array:
    return np.asarray(new if old.dtype.kind == "f" else np.rint(new), old.dtype, order="C")
