"""Measures the range of each input in the samples, and how far beyond it a variant is probed."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sdk.bundle.tensor_file import stacked
from sdk.guard.checked_range import amplitudes, nonzeros
from sdk.interface import Array, Preparation, Tensors, TensorSpec

# More would be the pixels of a flattened picture, whose bounds would show a fixed camera's scene.
_MAX_COLUMNS, _MAX_COLOURS = 256, 16
# Columns get bounds of their own when one spans less than this share of what all do together.
_NARROW = 0.4
# The margin beyond the samples, in halves of their span. It is wider after a long tail.
_MARGINS = (0.25, 1.5)
# If this share of the samples reaches the same extreme, it is the end of a scale, such as white.
_SATURATED = 0.1
# The share of values that are not 0 in a sparse input, such as the counts of words.
_SPARSE = 0.15
# An item with fewer values than this has no meaningful amplitude.
_VALUES_FOR_AN_AMPLITUDE = 16


class Box(NamedTuple):
    """Bounds on values, shaped to broadcast against the input."""

    low: Array
    high: Array

    def towards(self, other: "Box", share: float) -> "Box":
        pairs = zip(self, other, strict=True)
        return Box(*(ours + share * (theirs - ours) for ours, theirs in pairs))

    def around_zero(self, factor: float) -> "Box":
        peak = np.maximum(-self.low, self.high) * factor
        return Box(-peak, peak)

    def within(self, other: "Box") -> "Box":
        return Box(np.maximum(self.low, other.low), np.minimum(self.high, other.high))


@dataclass(frozen=True, kw_only=True)
class Extent:
    input: str
    # The least and greatest size of each axis, and the axes that the model leaves open.
    sizes: tuple[tuple[int, int], ...] = ()
    open_axes: tuple[int, ...] = ()
    # Each axis that follows a frame's size, with the least and greatest that preprocessing gives.
    free_sides: tuple[tuple[int, int, int], ...] = ()
    # The bounds of the samples. None where magnitude means nothing, as for token ids and text.
    seen: Box | None = None
    # The wider bounds for calibration. None for inputs that are never stressed, such as masks.
    wide: Box | None = None
    # The axis of a tabular input's columns, counted from the end.
    columns: int | None = None
    # The value of no signal at all, and the amplitude of each item. None where that means nothing.
    black: Array | None = None
    amplitudes: Array | None = None
    # Of a mask, flags or a sparse input: the fewest and the most values in an item that are not 0.
    nonzeros: tuple[int, int] | None = None

    @property
    def batched(self) -> bool:
        return 0 in self.open_axes and len(self.sizes) > 1

    @property
    def colours(self) -> int | None:
        """The axis of a picture's three colours, counted from the end."""
        axes = (-3, -1) if len(self.sizes) == 4 and self.wide else ()
        return next((axis for axis in axes if self.sizes[axis] == (3, 3)), None)


def survey(
    inputs: Sequence[TensorSpec],
    samples: Sequence[Tensors],
    preparation: Preparation | None = None,
    lookups: Collection[str] = (),
) -> tuple[Extent, ...]:
    """Measure each input over the samples. `lookups` are the inputs that only index a table."""
    surveys = [_Survey(spec) for spec in inputs]
    for stack in stacked(samples):
        for each in surveys:
            each.add(stack[each.spec.name])
    return tuple(each.extent(preparation, each.spec.name in lookups) for each in surveys)


class _Survey:
    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self._shapes: set[tuple[int, ...]] = set()
        sizes = ("?",) if spec.shape is None else spec.shape
        self._open = tuple(axis for axis, size in enumerate(sizes) if isinstance(size, str))
        # By the axis that may hold columns, or None: each sample's least and greatest values.
        self._ends: dict[int | None, list[Array]] = {}
        self._amplitudes: list[Array] = []
        self._distinct: set[float] = set()
        self._nonzeros: list[int] = []
        self._values = 0

    def add(self, stack: Array) -> None:
        shape = stack.shape[1:]
        self._shapes.add(shape)
        if stack.dtype.kind not in "fiub" or not stack.size:
            return
        for axis in (None, *_column_axes(shape)):
            table = stack[..., None] if axis is None else np.moveaxis(stack, axis, -1)
            table = table.reshape(len(stack), -1, table.shape[-1])
            ends = np.array([table.min(axis=1), table.max(axis=1)], np.float64)
            self._ends.setdefault(axis, []).append(ends)
        if len(self._distinct) <= 2:
            self._distinct.update(np.unique(stack)[:3].tolist())
        batched, self._values = 0 in self._open and len(shape) > 1, self._values + stack.size
        with np.errstate(invalid="ignore"):
            self._amplitudes += [amplitudes(values, batched) for values in stack]
        if len(shape) < 4 or len(self._distinct) <= 2:
            self._nonzeros += [count for values in stack for count in nonzeros(values, batched)]

    def extent(self, preparation: Preparation | None, is_lookup: bool) -> Extent:
        name, shapes = self.spec.name, sorted(self._shapes)
        if len({len(shape) for shape in shapes}) > 1:
            return Extent(input=name)
        sizes = tuple((min(each), max(each)) for each in zip(*shapes, strict=True))
        open_axes = tuple(range(len(sizes))) if self.spec.shape is None else self._open
        plain = Extent(input=name, sizes=sizes, open_axes=open_axes)
        ends = {
            axis: np.concatenate(parts, axis=1)
            for axis, parts in self._ends.items()
            if axis is None or sizes[axis][0] == sizes[axis][1]
        }
        is_image = preparation is not None and preparation.input == name
        if is_image and preparation:
            plain = replace(plain, free_sides=preparation.free_axes)
        is_mask = self._distinct in ({1}, {0, 1}) and not is_image
        is_sparse = len(sizes) < 4 and 0 < sum(self._nonzeros) < _SPARSE * self._values
        if is_mask or (is_sparse and not is_lookup):
            plain = replace(plain, nonzeros=(min(self._nonzeros), max(self._nonzeros)))
        if is_lookup or not ends or not np.isfinite(ends[None]).all():
            return plain
        columns = None if is_image or is_sparse else _columns(ends)
        seen, wide = (_shaped(box, columns) for box in _boxes(*ends[columns]))
        dtype = np.dtype(self.spec.dtype)
        if is_mask:
            return replace(plain, seen=Box(np.zeros(()), np.ones(())))
        is_count = dtype.kind != "f" and dtype.itemsize > 2
        if is_count or (len(self._distinct) <= 2 and not is_image):
            return replace(plain, seen=seen, columns=columns)
        if is_image and preparation:
            seen, wide = _of_pictures(seen, preparation)
        if dtype.kind != "f":
            wide = wide.within(Box(*np.array([np.iinfo(dtype).min, np.iinfo(dtype).max])))
        return self._with_amplitudes(replace(plain, seen=seen, wide=wide, columns=columns), wide)

    def _with_amplitudes(self, extent: Extent, wide: Box) -> Extent:
        shape, found = max(self._shapes), np.concatenate(self._amplitudes)
        black = wide.low if len(shape) > 3 else np.clip(0, *wide)
        # Where columns differ by their offsets, those make most of any amplitude.
        offsets = amplitudes(np.broadcast_to(black, shape), extent.batched).max()
        is_long = math.prod(shape[extent.batched :]) >= _VALUES_FOR_AN_AMPLITUDE
        is_signal = is_long and np.median(found) > 4 * offsets
        return replace(extent, black=black, amplitudes=found) if is_signal else extent


def _column_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes that may hold columns, since channels may come first or last."""
    most = _MAX_COLUMNS if len(shape) < 4 else _MAX_COLOURS
    axes = dict.fromkeys([-1, min(1 - len(shape), -1)] if shape else [])
    return [axis for axis in axes if 1 < shape[axis] <= most]


def _columns(ends: dict[int | None, Array]) -> int | None:
    """Return the axis along which the spans differ most, or None if one scale fits them all."""

    def narrowest(axis: int | None) -> float:
        lows, highs = ends[axis]
        return float((highs.max(axis=0) - lows.min(axis=0)).min())

    axis = min(ends, key=narrowest)
    return axis if narrowest(axis) < _NARROW * narrowest(None) else None


def _boxes(lows: Array, highs: Array) -> tuple[Box, Box]:
    """Return the bounds of (samples, columns) as they were seen, and with a margin."""
    low, high = lows.min(axis=0), highs.max(axis=0)
    # A category that no sample has is a column of zeros among others of zeros and ones.
    if ((low == 0) & (high == 1)).any():
        high = np.where((low == 0) & (high == 0), 1, high)
    least, most = (share * (high - low) / 2 for share in _MARGINS)

    def beyond(ends: Array) -> Array:
        end = ends.max(axis=0)
        margin = np.clip(end - np.quantile(ends, 0.9, axis=0), least, most)
        is_saturated = (ends == end).sum(axis=0) >= max(2, _SATURATED * len(ends))
        reach = end + np.where(is_saturated, 0, margin)
        # A value that never changes sign may feed a root or a logarithm, so it keeps its sign.
        return np.asarray(np.where(end <= 0, np.minimum(reach, 0), reach))

    return Box(low, high), Box(-beyond(-lows), np.maximum(beyond(highs), high))


def _shaped(box: Box, columns: int | None) -> Box:
    shape = () if columns is None else (-1, *[1] * (-1 - columns))
    return Box(box.low.reshape(shape), box.high.reshape(shape))


def _of_pictures(seen: Box, preparation: Preparation) -> tuple[Box, Box]:
    """Return the bounds as they were seen, and the full range from black to white."""
    shape = (-1, 1, 1) if preparation.layout == "nchw" else (-1,)
    mean, std = (np.reshape(part, shape) for part in (preparation.mean, preparation.std))
    low, high = ((pixel * preparation.scale - mean) / std for pixel in (0, 255))
    whole = Box(*np.broadcast_arrays(low, high))
    return seen.within(whole), whole
