"""Lists the ways in which a converter may lay out a tensor, and tells them apart by values."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sdk.bundle.manifest import Binding
from sdk.interface import Array, TensorSpec

# See `Binding.axes`.
Axes = tuple[int, ...] | None


def layouts(rank: int) -> list[Axes]:
    """Return the layouts to try: unchanged, channels moved last, and channels moved first."""
    if rank < 3:
        return [None]
    return [None, *dict.fromkeys([(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))])]


def moved(array: Array, axes: Axes) -> Array:
    return array.transpose(axes) if axes else array


def moved_back(array: Array, axes: Axes) -> Array:
    return array.transpose(np.argsort(axes)) if axes else array


def fits(name: str, shape: tuple[int, ...], tensors: Sequence[TensorSpec]) -> Iterator[Binding]:
    """Yield each way in which an array of `shape` can be one of `tensors`, likeliest first."""
    rank = len(shape)
    for tensor in [found for found in tensors if found.name == name] or tensors:
        sizes = tensor.shape or ()
        if rank == 0 and set(sizes) <= {1}:
            yield Binding(name, tensor.name)
        elif len(sizes) == rank:
            for axes in layouts(rank):
                pairs = zip(sizes, axes or range(rank), strict=True)
                if all(isinstance(size, str) or size == shape[axis] for size, axis in pairs):
                    yield Binding(name, tensor.name, axes)


def disturbed(array: Array, random: np.random.Generator) -> Array:
    """Add noise to floats, since a blank or symmetric input fits any layout."""
    if array.dtype.kind != "f":
        return array
    # Towards the middle, so that the values stay in the range that the model knows.
    middle = array.mean() if array.size > 1 and np.ptp(array) else array + 1
    return np.asarray(array + (middle - array) * random.random(array.shape) / 4, array.dtype)


def relative_error(expected: Sequence[Array], found: Sequence[Array]) -> float:
    if [array.size for array in expected] != [array.size for array in found]:
        return math.inf
    wanted, got = (np.concatenate([array.ravel() for array in side]) for side in (expected, found))
    if wanted.dtype.kind != "f":
        return float(np.mean(wanted != got)) if wanted.size else 0.0
    finite = np.isfinite(wanted)
    wanted, got = wanted[finite].astype(np.float64), got[finite].astype(np.float64)
    if not wanted.size or not np.isfinite(got).all():
        return math.inf if wanted.size else 0.0
    # An output that hardly varies is still allowed float32's own rounding.
    spread = max(wanted.std(), 1e-3 * np.abs(wanted).max(), 1e-4)
    return float(np.sqrt(np.mean((wanted - got) ** 2)) / spread)
