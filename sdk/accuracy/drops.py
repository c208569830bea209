"""Points of task accuracy that a candidate loses, each with a paired 95% interval."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np

from sdk.errors import InputError
from sdk.interface import Array, Tensors

# Takes a model's outputs, sample by sample, and the labels (or else the original's outputs).
Metric = Callable[[Sequence[Tensors], Sequence[Any]], float]

_Z = 1.96
_JACKKNIFE_BLOCKS = 20


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    samples: int


def student_t(samples: int) -> float:
    """The 97.5th percentile of Student's t, for the mean of two samples or more."""
    freedom = samples - 1
    return {1: 12.71, 2: 4.30}.get(freedom, _Z + 2.37 / freedom + 3.9 / freedom**2)


def score_rows(scores: Array) -> Array:
    """An output such as (N, C) or (N, C, 1, 1) as one row of scores for each item."""
    rows = scores.reshape(len(scores), -1) if scores.ndim > 1 else scores.reshape(1, -1)
    return rows.astype(np.float64)


def are_probabilities(outputs: Iterable[Array]) -> bool:
    return all(scores.min(initial=0) >= 0 and scores.max(initial=0) <= 1.001 for scores in outputs)


def probabilities(scores: Array, already: bool) -> Array:
    """Rows of class probabilities. A lone score is that of class 1 of two."""
    rows = score_rows(scores)
    if rows.shape[1] == 1:
        rows = np.hstack([1 - rows if already else np.zeros_like(rows), rows])
    if already:
        return rows
    powers: Array = np.exp(rows - rows.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


class ClassScores:
    """The reference's class scores, in the output `name`."""

    def __init__(self, expected: Sequence[Tensors], name: str) -> None:
        self.name = name
        self._expected = expected
        self.normalised = are_probabilities(sample[name] for sample in expected)

    def rows(self, answers: Iterable[Tensors]) -> Iterable[Array]:
        for sample in answers:
            yield from probabilities(sample[self.name], self.normalised)

    def choices(self, answers: Iterable[Tensors]) -> Array:
        return np.array([row.argmax() for row in self.rows(answers)])

    def accuracy_drop(self, actual: Sequence[Tensors], labels: Array) -> Estimate:
        was_right, is_right = (self.choices(side) == labels for side in (self._expected, actual))
        lost, gained = int((was_right & ~is_right).sum()), int((~was_right & is_right).sum())
        count = len(labels)
        # Bonett and Price's interval: one more sample lost and one gained, so that a few samples
        # on which nothing changed do not pass for proof.
        losing, gaining = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
        centre = losing - gaining
        half = _Z * math.sqrt((losing + gaining - centre**2) / (count + 2))
        return _in_points((lost - gained) / count, centre - half, centre + half, count)

    def expected_drop(self, actual: Sequence[Tensors]) -> Estimate:
        drops, margins = [], []
        for row, choice in zip(self.rows(self._expected), self.choices(actual)):
            second, first = np.partition(row, -2)[-2:]
            drops.append(first - row[choice])
            margins.append(first - second)
        # Most drops are zero, so the interval allows for one more answer changed at a usual cost.
        padded = np.array([*drops, np.mean(margins)])
        half = student_t(len(padded)) * padded.std(ddof=1) / math.sqrt(len(padded))
        value = float(np.mean(drops))
        return _in_points(value, max(0, value - half), padded.mean() + half, len(drops))


def metric_drop(
    metric: Metric, expected: Sequence[Tensors], actual: Sequence[Tensors], truth: Sequence[Any]
) -> Estimate:
    """The metric may be one of the whole set, such as mAP, so the interval is a jackknife's."""
    count = len(expected)
    sides, answers = (list(expected), list(actual)), list(truth)

    def drop(indices: Sequence[int]) -> float:
        wanted = [answers[index] for index in indices]
        before, after = (_score(metric, [side[i] for i in indices], wanted) for side in sides)
        return before - after

    value = drop(range(count))
    blocks = min(count, _JACKKNIFE_BLOCKS)
    if blocks < 2:
        return Estimate(100 * value, None, count)
    partial = [drop([i for i in range(count) if i % blocks != block]) for block in range(blocks)]
    half = student_t(blocks) * math.sqrt((blocks - 1) * np.var(partial))
    # A metric that counts, and saw no change, still leaves room for three changes in `count`.
    half = half or 3 / count
    return _in_points(value, value - half, value + half, count)


def _score(metric: Metric, outputs: Sequence[Tensors], truth: Sequence[Any]) -> float:
    try:
        score = float(metric(outputs, truth))
    except Exception as cause:
        raise InputError(
            f"The metric failed with {type(cause).__name__}: {cause}. It is called with a list of "
            "output dicts and a list of labels (or else of the original's output dicts)."
        ) from cause
    if not -1e-6 <= score <= 1 + 1e-6:
        raise InputError(f"The metric gave {score:g}. Make it run from 0 (worst) to 1 (best).")
    return score


def _in_points(value: float, low: float, high: float, samples: int) -> Estimate:
    return Estimate(
        100 * value, (100 * max(-1.0, float(low)), 100 * min(1.0, float(high))), samples
    )
