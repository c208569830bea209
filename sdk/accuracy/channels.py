"""Measures each channel's error against its variation over the samples, ignoring its offset."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from sdk.accuracy.noise import EXACT_DB, MAX_CHANNELS, find_masks
from sdk.bundle.tensor_file import stacked
from sdk.interface import Array, Tensors

# With fewer values than this, a channel's variation is not known.
_FEWEST_VALUES = 8
# Up to this many channels each mean something to an app. More are features or positions.
_FEW, _FEW_BEFORE_A_SEQUENCE = 64, 16
# How much noisier than the limit one of many channels may be, or a channel's typical values.
SLACK_DB = 10.0
_MOST_KEPT, _KEPT_OF_AN_ANSWER = 2**14, 32


class ChannelNoise(NamedTuple):
    output: str
    where: str
    snr_db: float
    # How far it may lie under the output's limit.
    slack_db: float


def channel_noise(
    name: str,
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    usual: Sequence[Tensors] = (),
    is_quantity: bool = False,
) -> Iterator[ChannelNoise]:
    """Yield the worst channels of one output. `usual` answers count too, if they vary more.

    For a quantity the median counts too, since a few huge values can own all of its variance.
    """
    known = _gather(name, usual, usual)
    for axis, sums in _gather(name, expected, actual).items():
        if not sums.is_known:
            continue
        variation, idle = sums.variation, sums.idle
        other = known.get(axis)
        if other is not None and other.is_known and len(other.count) == len(variation):
            variation, idle = np.maximum(variation, other.variation), idle & other.idle
        judged = np.flatnonzero(~idle)
        if not len(judged):
            continue
        variation, error = variation[judged], sums.error[judged] / sums.count[judged]
        ratios = _decibels(variation, error)
        worst = int(ratios.argmin())
        where = f"'{name}'" if len(idle) == 1 else f"channel {judged[worst]} of '{name}'"
        where += f" (axis {axis})" if sums.rank > 2 else ""
        yield ChannelNoise(name, where, ratios[worst], 0 if sums.are_few else SLACK_DB)
        if is_quantity and sums.are_few:
            spread, error = sums.typical()
            if other is not None and len(other.count) == len(spread):
                spread = np.maximum(spread, other.typical()[0])
            ratios = np.where(idle | (spread == 0), EXACT_DB, _decibels(spread**2, error**2))
            where = f"the typical values of channel {ratios.argmin()} of '{name}'"
            yield ChannelNoise(name, where, ratios.min(), SLACK_DB)
        if not sums.are_few:
            together = _decibels(variation.sum(), error.sum())
            yield ChannelNoise(name, f"'{name}' without its offsets", float(together), 0)


def _decibels(signal: Array, error: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratios = np.where(error == 0, EXACT_DB, 10 * np.log10(signal / error))
    return np.asarray(np.nan_to_num(ratios, nan=-EXACT_DB).clip(-EXACT_DB, EXACT_DB))


class _Sums:
    """The running sums of each channel along one axis."""

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self.rank, size = len(shape), shape[axis]
        self.are_few = size <= (_FEW_BEFORE_A_SEQUENCE if (self.rank, axis) == (3, 1) else _FEW)
        self.count, self._total, self._energy, self.error = np.zeros((4, size))
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        self._answers = 0
        # Some values and their squared errors, as (2, rows, channels).
        self._some = np.zeros((2, 0, size))

    def add(self, wanted: Array, errors: Array, counts: Array, axis: int) -> None:
        """Add a stack of answers, which are zero wherever they do not count."""
        others = tuple(other for other in range(wanted.ndim) if other != axis + 1)
        self._answers += len(wanted)
        self.count += counts.sum(others)
        self._total += wanted.sum(others)
        self._energy += np.square(wanted).sum(others)
        self.error += errors.sum(others)
        if self.are_few and self._some.shape[1] < _MOST_KEPT:
            pairs = np.moveaxis(np.array([wanted, errors]), axis + 2, -1)
            pairs = pairs.reshape(2, -1, len(self.count))
            step = max(1, pairs.shape[1] // (len(wanted) * _KEPT_OF_AN_ANSWER)) | 1
            self._some = np.concatenate([self._some, pairs[:, ::step]], axis=1)
        np.minimum(self._low, wanted.min(others), out=self._low)
        np.maximum(self._high, wanted.max(others), out=self._high)

    def typical(self) -> tuple[Array, Array]:
        """The median distance of a value from the median, and the median error."""
        values, errors = self._some
        spread = np.median(np.abs(values - np.median(values, axis=0)), axis=0)
        return spread, np.sqrt(np.median(errors, axis=0))

    @property
    def is_known(self) -> bool:
        return bool(self._answers > 1 and self.count.max() >= _FEWEST_VALUES)

    @property
    def variation(self) -> Array:
        count = np.maximum(self.count, 1)
        power = self._energy / count
        variance = power - np.square(self._total / count)
        # A constant has no variation but its own rounding, so its size is the only yardstick.
        return np.asarray(np.where(variance <= 1e-8 * power, power, variance))

    @property
    def idle(self) -> Array:
        """Which channels are dead or seldom fire, and so have no variation to measure against."""
        peaks = np.maximum(-self._low, self._high)
        dead = (peaks <= peaks.max() * np.finfo(np.float32).eps) | (self.count < _FEWEST_VALUES)
        seldom = (self._total < 0.1 * self.count * peaks) | (peaks < 0.01 * min(peaks.max(), 1))
        may_fire = (self._low >= 0) & ((self._high <= 1) | (not self.are_few))
        return np.asarray(dead | (seldom & may_fire))


def _gather(name: str, expected: Iterable[Tensors], actual: Iterable[Tensors]) -> dict[int, _Sums]:
    sums: dict[int, _Sums] | None = None
    pairs = ({"wanted": ours[name], "got": theirs[name]} for ours, theirs in zip(expected, actual))
    for stack in stacked(pairs):
        if stack["wanted"].dtype.kind != "f" or not stack["wanted"].size:
            continue
        wanted, got = (_with_channels(stack[side]) for side in ("wanted", "got"))
        shape = wanted.shape[1:]
        if sums is None:
            sums = {axis: _Sums(shape, axis) for axis in _channel_axes(shape)}
        counts = np.isfinite(wanted) & ~find_masks(wanted)
        wanted = np.where(counts, wanted, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.square(np.where(counts, got - wanted, 0))
            for axis, each in list(sums.items()):
                if len(shape) == each.rank and shape[axis] == len(each.count):
                    each.add(wanted, errors, counts, axis)
                else:
                    del sums[axis]
    return sums or {}


def _with_channels(stack: Array) -> Array:
    """Each answer gets a batch axis and a channel axis, and loses trailing axes of one."""
    shape = stack.shape[1:]
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    return stack.reshape(len(stack), *(1,) * (2 - len(shape)), *shape).astype(np.float64)


def _channel_axes(shape: tuple[int, ...]) -> list[int]:
    """Guess the channel axes: first or last, and for a picture whichever is shorter."""
    axes = sorted({1, len(shape) - 1}, key=lambda axis: (shape[axis], axis))
    return [axis for axis in (axes if len(shape) < 4 else axes[:1]) if shape[axis] <= MAX_CHANNELS]
