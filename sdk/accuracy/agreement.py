"""How far two sets of answers to the same inputs agree, by the readings of the accuracy check.

Each call is measured by itself, so that a device can add its calls up as they come. Two questions
are answered. *Change* is how many decisions an app would see differ, and suits two versions. *Loss*
is the check's own cost, in which a near tie is cheap, and suits a variant and its original.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import Iterable, NamedTuple, Sequence

import msgspec
import numpy as np

from sdk.accuracy.decisions import Decision, choice_costs, label_costs
from sdk.accuracy.detection.drops import match_objects, object_costs
from sdk.accuracy.noise import Mismatch
from sdk.accuracy.quantities import compare_values
from sdk.bundle.reading import Reading, Rule
from sdk.interface import Array, Tensors
from sdk.processing.boxes import CONFIDENT, Boxes, find_boxes

# A box whose score crosses the line of confidence by less than this has not come or gone.
_NEAR_SCORE = 0.1
_DISAGREEING_SHARE = 0.1
# The logit of a class that a model does not have.
_ABSENT = -1e30


@dataclass(frozen=True)
class Tally:
    """Counts for some calls, which add up with `+`."""

    # Items, labels, positions, pixels or boxes. Those that both sides leave empty do not count.
    decisions: float = 0
    changed: float = 0
    # What the expected answers are worth by the check's measure, and how much of that is lost.
    worth: float = 0
    lost: float = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    @property
    def change(self) -> float:
        """The share of the decisions that differ, from 0 to 1."""
        return self.changed / self.decisions if self.decisions else 0.0

    @property
    def loss(self) -> float:
        """The share of the worth that is lost, from 0 to 1. A hundredth is a point."""
        return min(self.lost / self.worth, 1.0) if self.worth else float(self.lost > 0)


class Agreement(NamedTuple):
    """The agreement of one output."""

    reading: Reading
    # One for each call. A call in which neither side finds anything has no decisions.
    calls: list[Tally]
    # By the expected answer's class, or by the other side's where the expected one has nothing.
    by_class: dict[int, Tally]

    @property
    def total(self) -> Tally:
        return sum(self.calls, Tally())


class _Decisions(NamedTuple):
    """The decisions of one call. Each array has an entry for each."""

    classes: Array | None
    changed: Array
    worth: Array
    lost: Array


class _Other(NamedTuple):
    """How the other side's answers differ in form."""

    reading: Reading
    classes: Array = np.zeros(0)
    box_scale: tuple[float, float] = (1, 1)

    def renumbered(self, numbers: Array) -> Array:
        numbers = numbers.astype(np.int64)
        known = (numbers >= 0) & (numbers < len(self.classes))
        numbers[known] = self.classes[numbers[known]]
        return numbers


def measure_agreement(
    readings: Sequence[Reading],
    expected: Iterable[Tensors],
    actual: Iterable[Tensors],
    *,
    others: Sequence[Reading] = (),
    classes: Sequence[int] = (),
    box_scale: tuple[float, float] = (1, 1),
) -> list[Agreement]:
    """Measure each output that `readings` name and `expected` holds, the most changed first.

    An answer that is missing, misshapen or NaN has changed entirely. The keywords are for answers
    from another version, and `VersionPair` works them out.
    """
    found = [Agreement(each, [], defaultdict(Tally)) for each in readings if each.rule in _COMPARE]
    own = {(each.output, each.rule): each for each in others}
    for wanted, got in zip(expected, actual):
        for reading, calls, by_class in found:
            if reading.output not in wanted:
                continue
            other = own.get((reading.output, reading.rule), reading)
            each = _compare(reading, _Other(other, np.array(classes), box_scale), wanted, got)
            columns = (np.ones(len(each.changed)), *each[1:])
            calls.append(Tally(*(float(column.sum()) for column in columns)))
            if each.classes is not None:
                names, where = np.unique(each.classes, return_inverse=True)
                sums = (np.bincount(where, column).tolist() for column in columns)
                for name, *counts in zip(names, *sums):
                    by_class[int(name)] += Tally(*counts)
    measured = (each._replace(by_class=dict(each.by_class)) for each in found if each.calls)
    return sorted(measured, key=lambda each: -each.total.change)


def is_disagreement(agreements: Iterable[Agreement]) -> bool:
    """Whether one call's answers differ by more than the edge of a mask, or a box in a crowd."""
    return any(each.total.change >= _DISAGREEING_SHARE for each in agreements)


def decision_of(reading: Reading) -> Decision:
    return Decision(
        reading.output, reading.rule, reading.axis, reading.normalised, reading.positions
    )


def _compare(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> _Decisions:
    compare, name = _COMPARE[reading.rule], reading.output
    try:
        if name not in got or got[name].ndim != wanted[name].ndim:
            raise Mismatch
        if _has_nan(got[name]) and not _has_nan(wanted[name]):
            raise Mismatch
        return compare(reading, other, wanted, got)
    except Mismatch:
        held = compare(reading, _Other(reading), wanted, wanted)
        if not len(held.changed):
            return _Decisions(None, *np.ones((3, 1)))
        return held._replace(changed=np.ones(len(held.changed)), lost=held.worth)


def _has_nan(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())


def _tables(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> tuple[Array, Array]:
    """Both answers as (items, positions, classes), with each class in the same column."""
    # A version may have gained or lost its softmax, but its axes are those of the interface.
    alike = msgspec.structs.replace(reading, normalised=other.reading.normalised)
    ours, theirs = (
        next(decision_of(each).tables([answer]), np.zeros((0, 0, 1)))
        for each, answer in ((reading, wanted), (alike, got))
    )
    if ours.shape[:2] != theirs.shape[:2]:
        raise Mismatch
    if reading.rule == Rule.DECIDED:
        return ours, other.renumbered(theirs)
    if reading.rule == Rule.LABELS and alike != reading:
        theirs = theirs - 0.5 if alike.normalised else decision_of(alike).probabilities(theirs)
    columns = np.arange(theirs.shape[2])
    columns = other.renumbered(columns) if len(other.classes) == len(columns) else columns
    width = max(ours.shape[2], columns.max() + 1)
    both = np.full((2, *ours.shape[:2], width), _ABSENT)
    both[0][..., : ours.shape[2]], both[1][..., columns] = ours, theirs
    return np.maximum(both[0], 0) if reading.normalised else both[0], both[1]


def _choices(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> _Decisions:
    tables = _tables(reading, other, wanted, got)
    if not tables[0].size:
        return _Decisions(*np.zeros((4, 0)))
    ours, theirs, lost, cost = (x.ravel() for x in choice_costs(decision_of(reading), *tables))
    if not reading.positions:
        return _Decisions(ours, ours != theirs, np.ones(len(ours)), lost)
    background = reading.background
    if background is None:
        names, counts = np.unique(ours, return_counts=True)
        background = names[counts.argmax()]
    shown = (ours != background) | (theirs != background)
    ours, theirs, cost = ours[shown], theirs[shown], cost[shown]
    named = np.where(ours == background, theirs, ours)
    return _Decisions(named, ours != theirs, np.ones(len(ours)), cost)


def _ranked(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> _Decisions:
    ours, theirs = (answer[reading.output][..., :1].ravel() for answer in (wanted, got))
    if ours.shape != theirs.shape:
        raise Mismatch
    changed = ours != other.renumbered(theirs)
    return _Decisions(ours, changed, np.ones(len(ours)), changed)


def _labels(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> _Decisions:
    tables = _tables(reading, other, wanted, got)
    ours, theirs, cost = label_costs(decision_of(reading), *tables)
    shown = ours | theirs
    named = np.nonzero(shown)[2]
    return _Decisions(named, (ours != theirs)[shown], np.ones(len(named)), cost[shown])


def _values(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> _Decisions:
    changed, lost = compare_values(reading, wanted[reading.output], got[reading.output])
    return _Decisions(None, changed, np.ones(len(lost)), lost)


def _boxes(reading: Reading, other: _Other, wanted: Tensors, got: Tensors) -> _Decisions:
    head = other.reading.head
    assert reading.head and head
    if not all(name in got for name in head.outputs):
        raise Mismatch
    scale = 1 if head.normalised else np.tile(other.box_scale, 2)
    images = [np.zeros((4, 0))]
    for ours, theirs in zip_longest(find_boxes(reading.head, wanted), find_boxes(head, got)):
        if ours is None or theirs is None:
            raise Mismatch
        alike = {"corners": theirs.corners * scale, "classes": other.renumbered(theirs.classes)}
        images.append(_objects(ours, theirs._replace(**alike)))
    return _Decisions(*np.hstack(images))


def _objects(wanted: Boxes, got: Boxes) -> Array:
    """The fields of `_Decisions` for each object that either side is confident of."""
    ours, theirs = wanted.scores[wanted.objects], got.scores[got.objects]
    counted, changed = ours >= CONFIDENT, np.ones(len(ours))
    for row, column, _ in match_objects(wanted, got):
        p, s = ours[row], theirs[column]
        counted[row], changed[row] = True, min(p, s) < CONFIDENT and abs(p - s) > _NEAR_SCORE
    # The counted objects come first here, and then those that only the other side has.
    classes, _, lost = object_costs(wanted, got)
    worth = np.square(ours) * (ours >= CONFIDENT)
    spurious = (0, len(classes) - int(counted.sum()))
    changes = np.pad(changed[counted], spurious, constant_values=1)
    return np.array([classes, changes, np.pad(worth[counted], spurious), lost])


_COMPARE = {
    Rule.HIGHEST: _choices,
    Rule.LOWEST: _choices,
    Rule.DECIDED: _choices,
    Rule.RANKED: _ranked,
    Rule.LABELS: _labels,
    Rule.BOXES: _boxes,
    Rule.VALUES: _values,
}
