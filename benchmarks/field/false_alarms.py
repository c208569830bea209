"""Runs of ordinary pictures and an ordinary fine-tune, in which nothing should be flagged.

No agent runs here. The real models answer each picture once, and each run hands a draw of those
answers to the agent's and the host's own deciding code, on a fast clock.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agent.live.audit import evidence as audit
from agent.live.audit.plan import audited_readings, limits_of
from agent.live.audit.repeats import is_repeat, sketch
from agent.live.audit.replay import losses_of
from agent.live.comparison.counts import ComparedCall, Counts
from benchmarks.field import bundles
from benchmarks.field.cases import Case
from benchmarks.field.catches import MOST_SAMPLED_CALLS
from benchmarks.report import Row
from host_tools.deployment.comparing import verdict
from host_tools.deployment.rollout import evidence as canary
from sdk.accuracy.agreement import Tally, measure_agreement
from sdk.accuracy.drops import paired_drop
from sdk.accuracy.versions import VersionPair
from sdk.drift.figures import CallSummary
from sdk.drift.summaries import summarise
from sdk.drift.window import DriftWindow
from sdk.findings import DriftState, LiveComparison
from sdk.guard.checked_range import RangeCheck
from sdk.interface import Array, Tensors
from sdk.limits import MAX_AUDIT_SKETCHES

RUNS = 100
_SECONDS_A_SAMPLE = 2
# In every other run, a scene stays in view for up to this many sampled calls.
_LONGEST_STAY = 8
_HOST_SAMPLES = 200


class _Answered(NamedTuple):
    """What the evaluator makes of one picture."""

    summary: CallSummary
    sketch: tuple[Array, Array]
    # Of int8 against the original. None if the guard keeps the call from int8.
    losses: list[audit.OutputLoss] | None
    # Of the fine-tune against the running version, by reading.
    changes: list[Tally]
    # Whether each of those two is right, if the picture has a label.
    are_right: tuple[bool, ...]


class _Runs:
    def __init__(self, case: Case) -> None:
        self._manifest = manifest = bundles.manifest_of(case, "lossy")
        (self._int8,) = manifest.variants
        assert manifest.baseline and self._int8.guard
        self._tensors, self._ranges = manifest.baseline.tensors, self._int8.guard.ranges
        self._versions = VersionPair(manifest, bundles.manifest_of(case, "next"))
        calls, labels = bundles.prepared(case), case.labels
        files = (
            bundles.file_of(case),
            bundles.file_of(case, "lossy", self._int8.name),
            bundles.file_of(case, "next"),
        )
        answers = zip(calls, *(bundles.answers(each, calls) for each in files), strict=True)
        self.pictures = [
            self._answer(*each, None if labels is None else labels[at])
            for at, each in enumerate(answers)
        ]

    def _answer(
        self, feeds: Tensors, original: Tensors, int8: Tensors, tuned: Tensors, label: int | None
    ) -> _Answered:
        is_guarded = RangeCheck(self._ranges).outside(feeds)
        served, readings = original if is_guarded else int8, audited_readings(self._manifest)
        found = {x.reading: x.total for x in self._versions.measure([served], [tuned])}
        scores = (next(iter(each.values())) for each in (served, tuned))
        return _Answered(
            summarise(self._tensors, feeds, served),
            sketch(feeds, self._ranges),
            None if is_guarded else losses_of(measure_agreement(readings, [original], [int8])),
            [found[each] for each in self._versions.readings],
            () if label is None else tuple(each.argmax() == label for each in scores),
        )

    def alarms(self, run: int) -> set[str]:
        """Return who raised an alarm at any look."""
        luck = np.random.default_rng(run)
        drawn = luck.permutation(len(self.pictures))
        stays = luck.integers(1, 1 + (_LONGEST_STAY if run % 2 else 1), len(drawn))
        live = [self.pictures[at] for at in drawn.repeat(stays)[:MOST_SAMPLED_CALLS]]
        sketches = list(_sketches_if_new(live))
        raised = {
            "drift": self._drifts(live),
            "audit": self._demotes(live, sketches),
            "canary": _stops_canary(live, sketches),
            "host": _stops_host([self.pictures[at] for at in drawn[-_HOST_SAMPLES:]]),
        }
        return {who for who, is_raised in raised.items() if is_raised}

    def _drifts(self, live: Sequence[_Answered]) -> bool:
        window = DriftWindow(self._manifest.baseline)
        for at, call in enumerate(live):
            window.add(call.summary, at * _SECONDS_A_SAMPLE)
            if window.verdict.state == DriftState.DRIFTED:
                return True
        assert window.verdict.state == DriftState.STEADY
        return False

    def _demotes(self, live: Sequence[_Answered], sketches: Sequence[bytes | None]) -> bool:
        evidence = audit.Evidence(limits_of(self._manifest, self._int8))
        for call, new in zip(live, sketches, strict=True):
            if new and call.losses is not None:
                evidence.add(call.losses)
                if evidence.proof():
                    return True
        assert evidence.calls >= audit.FEWEST_CALLS
        return False


def _sketches_if_new(live: Sequence[_Answered]) -> Iterator[bytes | None]:
    seen: deque[bytes] = deque(maxlen=MAX_AUDIT_SKETCHES)
    for call in live:
        if is_repeat(*call.sketch, seen):
            yield None
        else:
            seen.append(call.sketch[0].tobytes())
            yield seen[-1]


def _stops_canary(live: Sequence[_Answered], sketches: Sequence[bytes | None]) -> bool:
    """Once it has the fewest calls that it asks for, the wave may end at any look."""
    counts = Counts(LiveComparison(version="fine-tuned"))
    for call, new in zip(live, sketches, strict=True):
        changes = {str(at): each.change for at, each in enumerate(call.changes) if each.decisions}
        counts.add(ComparedCall(changes, sketch=new))
        compared = [canary.Compared(bundles.NAME, counts.found)]
        evidence = canary.Evidence(compared, verdict.DEFAULT_MAX_CHANGE)
        if evidence.reason_to_stop(is_final=evidence.distinct >= canary.FEWEST_CALLS):
            return True
    return False


def _stops_host(samples: Sequence[_Answered]) -> bool:
    totals = (sum(each, Tally()) for each in zip(*(x.changes for x in samples), strict=True))
    worst, accuracy = max(totals, key=lambda each: each.change), None
    if samples[0].are_right:
        was, now = np.array([each.are_right for each in samples]).T
        interval = paired_drop(was, now).interval
        accuracy = verdict.LabelledAccuracy(
            "accuracy", 100 * was.mean(), 100 * now.mean(), interval
        )
    found = verdict.VersionComparison(
        model=bundles.NAME,
        running="",
        devices=(),
        decisions=int(worst.decisions),
        changed=int(worst.changed),
        change=100 * worst.change,
        accuracy=accuracy,
    )
    return verdict.reason_to_stop(found, None) is not None


def ordinary_runs(case: Case) -> Iterator[Row]:
    runs = _Runs(case)
    alarms = [runs.alarms(run) for run in range(RUNS)]
    counts = {who: sum(who in each for each in alarms) for who in ("drift", "canary", "host")}
    changed = sum((each.changes[0] for each in runs.pictures), Tally()).change
    what = f"{case.title}: false alarms, with a fine-tune that changes {changed:.1%} of decisions"
    each_kind = ", ".join(f"{who} {count}" for who, count in counts.items())
    false = sum(counts.values())
    yield Row(what, "at most 1", f"{false} ({each_kind})", false <= 1)
    wholes = [x.losses[0].whole for x in runs.pictures if x.losses]
    lost = 100 * sum(each.lost for each in wholes) / sum(each.worth for each in wholes)
    demotions = sum("audit" in each for each in alarms)
    what = f"{case.title}: false demotions of an int8 that loses {lost:.2f} points"
    yield Row(what, "none", str(demotions), not demotions)
