"""The accuracy check: a candidate's answers against the reference's, to a verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Sequence

import msgspec
import numpy as np

from sdk.accuracy.detections import detection_drop
from sdk.accuracy.drops import ClassScores, Estimate, Metric, metric_drop, student_t
from sdk.accuracy.head_noise import head_noise
from sdk.accuracy.heads import Head
from sdk.accuracy.noise import EXACT_DB, Mismatch, Noise, measure_noise
from sdk.bundle.manifest import Accuracy
from sdk.interface import Tensors

DEFAULT_MAX_DROP = 1.0
# From task accuracy on real models: see docs/accuracy.md.
DEFAULT_MIN_SNR = 20.0
# Holds where a drop is the measure, because flat probabilities would let any model pass.
FLOOR_SNR = 10.0
# An error this small is rounding, which needs no statistics to be believed.
ROUNDING_SNR = 50.0

_TWICE_THE_ERROR_DB = 20 * math.log10(2)
_SAMPLES_FOR_AN_INTERVAL = 8
_WORST_FIRST = ("inaccurate", "unproven", "passed")


@dataclass(frozen=True)
class Criteria:
    max_drop: float = DEFAULT_MAX_DROP
    # None is the default for outputs that no drop measures, and the floor for the others.
    min_snr: float | None = None
    # The output that holds class scores.
    scores: str | None = None
    metric: Metric | None = None
    # One entry for each sample. With `scores` and no `metric`, the class of each of its rows.
    labels: Sequence[Any] | None = None
    synthetic: bool = False
    # How to read a detector's boxes.
    head: Head | None = None

    def select(self, indices: Sequence[int]) -> Criteria:
        """The criteria for only these of the samples."""
        return replace(self, labels=self.labels and [self.labels[index] for index in indices])

    def snr_limit(self, output: str) -> float:
        if self.min_snr is not None:
            return self.min_snr
        measured = self.head.outputs if self.head else (self.scores,)
        return FLOOR_SNR if self.metric or output in measured else DEFAULT_MIN_SNR


def judge(expected: Sequence[Tensors], actual: Sequence[Tensors], criteria: Criteria) -> Accuracy:
    """Judge every tensor of `expected`. The result shows the measure that decided the verdict."""
    head = criteria.head
    try:
        noises = head_noise(head, expected, actual) if head else measure_noise(expected, actual)
    except Mismatch as mismatch:
        limit = DEFAULT_MIN_SNR if criteria.min_snr is None else criteria.min_snr
        return Accuracy(
            "inaccurate", "snr", -EXACT_DB, None, limit, len(expected), -EXACT_DB,
            synthetic=criteria.synthetic, reason=str(mismatch),
        )  # fmt: skip
    noises.sort(key=lambda noise: noise.snr_db - criteria.snr_limit(noise.output))
    snr_db = round(min(noise.snr_db for noise in noises), 2)
    results = [_judge_noise(noise, criteria.snr_limit(noise.output), snr_db) for noise in noises]
    if measured := drop(expected, actual, criteria):
        results.insert(0, _judge_drop(*measured, criteria.max_drop, snr_db))
    # A list's signal to noise says nothing of its boxes, so only its drop can vouch for them.
    is_list = head is not None and not head.classes
    if snr_db >= ROUNDING_SNR and not (is_list and results[0].value > 0.01):
        results = [_trusted(result) for result in results]
    decisive = min(results, key=lambda r: (_WORST_FIRST.index(r.verdict), -(r.samples_needed or 0)))
    return msgspec.structs.replace(decisive, synthetic=criteria.synthetic)


def drop(
    expected: Sequence[Tensors], actual: Sequence[Tensors], criteria: Criteria
) -> tuple[str, Estimate] | None:
    """The task's measure and the points lost by it, if there is one. The shapes must be right."""
    labels = criteria.labels
    if criteria.metric:
        truth = expected if labels is None else labels
        return "metric_drop", metric_drop(criteria.metric, expected, actual, truth)
    if criteria.head:
        return "detection_drop", detection_drop(criteria.head, expected, actual)
    if not criteria.scores:
        return None
    scores = ClassScores(expected, criteria.scores)
    if labels is None:
        return "expected_drop", scores.expected_drop(actual)
    classes = np.concatenate([np.ravel(label) for label in labels])
    return "accuracy_drop", scores.accuracy_drop(actual, classes)


def _judge_drop(measure: str, estimate: Estimate, limit: float, snr_db: float) -> Accuracy:
    value, interval, samples = estimate
    found = f"{measure.replace('_', ' ')} of {value:.2f} points"
    verdict, needed, reason = "passed", None, None
    if value > limit + 1e-9:
        verdict, reason = "inaccurate", f"{found} is over the limit of {limit:g}"
        if interval is None or interval[0] <= limit:
            reason += f", though {samples} samples leave that in doubt"
    elif measure == "detection_drop" and interval is None and samples > 1:
        verdict = "unproven"
        reason = f"the original is confident of no box in the {samples} judged samples"
    elif limit == 0 and (interval is None or interval[1] > 0):
        verdict, reason = "unproven", "no number of samples can prove a drop of 0; raise the limit"
    elif interval is None or interval[1] > 2 * limit:
        reach = interval[1] - value if interval else None
        needed = _samples_needed(samples, reach, 2 * limit - max(value, 0))
        verdict, reason = "unproven", _too_few(found, samples, needed)
    return Accuracy(
        verdict, measure, round(value, 3), _rounded(interval), limit, samples, snr_db,
        samples_needed=needed, reason=reason,
    )  # fmt: skip


def _judge_noise(noise: Noise, limit: float, snr_db: float) -> Accuracy:
    value, samples = noise.snr_db, len(noise.error)
    half = student_t(samples) * noise.standard_error_db if samples > 1 else None
    interval = None if half is None else (value - half, min(EXACT_DB, value + half))
    found = f"signal to noise of {value:.1f} dB in {noise.where}"
    room = value - (limit - _TWICE_THE_ERROR_DB)
    verdict, needed, reason = "passed", None, None
    if value < limit:
        verdict, reason = "inaccurate", f"{found} is under the limit of {limit:g} dB"
    elif half is None or half > room:
        needed = _samples_needed(samples, half, room)
        verdict, reason = "unproven", _too_few(found, samples, needed)
    return Accuracy(
        verdict, "snr", round(value, 2), _rounded(interval), limit, samples, snr_db,
        samples_needed=needed, reason=reason,
    )  # fmt: skip


def _samples_needed(samples: int, reach: float | None, room: float) -> int:
    """How many samples shrink an interval that reaches `reach` from the value to `room`."""
    if reach is None:
        return _SAMPLES_FOR_AN_INTERVAL
    ratio = reach / room
    # Noise shrinks with the root of the count. In a small set most of the interval is the allowance
    # for changes not yet seen, which shrinks with the count itself.
    return max(samples + 1, math.ceil(samples * ratio * min(ratio, 2)))


def _too_few(found: str, samples: int, needed: int) -> str:
    return f"{found} is not proven by {samples} judged samples; about {needed} would do"


def _trusted(result: Accuracy) -> Accuracy:
    if result.verdict != "unproven":
        return result
    return msgspec.structs.replace(result, verdict="passed", samples_needed=None, reason=None)


def _rounded(interval: tuple[float, float] | None) -> tuple[float, float] | None:
    return None if interval is None else (round(interval[0], 3), round(interval[1], 3))
