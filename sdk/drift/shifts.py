"""Finds the figures and classes that have moved, by an amount that matters and not by chance."""

from __future__ import annotations

import math
from collections import Counter
from typing import Collection, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple

from sdk.bundle.baseline import Baseline, TensorBaseline, Usual
from sdk.bundle.reading import Rule
from sdk.drift.evidence import evidence, independent, input_novelty, novelty, values_of
from sdk.drift.figures import CallSummary, Figure, figure_named

# No verdict, and so no report, rests on fewer calls or samples than this.
FEWEST_CALLS = FEWEST_SAMPLES = 20
# The short window shows a large change soon, and the long one shows a smaller change at all.
SHORT_WINDOW, LONG_WINDOW = 32, 128
# Chance passes this evidence in one of a million looks. The number of tests in a look raises it.
_EVIDENCE = math.log(1e6)
# The least change of a class's share that matters.
_SHARE = 0.25
# If this share of the short window is beyond what the samples reach, one scene is evidence enough.
_OUTSIDE = 0.9
# A shift that has been found stands for as long as it keeps this much of its size and evidence.
_KEPT = 0.6
# The figure of a shift towards the classes that the baseline does not list.
RARE_CLASSES = "rare classes"

# The number of a tensor in the baseline, a figure, and whether it rose.
Key = Tuple[int, str, bool]


class Shift(NamedTuple):
    tensor: int
    # A figure's name, "class 3" or `RARE_CLASSES`.
    figure: str
    usual: float
    recent: float
    # How many times the least shift that matters it is.
    size: float

    @property
    def key(self) -> Key:
        return self.tensor, self.figure, self.recent > self.usual


def find_shifts(
    baseline: Baseline, calls: Sequence[CallSummary], standing: Collection[Key] = ()
) -> list[Shift]:
    """Compare `calls`, oldest first, with the samples. `standing` were found at the last look."""
    look = _Look(baseline, calls, standing)
    return [shift for index in range(len(baseline.tensors)) for shift in look.shifts(index)]


class _Look:
    def __init__(
        self, baseline: Baseline, calls: Sequence[CallSummary], standing: Collection[Key]
    ) -> None:
        self._baseline, self._standing = baseline, standing
        self._windows = [calls[-SHORT_WINDOW:], *([calls] if len(calls) > SHORT_WINDOW else [])]
        self._novelties = [input_novelty(each, baseline.tensors) for each in self._windows]
        tests = sum(len(each.figures) + len(each.classes) for each in baseline.tensors)
        self._needed = _EVIDENCE + math.log(max(tests, 1))

    def shifts(self, index: int) -> Iterator[Shift]:
        tensor = self._baseline.tensors[index]
        found = [self._figure(index, name, usual) for name, usual in tensor.figures.items()]
        if tensor.rare_share:
            found += self._classes(index, tensor)
        return filter(None, found)

    def _confirmed(self, shifts: Sequence[Shift], evidences: Iterator[float]) -> Optional[Shift]:
        """Return the shift of the first window that shows it, if the newest calls bear it out."""
        newest = shifts[0]
        leniency = _KEPT if newest.key in self._standing else 1
        if newest.size < _KEPT * leniency:
            return None
        for shift, strength in zip(shifts, evidences):
            is_large = shift.key == newest.key and shift.size >= leniency
            if is_large and strength >= leniency * self._needed:
                return max(shift, newest, key=lambda each: each.size)
        return None

    def _worth(self, index: int, window: int, count: int, own_novelty: float) -> float:
        """Outputs that stay the same count in full, if the inputs behind them do not."""
        is_output = self._baseline.tensors[index].is_output
        return independent(count, max(own_novelty, self._novelties[window] * is_output))

    def _figure(self, index: int, name: str, usual: Usual) -> Optional[Shift]:
        figure = figure_named(name)
        series = [values_of(calls, index, name) for calls in self._windows]
        if figure is None or len(series[0]) < FEWEST_CALLS:
            return None
        shifts = [_shift(index, name, figure, usual, values) for values in series]
        rose = shifts[0].recent > usual.typical

        def strength(window: int, values: Sequence[float]) -> float:
            leniency = _KEPT if shifts[0].key in self._standing else 1
            if not window and _outside(values, usual, rose) >= leniency * _OUTSIDE:
                return math.inf
            calls = self._worth(index, window, len(values), novelty(values, figure, usual))
            shares = ((sum(x < cut for x in values) / len(values), was) for cut, was in usual.cuts)
            samples = self._baseline.independent
            found = (
                evidence(now, calls, was, samples) for now, was in shares if (now < was) == rose
            )
            return max(found, default=0)

        return self._confirmed(shifts, map(strength, range(len(series)), series))

    def _classes(self, index: int, tensor: TensorBaseline) -> list[Optional[Shift]]:
        decided = [
            [shares for call in calls if (shares := call.tensors[index].classes) is not None]
            for calls in self._windows
        ]
        if len(decided[0]) < FEWEST_CALLS:
            return []
        means = [mean_shares(each) for each in decided]
        worth = [
            self._worth(index, window, len(each), _turnover(each))
            for window, each in enumerate(decided)
        ]

        def test(name: str, was: float, shares: Sequence[float]) -> Optional[Shift]:
            shifts = [Shift(index, name, was, now, abs(now - was) / _SHARE) for now in shares]
            samples = self._baseline.independent
            strengths = (evidence(now, calls, was, samples) for now, calls in zip(shares, worth))
            return self._confirmed(shifts, strengths)

        listed = dict(tensor.classes)
        found = [
            test(f"class {n}", listed.get(n, tensor.rare_share), [each[n] for each in means])
            for n in sorted({*listed, *means[0]})
            if n in listed or means[0][n] > tensor.rare_share
        ]
        reading = tensor.reading
        is_one_each = reading and (reading.rule != Rule.LABELS or reading.positions)
        if not any(found) and listed and is_one_each:
            rare = [1 - sum(each[n] for n in listed) for each in means]
            shift = test(RARE_CLASSES, max(0, 1 - sum(listed.values())), rare)
            found.append(shift if shift and shift.recent > shift.usual else None)
        return found


def mean_shares(decided: Sequence[Mapping[int, float]]) -> Counter[int]:
    means: Counter[int] = Counter()
    for shares in decided:
        means.update({number: share / len(decided) for number, share in shares.items()})
    return means


def _turnover(decided: Sequence[Mapping[int, float]]) -> float:
    """The novelty of class shares: how much of them changes from one call to the next."""
    pairs = zip(decided, decided[1:])
    moved = (sum(abs(a.get(n, 0) - b.get(n, 0)) for n in {*a, *b}) / 2 for a, b in pairs)
    return min(1.0, math.fsum(moved) / (len(decided) - 1)) ** 2


def _shift(index: int, name: str, figure: Figure, usual: Usual, values: Sequence[float]) -> Shift:
    recent = figure.typical(values)
    moved = abs(figure.scaled(recent) - figure.scaled(usual.typical))
    return Shift(index, name, usual.typical, recent, moved / usual.least_shift)


def _outside(values: Sequence[float], usual: Usual, rose: bool) -> float:
    """The share of the values that lie beyond the reach of the samples."""
    end = usual.high if rose else usual.low
    if end is None:
        return 0.0
    return sum(value > end if rose else value < end for value in values) / len(values)
