"""The accuracy check, which compares a candidate's answers with the original's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import msgspec
import numpy as np

from sdk.accuracy.channels import ChannelNoise, channel_noise
from sdk.accuracy.class_losses import CLASS_LIMIT_FACTOR, ClassLosses
from sdk.accuracy.decisions import Decision, compare_decisions
from sdk.accuracy.detection.drops import compare_detections
from sdk.accuracy.detection.noise import head_noise
from sdk.accuracy.drops import (
    ClassScores,
    Estimate,
    Metric,
    metric_drop,
    stretches_of,
    student_t,
    widened,
)
from sdk.accuracy.noise import EXACT_DB, Mismatch, Noise, measure_noise
from sdk.bundle.manifest import Accuracy, Verdict
from sdk.interface import Head, Tensors

DEFAULT_MAX_DROP = 1.0
# From task accuracy on real models: see docs/explanation/accuracy-check.md.
DEFAULT_MIN_SNR = 20.0
# This applies where a drop is the measure, because flat probabilities would let any model pass.
FLOOR_SNR = 10.0
# An error this small is rounding, which needs no statistics to be believed.
ROUNDING_SNR = 50.0

_TWICE_THE_ERROR_DB = 20 * math.log10(2)
_SAMPLES_FOR_AN_INTERVAL = 8
_WORST_FIRST = (Verdict.INACCURATE, Verdict.UNPROVEN, Verdict.PASSED)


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
    # How to read the other outputs that hold decisions.
    decisions: tuple[Decision, ...] = ()
    # Whether each channel is held to its own variation.
    channels: bool = True
    # Whether the samples are the steps of sequences, so that neighbours are alike.
    consecutive: bool = False

    def select(self, indices: Sequence[int]) -> Criteria:
        """The criteria for only these of the samples."""
        return replace(self, labels=self.labels and [self.labels[index] for index in indices])

    def snr_limit(self, output: str) -> float:
        if self.min_snr is not None:
            return self.min_snr
        measured = self.head.outputs if self.head else (self.scores,)
        return FLOOR_SNR if self.metric or output in measured else DEFAULT_MIN_SNR

    def regressions(self, outputs: Iterable[str]) -> list[str]:
        """The outputs whose channels may each be a quantity, rather than a score among others."""
        if self.synthetic or not self.channels:
            return []
        scores = {
            each.output for each in self.decisions if each.normalised and each.rule != "labels"
        }
        scores.update(self.head.outputs if self.head else ())
        scores.update([self.scores] if self.scores and self.min_snr is None else ())
        return [name for name in outputs if name not in scores]


class Drop(NamedTuple):
    """The points lost by one measure."""

    measure: str
    estimate: Estimate
    # The output that was measured, if the measure concerns a single one.
    output: str | None = None
    by_class: ClassLosses | None = None
    decision: Decision | None = None


def judge(expected: Sequence[Tensors], actual: Sequence[Tensors], criteria: Criteria) -> Accuracy:
    """Judge every tensor of `expected`. The result shows the measure that decided the verdict."""
    try:
        noises = noises_of(expected, actual, criteria)
    except Mismatch as mismatch:
        limit = DEFAULT_MIN_SNR if criteria.min_snr is None else criteria.min_snr
        return Accuracy(
            Verdict.INACCURATE, "snr", -EXACT_DB, None, limit, len(expected), -EXACT_DB,
            synthetic=criteria.synthetic, reason=str(mismatch),
        )  # fmt: skip
    noises.sort(key=lambda noise: noise.snr_db - criteria.snr_limit(noise.output))
    snr_db = round(min(noise.snr_db for noise in noises), 2)
    stretches = stretches_of(len(expected)) if criteria.consecutive else []
    results = [_judge_noise(x, criteria.snr_limit(x.output), snr_db, stretches) for x in noises]
    drops = list(measure_drops(expected, actual, criteria))
    if stretches:
        drops = list(_allowing_for_neighbours(drops, expected, actual, criteria, stretches))
    judged = [_judge_drop(each.measure, each.estimate, criteria.max_drop, snr_db) for each in drops]
    # A drop heads the report where the task is known, rather than guessed for one more measure.
    is_task = criteria.metric or criteria.head or criteria.scores
    results = [*judged, *results] if is_task else [*results, *judged]
    results += _class_failures(drops, criteria, snr_db)
    for channel, limit in channel_limits(expected, actual, criteria):
        if channel.snr_db < limit:
            reason = _under_the_limit(channel.snr_db, channel.where, limit)
            values = (round(float(channel.snr_db), 2), None, limit, len(expected), snr_db)
            results.append(Accuracy(Verdict.INACCURATE, "snr", *values, reason=reason))
    # A list's signal to noise says nothing of its boxes, so only its drop can vouch for them.
    is_list = criteria.head is not None and not criteria.head.classes
    if snr_db >= ROUNDING_SNR and not (is_list and results[0].value > 0.01):
        results = [_trusted(result) for result in results]
    decisive = min(results, key=lambda r: (_WORST_FIRST.index(r.verdict), -(r.samples_needed or 0)))
    return msgspec.structs.replace(decisive, synthetic=criteria.synthetic)


def judge_classes(
    expected: Sequence[Tensors], actual: Sequence[Tensors], criteria: Criteria, snr_db: float
) -> Accuracy | None:
    """Return the failure of a class that loses too much, if any. The shapes must match."""
    drops = measure_drops(expected, actual, replace(criteria, labels=None, metric=None))
    return next(iter(_class_failures(list(drops), criteria, snr_db)), None)


def noises_of(
    expected: Sequence[Tensors], actual: Sequence[Tensors], criteria: Criteria
) -> list[Noise]:
    """Measure each output's noise. Raises `Mismatch` unless the shapes match."""
    head = criteria.head
    return head_noise(head, expected, actual) if head else measure_noise(expected, actual)


def measure_drops(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    criteria: Criteria,
    usual: Sequence[Tensors] = (),
) -> Iterator[Drop]:
    """Yield the drop by every measure that applies, the task's own first. Labels add one more."""
    labels, decisions = criteria.labels, criteria.decisions
    if criteria.metric:
        truth = expected if labels is None else labels
        yield Drop(
            "metric_drop",
            metric_drop(criteria.metric, expected, actual, truth, criteria.consecutive),
        )
    elif criteria.head:
        estimate, losses = compare_detections(criteria.head, expected, actual, usual)
        yield Drop("detection_drop", estimate, criteria.head.boxes.output, losses)
    if criteria.scores and not criteria.metric:
        if labels is not None:
            classes = np.concatenate([np.ravel(label) for label in labels])
            yield Drop(
                "accuracy_drop",
                ClassScores(expected, criteria.scores).accuracy_drop(actual, classes),
            )
        own = (each for each in decisions if each.output == criteria.scores and each.picks_one)
        first = next(own, None) or Decision(
            criteria.scores, normalised=ClassScores(expected, criteria.scores).normalised
        )
        decisions = tuple(dict.fromkeys([first, *decisions]))
    for decision in decisions:
        estimate, losses = compare_decisions(decision, expected, actual)
        yield Drop(decision.measure, estimate, decision.output, losses, decision)


def channel_limits(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    criteria: Criteria,
    usual: Sequence[Tensors] = (),
) -> Iterator[tuple[ChannelNoise, float]]:
    """The noisiest channels of each output, with their limits."""
    for name in criteria.regressions(expected[0]):
        # A lone number is read as a logit too, but is as likely a quantity.
        decided = (x for x in criteria.decisions if x.output == name and expected[0][name].size > 1)
        for channel in channel_noise(name, expected, actual, usual, not any(decided)):
            yield channel, criteria.snr_limit(name) - channel.slack_db


def _allowing_for_neighbours(
    drops: Sequence[Drop],
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    criteria: Criteria,
    stretches: Sequence[slice],
) -> Iterator[Drop]:
    """Widen each interval to what the drop's spread between the stretches gives."""
    if criteria.metric:  # Its jackknife leaves out whole stretches already.
        yield drops[0]
        drops, criteria = drops[1:], replace(criteria, metric=None, scores=None, head=None)
    parts = (
        measure_drops(expected[at], actual[at], criteria.select(range(at.start, at.stop)))
        for at in stretches
    )
    for drop, alike in zip(drops, zip(*parts)):
        least = -100 if drop.measure == "accuracy_drop" else 0
        yield drop._replace(estimate=widened(drop.estimate, [x.estimate for x in alike], least))


def _class_failures(drops: Sequence[Drop], criteria: Criteria, snr_db: float) -> list[Accuracy]:
    failures, limit = [], CLASS_LIMIT_FACTOR * criteria.max_drop
    for each in drops:
        if worst := each.by_class and each.by_class.worst(criteria.max_drop):
            reason = (
                f"class {worst.number} of '{each.output}' loses {worst.drop:.0f} points on its "
                f"{worst.items} samples, over the limit of {limit:g} for one class"
            )
            values = (round(worst.drop, 3), None, limit, worst.items, snr_db)
            failures.append(Accuracy(Verdict.INACCURATE, "class_drop", *values, reason=reason))
    return failures


def _under_the_limit(snr_db: float, where: str, limit: float) -> str:
    return f"signal to noise of {snr_db:.1f} dB in {where} is under the limit of {limit:g} dB"


def _judge_drop(measure: str, estimate: Estimate, limit: float, snr_db: float) -> Accuracy:
    value, interval, samples = estimate
    found = f"{measure.replace('_', ' ')} of {value:.2f} points"
    verdict, needed, reason = Verdict.PASSED, None, None
    if value > limit + 1e-9:
        verdict, reason = Verdict.INACCURATE, f"{found} is over the limit of {limit:g}"
        if interval is None or interval[0] <= limit:
            reason += f", though {samples} samples leave that in doubt"
    elif measure == "detection_drop" and interval is None and samples > 1:
        verdict = Verdict.UNPROVEN
        reason = f"the original is confident of no box in the {samples} judged samples"
    elif limit == 0 and (interval is None or interval[1] > 0):
        verdict = Verdict.UNPROVEN
        reason = "no number of samples can prove a drop of 0; raise the limit"
    elif interval is None or interval[1] > 2 * limit:
        reach = interval[1] - value if interval else None
        needed = _samples_needed(samples, reach, 2 * limit - max(value, 0))
        verdict, reason = Verdict.UNPROVEN, _too_few(found, samples, needed)
    return Accuracy(
        verdict, measure, round(value, 3), _rounded(interval), limit, samples, snr_db,
        samples_needed=needed, reason=reason,
    )  # fmt: skip


def _judge_noise(noise: Noise, limit: float, snr_db: float, stretches: Sequence[slice]) -> Accuracy:
    value, samples = noise.snr_db, len(noise.error)
    half = student_t(samples) * noise.standard_error_db if samples > 1 else None
    if half is not None and stretches:
        between = noise.summed_over(stretches).standard_error_db
        half = max(half, student_t(len(stretches)) * between)
    interval = None if half is None else (value - half, min(EXACT_DB, value + half))
    found = f"signal to noise of {value:.1f} dB in {noise.where}"
    margin = value - (limit - _TWICE_THE_ERROR_DB)
    verdict, needed, reason = Verdict.PASSED, None, None
    if value < limit:
        verdict, reason = Verdict.INACCURATE, _under_the_limit(value, noise.where, limit)
    elif half is None or half > margin:
        needed = _samples_needed(samples, half, margin)
        verdict, reason = Verdict.UNPROVEN, _too_few(found, samples, needed)
    return Accuracy(
        verdict, "snr", round(value, 2), _rounded(interval), limit, samples, snr_db,
        samples_needed=needed, reason=reason,
    )  # fmt: skip


def _samples_needed(samples: int, reach: float | None, margin: float) -> int:
    """How many samples shrink an interval that reaches `reach` from the value to `margin`."""
    if reach is None:
        return _SAMPLES_FOR_AN_INTERVAL
    ratio = reach / margin
    # Noise shrinks with the root of the count. In a small set most of the interval is the margin
    # for changes not yet seen, which shrinks with the count itself.
    return max(samples + 1, math.ceil(samples * ratio * min(ratio, 2)))


def _too_few(found: str, samples: int, needed: int) -> str:
    return f"{found} is not proven by {samples} judged samples; about {needed} would do"


def _trusted(result: Accuracy) -> Accuracy:
    if result.verdict != Verdict.UNPROVEN:
        return result
    return msgspec.structs.replace(result, verdict=Verdict.PASSED, samples_needed=None, reason=None)


def _rounded(interval: tuple[float, float] | None) -> tuple[float, float] | None:
    return None if interval is None else (round(interval[0], 3), round(interval[1], 3))
