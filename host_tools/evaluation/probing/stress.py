"""Copies of a sample as the field may bring it: brighter, fainter, noisier, or of another size.

A stress has only a few strengths, so that calibration meets the strongest that a probe will.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from host_tools.evaluation.probing.extents import Box, Extent
from sdk.guard.checked_range import amplitudes, spaced_values
from sdk.interface import Array, Tensors

# Its sequence is frozen for good, and these copies reach a bundle's hash.
Random = np.random.RandomState

# Networks halve a picture five times or so, and need each half to be whole.
_STRIDE = 32
# An open axis this short holds channels, whatever the file says.
_MOST_CHANNELS = 4


class Stress(NamedTuple):
    # What it makes of a copy, as in "on noisy copies of the samples".
    label: str
    apply: Callable[[Array, Extent, Box, Random], Array]


def brighter(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    pivot = (box.low + box.high) / 2 if extent.black is None else extent.black
    return _stretched(values, pivot, box, random)


def more_contrast(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    return _stretched(values, _level(values, extent), box, random)


def shifted(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """Every column moves by one share of its span, until the first is at an end, and a bit more."""
    span = np.maximum(box.high - box.low, 1e-30)
    sign = random.choice([-1, 1])
    room = ((box.high - values) if sign > 0 else (values - box.low)) / span
    has_room = np.broadcast_to(box.high > box.low, values.shape)
    share = room.min(where=has_room, initial=1) + random.choice([0, 0.15])
    return np.asarray(values + sign * share * span)


def noisy(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """For a table, some columns at an end of their range, and for a signal, noise."""
    if extent.amplitudes is not None and extent.columns is None:
        return np.asarray(values + random.normal(0, values.std() / 4, values.shape))
    shape = np.shape(box.low) or values.shape[-1:]
    is_pinned = random.uniform(size=shape) < 1.5 / math.sqrt(math.prod(shape) + 2)
    return np.where(is_pinned, np.where(random.uniform(size=shape) < 0.5, *box), values)


def recoloured(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """Other light, or samples that had red and blue swapped. No bound on values tells those."""
    if extent.colours is None:
        return values
    shares = (values - box.low) / np.maximum(box.high - box.low, 1e-30)
    order = [2, 1, 0] if random.uniform() < 0.5 else random.permutation(3)
    gains = random.choice([0.7, 1, 1.4], (3, *[1] * (-1 - extent.colours)))
    return np.asarray(box.low + shares.take(order, extent.colours) * gains * (box.high - box.low))


def with_a_tone(values: Array, extent: Extent, box: Box, random: Random) -> Array:
    """It puts into one frequency what the samples may spread over all, as a worn bearing does."""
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
    """Each input that has a box is taken to its ends."""
    changed = dict(feeds)
    for extent in extents:
        values, box = feeds[extent.input], boxes.get(extent.input)
        if box is not None and values.size:
            result = stress.apply(values.astype(np.float64), extent, box, random)
            result = np.clip(result, *box) * ((values != 0) if extent.nonzeros else 1)
            changed[extent.input] = _like(values, result)
    return changed


def calibration_copies(samples: Sequence[Tensors], extents: Sequence[Extent]) -> Iterator[Tensors]:
    """A stressed copy of each sample, so that int8's ranges cover what the samples lack."""
    boxes = {each.input: each.wide for each in extents if each.wide is not None}
    stresses, random = stresses_for(extents), Random(0)
    for index, feeds in enumerate(samples if boxes else ()):
        yield stressed(feeds, stresses[index % len(stresses)], extents, boxes, random)


def fainter(feeds: Tensors, extent: Extent, amplitude: float, darker: bool) -> Tensors:
    """One input faded to that amplitude: towards black, or else towards its own mean."""
    values = feeds[extent.input]
    own = amplitudes(values, extent.batched).min() if values.size else 0
    if own <= amplitude:
        return feeds
    pivot = extent.black if darker and extent.black is not None else _level(values, extent)
    return feeds | {extent.input: _like(values, pivot + (values - pivot) * (amplitude / own))}


def floor_of(values: Array, extent: Extent, sign: int) -> float:
    """As the guard finds it. With a `sign` of -1 it is the ceiling, negated."""
    return float((sign * spaced_values(values, extent.batched)).min(axis=1).max())


def offset(feeds: Tensors, extent: Extent, box: Box, sign: int, floor: float) -> Tensors:
    """One input shifted up, or down, until `floor_of` is that floor."""
    values = feeds[extent.input]
    shift = sign * max(floor - floor_of(values, extent, sign), 0)
    return feeds | {extent.input: _like(values, np.clip(values + np.float64(shift), *box))}


def resizable_axes(extent: Extent) -> list[int]:
    return [
        axis
        for axis in extent.open_axes
        if not (axis == 0 and extent.batched)
        if extent.sizes[axis][1] > max(extent.sizes[axis][0], _MOST_CHANNELS)
        or extent.sizes[axis][0] > _MOST_CHANNELS
    ]


def other_size(extent: Extent, axis: int, factor: float) -> int:
    """Beyond the samples' largest size by that factor, or beyond their smallest."""
    least, most = extent.sizes[axis]
    step = math.gcd(least, most, _STRIDE) if len(extent.sizes) > 3 else 1
    return max(1, round((most if factor > 1 else least) * factor / step)) * step


def resized(feeds: Tensors, sizes: Mapping[str, Mapping[int, int]]) -> Tensors:
    """Cut short, or repeated from the start. `sizes` are by input and axis."""
    changed = dict(feeds)
    for name, by_axis in sizes.items():
        for axis, size in by_axis.items():
            changed[name] = changed[name].take(np.arange(size), axis, mode="wrap")
    return changed


def _stretched(values: Array, pivot: Array, box: Box, random: Random) -> Array:
    """Away from the pivot until a value is at an end, and up to twice as far, as if overexposed."""
    offsets = values - pivot
    room = np.where(offsets > 0, box.high - pivot, box.low - pivot)
    used = np.divide(offsets, room, out=np.zeros_like(offsets), where=room != 0).max()
    return np.asarray(pivot + offsets * (random.choice([1, 1.4, 2]) / used if used > 0 else 1))


def _level(values: Array, extent: Extent) -> Array:
    """The mean of a signal, or of each channel of one. A table's row has none, so its middle."""
    if extent.columns is None:
        return np.asarray(values.mean())
    others = tuple(axis for axis in range(-values.ndim, 0) if axis != extent.columns)
    if extent.seen is not None and values.size == values.shape[extent.columns]:
        return np.asarray((extent.seen.low + extent.seen.high) / 2)
    return np.asarray(values.mean(others, keepdims=True))


def _like(old: Array, new: Array) -> Array:
    return np.asarray(new if old.dtype.kind == "f" else np.rint(new), old.dtype, order="C")
