"""Golden inputs that are generated from a recipe, which holds statistics and no sample.

Only sums, products and square roots are used, one value at a time. IEEE 754 says how each of them
rounds, so every machine gets the same bits.
"""

from __future__ import annotations

import math
from typing import Dict, Literal, Optional, Sequence, Tuple, overload

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from sdk.accuracy.replay import hash_stream
from sdk.base.text import format_limit
from sdk.bundle.tensor_file import DTYPES
from sdk.interface import Array, Tensors
from sdk.limits import MAX_GOLDEN_BYTES, MAX_GOLDEN_SAMPLES

RECIPE_FORMAT = 1
_WORD_LENGTH = 5


class ChannelStatistics(Struct, frozen=True, array_like=True):
    mean: float
    deviation: float
    low: float
    high: float
    # Its values are whole numbers.
    whole: bool


class Distribution(Struct, frozen=True, omit_defaults=True):
    """What the values of one input are like."""

    dtype: str
    # Along the last axis, a mask is a run of ones and then zeros, or the reverse, and a ramp
    # counts up from `low`.
    kind: Literal["noise", "ones_first", "ones_last", "ramp", "words"] = "noise"
    # One for the whole tensor, or one for each place along `channel_axis`.
    channels: Tuple[ChannelStatistics, ...] = ()
    channel_axis: Optional[int] = None
    # The spectrum: the shares of the variance that lie in blocks with a side of 1, 2, 4 and so on.
    octaves: Tuple[float, ...] = (1.0,)
    # The share that is the same throughout one item of a batch, as a picture's brightness is.
    level: float = 0.0
    # The share that all channels have in common.
    coherence: float = 0.0

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES or not (self.channels or self.kind == "words"):
            raise ValueError("an input has no known type, or no statistics")


class Slot(Struct, frozen=True, omit_defaults=True):
    """One input of one call."""

    shape: Tuple[int, ...]
    # For lengths and indices, which must fit the sizes of this call.
    most: Optional[int] = None
    # For sizes and settings, which are not drawn.
    values: Tuple[int, ...] = ()


class InputRecipe(Struct, frozen=True, kw_only=True):
    format: int = RECIPE_FORMAT
    inputs: Dict[str, Distribution]
    layouts: Tuple[Dict[str, Slot], ...]
    # One for each golden input. The seeds 0, 1, 2 and so on take the layouts in turn.
    seeds: Tuple[int, ...]

    def __post_init__(self) -> None:
        if not (self.layouts and 1 <= len(self.seeds) <= MAX_GOLDEN_SAMPLES):
            raise ValueError(f"it needs from 1 to {MAX_GOLDEN_SAMPLES} golden samples")
        for layout in self.layouts:
            if layout.keys() != self.inputs.keys():
                raise ValueError("its shapes are for other inputs than its statistics")
            if not 0 <= self.bytes_of(layout) <= MAX_GOLDEN_BYTES:
                raise ValueError(f"an input is over the limit of {format_limit(MAX_GOLDEN_BYTES)}")

    def bytes_of(self, layout: Dict[str, Slot]) -> int:
        return sum(
            math.prod(slot.shape) * _numpy_type(self.inputs[name]).itemsize
            for name, slot in layout.items()
        )

    def layout_of(self, seed: int) -> Dict[str, Slot]:
        return self.layouts[seed % len(self.layouts)]


class Generated(Sequence[Tensors]):
    """Each input is made when it is asked for, so dozens take the memory of one."""

    def __init__(self, recipe: InputRecipe) -> None:
        self.recipe = recipe

    def __len__(self) -> int:
        return len(self.recipe.seeds)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...

    @overload
    def __getitem__(self, index: slice) -> Generated: ...

    def __getitem__(self, index: int | slice) -> Tensors | Generated:
        if isinstance(index, slice):
            return Generated(replace(self.recipe, seeds=self.recipe.seeds[index]))
        seed = self.recipe.seeds[index]
        return {
            name: _draw(f"{seed}/{name}", self.recipe.inputs[name], slot)
            for name, slot in self.recipe.layout_of(seed).items()
        }


def spatial_axes(rank: int, channel_axis: int | None) -> list[int]:
    """Return the axes along which neighbours may be alike. The first of several is the batch."""
    return [axis for axis in range(rank > 1, rank) if axis != channel_axis]


def _numpy_type(source: Distribution) -> np.dtype[np.generic]:
    return np.dtype(object if source.dtype == "str" else source.dtype)


def _draw(key: str, source: Distribution, slot: Slot) -> Array:
    shape, size = slot.shape, math.prod(slot.shape)
    if slot.values or not size:
        values = np.array(slot.values)
    elif source.kind == "words":
        letters = hash_stream.integers(key, size * _WORD_LENGTH, 26).reshape(size, -1) + ord("a")
        values = np.array(["".join(map(chr, word)) for word in letters.tolist()], object)
    elif source.kind == "ramp":
        values = np.broadcast_to(np.arange(shape[-1]) + source.channels[0].low, shape)
    elif source.kind == "noise":
        values = _shaped_noise(key, source, slot)
    else:
        last = hash_stream.integers(key, size // shape[-1], shape[-1])
        values = np.arange(shape[-1]) <= last[:, None]
        values = values[:, ::-1] if source.kind == "ones_last" else values
    return np.array(values.reshape(shape), _numpy_type(source), order="C")


def _shaped_noise(key: str, source: Distribution, slot: Slot) -> Array:
    shape, axis = slot.shape, source.channel_axis
    spatial = spatial_axes(len(shape), axis)
    field = _field(key, source, shape, spatial)
    if source.coherence:
        single = tuple(1 if each == axis else size for each, size in enumerate(shape))
        common = _field(f"{key}/common", source, single, spatial)
        field = _gain(1 - source.coherence) * field + _gain(source.coherence) * common
    table = np.array([(c.mean, c.deviation, c.low, c.high, c.whole) for c in source.channels])
    along = [-1 if each == axis else 1 for each in range(len(shape))]
    mean, deviation, low, high, whole = (column.reshape(along) for column in table.T)
    values = field.astype(np.float64) * deviation + mean
    if whole.any():
        values = np.where(whole, np.rint(values), values)
    high = high if slot.most is None else np.minimum(high, slot.most)
    return np.asarray(np.minimum(np.maximum(values, low), high))


def _field(key: str, source: Distribution, shape: tuple[int, ...], spatial: list[int]) -> Array:
    """Noise of variance 1. From the coarsest octave on, each is doubled and added to the next."""
    sizes = [shape]
    for _ in source.octaves[1:]:
        sizes.append(tuple(n // 2 + 1 if a in spatial else n for a, n in enumerate(sizes[-1])))
    flat = tuple(1 if axis in spatial else size for axis, size in enumerate(shape))
    field: Array = np.broadcast_to(
        _gain(source.level) * hash_stream.noise(f"{key}/level", flat), sizes[-1]
    )
    for octave in reversed(range(len(sizes))):
        size = sizes[octave]
        if octave + 1 < len(sizes):
            # The shift keeps the edges of blocks off the grid that strided layers have.
            shifts = hash_stream.integers(f"{key}/shift/{octave}", len(spatial), 2)
            for axis, shift in zip(spatial, shifts):
                field = field.take((np.arange(size[axis]) + shift) // 2, axis)
        field = field + _gain(source.octaves[octave]) * hash_stream.noise(f"{key}/{octave}", size)
    return np.asarray(field)


def _gain(share: float) -> np.float32:
    return np.float32(math.sqrt(share))
