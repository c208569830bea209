"""Tells from the original's answers alone which outputs hold decisions.

No file says so. A wrong guess here only adds a measure, except in `are_plainly_logits`.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from sdk.accuracy.decisions import Decision
from sdk.interface import Array, Tensors

# This many answers and values are enough to recognise a layout.
_SURVEYED, _SURVEYED_VALUES = 64, 2**22
# The usual winner's lead, as a share of an answer's range, from which scores look like logits.
_CLEAR_LEAD = 0.25
# Of a bell curve's values a fifth lie within a quarter of its size from zero. Of logits, few do.
_UNDECIDED_SHARE = 0.05
# Training leaves logits well under this. Coordinates in pixels are not.
LARGEST_LOGIT = 100


def find_decisions(
    expected: Sequence[Tensors], picks: Sequence[Decision] = ()
) -> tuple[Decision, ...]:
    """Return the decisions in the outputs. `picks` are those that the graph itself takes.

    Other flat logits are left out: only their softmax tells them from a regression.
    """
    size = sum(values.size for values in expected[0].values())
    count = min(len(expected), _SURVEYED, max(4, _SURVEYED_VALUES // max(size, 1)))
    surveyed = [expected[index * len(expected) // count] for index in range(count)]
    ends = {name: [math.inf, -math.inf] for name in surveyed[0]}
    shapes: dict[str, set[tuple[int, ...]]] = {name: set() for name in ends}
    for answer in expected:
        for name, values in answer.items():
            shapes[name].add(values.shape)
            if values.dtype.kind == "f" and values.size:
                ends[name] = [min(ends[name][0], values.min()), max(ends[name][1], values.max())]
    found = [_completed(pick, shapes[pick.output], *ends[pick.output]) for pick in picks]
    for name in ends:
        if all(pick.output != name for pick in picks):
            answers = [answer[name] for answer in surveyed]
            found.append(_read(name, answers, shapes[name], *ends[name]))
    return tuple(filter(None, found))


def _completed(
    pick: Decision, shapes: set[tuple[int, ...]], low: float, high: float
) -> Decision | None:
    shape = max(shapes)
    axis = (pick.axis or 0) % len(shape)
    if len({len(each) for each in shapes}) > 1 or min(each[axis] for each in shapes) < 2:
        return None
    others = (other for other in range(1, len(shape)) if other != axis)
    positions = sum(max(each[other] for each in shapes) > 1 for other in others)
    return Decision(pick.output, pick.rule, axis, bool(low >= 0 and high <= 1.001), positions)


def _read(
    name: str, answers: Sequence[Array], shapes: set[tuple[int, ...]], low: float, high: float
) -> Decision | None:
    answers = [values for values in answers if values.size]
    if not answers or len({len(shape) for shape in shapes}) > 1:
        return None
    sizes = [{shape[axis] for shape in shapes} for axis in range(answers[0].ndim)]
    long_axes = [
        axis for axis, seen in enumerate(sizes) if max(seen) > 1 and (axis or not sizes[1:])
    ]
    dtype = answers[0].dtype
    if dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize >= 4):
        return Decision(name, "decided", positions=len(long_axes))
    if dtype.kind != "f" or any(np.isnan(values).any() for values in answers):
        return None
    axes = [axis for axis in long_axes[-1:] + long_axes[:1] if len(sizes[axis]) == 1]
    normalised, positions = bool(low >= 0 and high <= 1.001), len(long_axes) - 1
    for axis in axes:
        shares = answers if normalised else (np.exp(np.minimum(x, 9)) for x in answers)
        if all(np.allclose(values.sum(axis), 1, atol=0.05) for values in shares):
            return Decision(name, "highest", axis, normalised, positions)
    if not (normalised or math.isfinite(high - low)):
        return None
    if not normalised and positions > 0 and axes:
        lead, axis = max((_usual_lead(answers, axis), axis) for axis in axes)
        if lead >= _CLEAR_LEAD:
            return Decision(name, "highest", axis, False, positions)
    if not long_axes and -LARGEST_LOGIT < low < 0 < high < LARGEST_LOGIT:
        return Decision(name)
    if not (normalised or _avoids_zero(answers)):
        return None
    # (N, 1, H, W) is one mask, and (N, C, H, W) or (N, T, C) is one for each label.
    if not axes or (len(sizes) > 2 and len(long_axes) < len(sizes) - 1 and positions):
        return Decision(name, "labels", None, normalised, len(long_axes))
    axis = min(axes, key=lambda each: max(sizes[each]))
    return Decision(name, "labels", axis, normalised, positions)


def _usual_lead(answers: Sequence[Array], axis: int) -> float:
    def lead(values: Array) -> float:
        best = np.partition(np.moveaxis(values, axis, -1), -2)[..., -2:]
        return float(np.median(np.diff(best)) / max(np.ptp(values), 1e-30))

    return float(np.median([lead(values) for values in answers]))


def _avoids_zero(answers: Sequence[Array]) -> bool:
    sizes = np.concatenate([values.ravel() for values in answers]).astype(np.float64)
    undecided = np.abs(sizes) < np.sqrt(np.square(sizes).mean()) / 4
    return bool(sizes.min() < 0 and undecided.mean() < _UNDECIDED_SHARE)


def are_plainly_logits(decision: Decision, expected: Sequence[Tensors]) -> bool:
    """Whether one of many scores stands out, now here and now there, unlike an embedding's."""
    step = max(1, len(expected) // (4 * _SURVEYED))
    rows = np.concatenate([table[:, 0] for table in decision.tables(expected[::step])])
    if rows.shape[1] < 32 or len(rows) < 8:
        return False
    # Features after a ReLU have peaks too, but no lower tail.
    below = (np.median(rows, axis=1) - rows.min(axis=1)) / np.maximum(rows.std(axis=1), 1e-30)
    rows = rows - np.median(rows, axis=0)
    above = (rows.max(axis=1) - rows.mean(axis=1)) / np.maximum(rows.std(axis=1), 1e-30)
    by_chance = math.sqrt(2 * math.log(rows.shape[1]))
    return bool(np.median(above) >= by_chance + 1.5 and np.median(below) >= 1)
