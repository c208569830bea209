"""Error relative to the signal's own spread, per output and per group of channels.

Channels are grouped by their range in the reference, so that box coordinates in the hundreds cannot
hide ruined scores in the same tensor. Nothing says which axis holds the channels, so each is tried.
Nor can the huge negative numbers that mask some scores hide the rest.
"""

from __future__ import annotations

import math
from itertools import groupby
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from sdk.bundle.tensor_file import stacked
from sdk.interface import Array, Tensors

# Stands for "no error at all", and its negative for "no answer at all": JSON has no infinity.
EXACT_DB = 150.0

# Channels are in different groups when their peaks are this far apart, with none between.
_RANGE_GAP = 8.0
MAX_CHANNELS = 4096
# With fewer values than these, a channel may look quiet, or look like a probability, by chance.
_VALUES_FOR_A_RANGE = 3
_VALUES_FOR_A_PROBABILITY = 64
# Models mask a score by setting it to -10,000 or less, or by adding that.
_MASKED_BELOW = -5000


class Mismatch(Exception):
    """The answers differ in a way that no number describes."""


class Noise(NamedTuple):
    """The energy of the signal and of the error in one group of channels, sample by sample."""

    output: str
    where: str
    signal: Array
    error: Array

    @property
    def snr_db(self) -> float:
        signal, error = float(self.signal.sum()), float(self.error.sum())
        if error == 0:
            return EXACT_DB
        if not 0 < signal / error < math.inf:
            return EXACT_DB if signal > error else -EXACT_DB
        return max(-EXACT_DB, min(EXACT_DB, 10 * math.log10(signal / error)))

    @property
    def standard_error_db(self) -> float:
        """The standard error of `snr_db`, by the delta method. It needs two samples or more."""
        if not (self.signal.any() and self.error.any()):
            return 0.0
        shares = self.signal / self.signal.mean() - self.error / self.error.mean()
        spread = float(np.nan_to_num(shares).std(ddof=1))
        return 10 / math.log(10) * spread / math.sqrt(len(shares))

    def summed_over(self, stretches: Sequence[slice]) -> Noise:
        """The same noise, with each stretch of samples as one."""
        signal, error = (
            np.array([x[at].sum() for at in stretches]) for x in (self.signal, self.error)
        )
        return self._replace(signal=signal, error=error)


class _Group(NamedTuple):
    output: str
    # The channel axis in a stack of samples, or None for the whole tensor.
    axis: int | None = None
    channels: Array | None = None
    skips_masks: bool = False

    def take(self, stack: Array) -> Array:
        """The group's values, in one row for each sample."""
        return _rows(stack if self.channels is None else stack.take(self.channels, self.axis))

    def __str__(self) -> str:
        if self.skips_masks:
            return f"the unmasked values of '{self.output}'"
        if self.channels is None:
            return f"'{self.output}'"
        first, last = self.channels[0], self.channels[-1]
        if first == last:
            return f"channel {first} of '{self.output}'"
        some = "" if last - first + 1 == len(self.channels) else f"{len(self.channels)} of "
        return f"{some}channels {first} to {last} of '{self.output}'"


def measure_noise(expected: Sequence[Tensors], actual: Sequence[Tensors]) -> list[Noise]:
    """Compare every tensor of `expected`. Raises `Mismatch`."""
    if len(expected) != len(actual):
        raise Mismatch(f"it gave {len(actual)} answers to {len(expected)} inputs")
    groups = find_groups(expected)
    noises = []
    with np.errstate(over="ignore", invalid="ignore"):
        for output, alike in groupby(groups, lambda group: group.output):
            moments: list[tuple[_Group, list[Array]]] = [(group, []) for group in alike]
            pairs = (_pair(output, wanted, got) for wanted, got in zip(expected, actual))
            for stack in stacked(pairs):
                wanted, got = _as_numbers(output, stack["wanted"], stack["got"])
                for group, parts in moments:
                    signal = group.take(wanted)
                    if group.skips_masks:
                        signal = np.where(_masks(signal), np.nan, signal)
                    parts.append(_moments(signal, group.take(got)))
            noises += [_noise(group, *np.hstack(parts)) for group, parts in moments]
    return noises


def _pair(name: str, expected: Tensors, actual: Tensors) -> Tensors:
    wanted, got = expected[name], actual.get(name)
    if got is None:
        raise Mismatch(f"it has no output '{name}'")
    if got.shape != wanted.shape:
        raise Mismatch(f"'{name}' has shape {got.shape} where the original gives {wanted.shape}")
    if got.dtype != wanted.dtype and wanted.dtype.kind not in "OU":
        raise Mismatch(f"'{name}' is {got.dtype} where the original gives {wanted.dtype}")
    return {"wanted": wanted, "got": got}


def _as_numbers(name: str, wanted: Array, got: Array) -> tuple[Array, Array]:
    if wanted.dtype.kind in "OU":
        return np.ones(wanted.shape), np.asarray(wanted == got, np.float64)
    if (np.isfinite(wanted) & ~np.isfinite(got)).any():
        raise Mismatch(f"'{name}' has NaN or infinity where the original has none")
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    if np.isinf(wanted).any() and not _keeps_infinities(_rows(wanted), _rows(got)):
        raise Mismatch(f"'{name}' has NaN or an ordinary value where the original has infinity")
    return wanted, got


def _rows(stack: Array) -> Array:
    return stack.reshape(len(stack), stack.size // len(stack))


def _keeps_infinities(wanted: Array, got: Array) -> bool:
    """Return whether each infinity is still beyond every real score, even if it was clamped."""
    finite = np.where(np.isfinite(wanted), wanted, 0)
    below, above = got < finite.min(axis=1)[:, None], got > finite.max(axis=1)[:, None]
    return bool(below[wanted == -np.inf].all() and above[wanted == np.inf].all())


def find_masks(stack: Array) -> Array:
    """Where the answers of a stack have a score masked."""
    if not (stack < _MASKED_BELOW).any():
        return np.zeros(stack.shape, bool)
    return _masks(_rows(stack)).reshape(stack.shape)


def _masks(rows: Array) -> Array:
    """Where a value is hugely negative, and far from all the others of its row."""
    low = rows < _MASKED_BELOW
    others = np.abs(rows).max(axis=1, keepdims=True, initial=0, where=~low & np.isfinite(rows))
    return np.asarray(low & (others > 0) & (rows / _RANGE_GAP < -others))


def _moments(wanted: Array, got: Array) -> Array:
    """For each row: the count, mean and centred energy of the signal, and the error's energy."""
    finite = np.isfinite(wanted)
    counts = finite.sum(axis=1)
    means = wanted.sum(axis=1, where=finite) / np.maximum(counts, 1)
    centred = np.square(wanted - means[:, None]).sum(axis=1, where=finite)
    return np.array([counts, means, centred, np.square(got - wanted).sum(axis=1, where=finite)])


def _noise(group: _Group, counts: Array, means: Array, centred: Array, error: Array) -> Noise:
    mean = (counts * means).sum() / max(counts.sum(), 1)
    spread = centred + counts * (means - mean) ** 2
    energy = centred + counts * means**2
    # A constant has no spread but its own rounding, so its size is the only yardstick.
    is_constant = spread.sum() <= 1e-10 * energy.sum()
    return Noise(group.output, str(group), energy if is_constant else spread, error)


class _Ranges:
    """The lowest and highest value of each channel, along every axis whose size never changes."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.rank = len(shape)
        self.count = 0
        self.has_masks = False
        self.by_axis = {
            axis: (np.full(size, np.inf), np.full(size, -np.inf))
            for axis, size in enumerate(shape)
            if axis and 1 < size <= MAX_CHANNELS
        }

    def add(self, values: Array) -> None:
        self.count += values.size
        values = np.where(np.isfinite(values), values, 0)
        self.has_masks = self.has_masks or bool(find_masks(values).any())
        for axis, (low, high) in list(self.by_axis.items()):
            if values.ndim != self.rank or values.shape[axis] != len(low):
                del self.by_axis[axis]
            elif values.size:
                others = tuple(other for other in range(self.rank) if other != axis)
                np.minimum(low, values.min(others), out=low)
                np.maximum(high, values.max(others), out=high)


def find_groups(expected: Iterable[Tensors]) -> list[_Group]:
    ranges: dict[str, _Ranges] = {}
    for stack in stacked(expected):
        for name, values in stack.items():
            is_float = values.dtype.kind == "f"
            if name not in ranges:
                ranges[name] = _Ranges(values.shape if is_float else ())
            if is_float:
                ranges[name].add(values)
    groups = []
    for name, seen in ranges.items():
        groups.append(_Group(name))
        if seen.has_masks:
            groups.append(_Group(name, skips_masks=True))
        for axis, (low, high) in seen.by_axis.items():
            parts = _split_by_range(low, high, seen.count // len(low))
            if len(parts) > 1:
                groups += [_Group(name, axis, np.sort(part)) for part in parts]
    return groups


def _split_by_range(low: Array, high: Array, values_each: int) -> list[Array]:
    if values_each < _VALUES_FOR_A_RANGE:
        return []
    peak = np.maximum(-low, high)
    is_unit = (low >= 0) & (high <= 1)
    # Probabilities stay together: a class that never fires has no range of its own to be held to.
    peak[is_unit] = peak[is_unit].max(initial=0)
    order = np.argsort(-peak, kind="stable")
    # Channels that are zero but for rounding have no range either, and join the quietest group.
    alive = peak[order][peak[order] > peak.max() * np.finfo(np.float32).eps]
    gaps = np.flatnonzero(alive[:-1] > _RANGE_GAP * alive[1:]) + 1
    parts = []
    for part in np.split(order, gaps):
        # Signed channels of a similar size, such as mask coefficients, would drown sparse scores.
        has_scores = (is_unit[part] & (peak[part] >= alive.min(initial=np.inf))).any()
        if values_each >= _VALUES_FOR_A_PROBABILITY and has_scores and (low[part] < 0).any():
            parts += [part[is_unit[part]], part[~is_unit[part]]]
        else:
            parts.append(part)
    return [part for part in parts if len(part)]
