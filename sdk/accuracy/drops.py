"""Points of task accuracy that a candidate loses, each with a paired 95% interval."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from sdk.bundle.tensor_file import stacked
from sdk.errors import InputError
from sdk.interface import Array, Tensors

# Takes a model's outputs, sample by sample, and the labels (or else the original's outputs).
Metric = Callable[[Sequence[Tensors], Sequence[Any]], float]

_Z = 1.96
_JACKKNIFE_BLOCKS = 20
_STRETCHES = 10


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    samples: int


def student_t(samples: int) -> float:
    """The 97.5th percentile of Student's t, for the mean of two samples or more."""
    freedom = samples - 1
    return {1: 12.71, 2: 4.30}.get(freedom, _Z + 2.37 / freedom + 3.9 / freedom**2)


def stretches_of(count: int) -> list[slice]:
    """Cut consecutive samples into stretches, which are far less alike than neighbours are."""
    ends = [count * number // _STRETCHES for number in range(_STRETCHES + 1)]
    return [slice(*pair) for pair in zip(ends, ends[1:])] if count > _STRETCHES else []


def widened(estimate: Estimate, parts: Sequence[Estimate], least: float) -> Estimate:
    """Make the interval at least as wide as the spread of its stretches' own estimates gives."""
    value, interval, samples = estimate
    spread = float(np.std([each.value for each in parts], ddof=1))
    half = student_t(len(parts)) * spread / math.sqrt(len(parts))
    low, high = max(least, value - half), min(100, value + half)
    return Estimate(value, interval and (min(interval[0], low), max(interval[1], high)), samples)


def score_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many items and scores an output such as (C), (N, C) or (N, C, 1, 1) holds."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


class ClassScores:
    """The reference's class scores, in the output `name`. A lone score is class 1 of two."""

    def __init__(self, expected: Sequence[Tensors], name: str) -> None:
        self.name = name
        ends = np.array([(rows.min(), rows.max()) for rows in self._scores(expected)])
        self.peak = float(np.abs(ends).max())
        # Values from 0 to 1 have been through their softmax or sigmoid already.
        self.normalised = bool(ends.min() >= 0 and self.peak <= 1.001)
        summaries = [
            (rows.argmax(axis=1), rows.max(axis=1), rows.sum(axis=1))
            for rows in self._probabilities(expected)
        ]
        # For each item: the top class, its probability, and the sum of them all.
        self.choices, self.first, self.total = map(np.concatenate, zip(*summaries))

    def _scores(self, answers: Iterable[Tensors]) -> Iterator[Array]:
        for stack in stacked({self.name: sample[self.name]} for sample in answers):
            _, width = score_shape(stack[self.name].shape[1:])
            yield stack[self.name].reshape(-1, width).astype(np.float64)

    def _probabilities(self, answers: Iterable[Tensors]) -> Iterator[Array]:
        for rows in self._scores(answers):
            if rows.shape[1] == 1:
                rows = np.hstack([1 - rows if self.normalised else np.zeros_like(rows), rows])
            if not self.normalised:
                rows = np.exp(rows - rows.max(axis=1, keepdims=True))
                rows /= rows.sum(axis=1, keepdims=True)
            yield rows

    def _choices(self, answers: Iterable[Tensors]) -> Array:
        return np.concatenate([rows.argmax(axis=1) for rows in self._probabilities(answers)])

    def accuracy_drop(self, actual: Sequence[Tensors], labels: Array) -> Estimate:
        return paired_drop(self.choices == labels, self._choices(actual) == labels)


def paired_drop(was_right: Array, is_right: Array) -> Estimate:
    """Estimate the drop in accuracy, from which items each of two models got right."""
    lost, gained = int((was_right & ~is_right).sum()), int((~was_right & is_right).sum())
    count = len(was_right)
    # Bonett and Price's interval: one more sample lost and one gained, so that a few samples
    # on which nothing changed do not pass for proof.
    losing, gaining = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    centre = losing - gaining
    half = _Z * math.sqrt((losing + gaining - centre**2) / (count + 2))
    return _in_points((lost - gained) / count, centre - half, centre + half, count)


def mean_drop(costs: Array, unseen: float | None = None) -> Estimate:
    """Estimate the mean of costs from 0 to 1. The interval allows for one more of `unseen`."""
    value = float(costs.mean()) if len(costs) else 0.0
    padded = costs if unseen is None else np.append(costs, unseen)
    if len(padded) < 2:
        return Estimate(100 * value, None, len(costs))
    half = student_t(len(padded)) * padded.std(ddof=1) / math.sqrt(len(padded))
    return _in_points(value, max(0, value - half), max(value, padded.mean() + half), len(costs))


def share_drop(costs: Array, worths: Array, unseen: float | None = None) -> Estimate:
    """Estimate all costs as a share of all worth. Each item is one sample of the interval.

    The interval allows for one more item, which is worth `unseen` and is lost.
    """
    count = len(costs)
    value = float(costs.sum() / worths.sum()) if worths.any() else 0.0
    if count < 2:
        return Estimate(100 * min(value, 1), None, count)
    if unseen is not None:
        costs, worths = np.append(costs, unseen), np.append(worths, unseen)
    if not worths.any():
        return Estimate(0.0, (0.0, 0.0), count)
    centre = float(costs.sum() / worths.sum())
    spread = float((costs - centre * worths).std(ddof=1) / worths.mean())
    half = student_t(len(costs)) * spread / math.sqrt(len(costs))
    value, low, high = (100 * min(max(x, 0), 1) for x in (value, value - half, centre + half))
    return Estimate(value, (low, max(high, value)), count)


def metric_drop(
    metric: Metric,
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    truth: Sequence[Any],
    consecutive: bool = False,
) -> Estimate:
    """Estimate a metric's drop. The interval is a jackknife's, as mAP needs the whole set."""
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
    owners = [i * blocks // count if consecutive else i % blocks for i in range(count)]
    partial = [drop([i for i in range(count) if owners[i] != block]) for block in range(blocks)]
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
