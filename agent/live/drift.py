"""Summarises a few live calls of each active version, and reports when they leave its baseline."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Sequence

from agent.live.evaluator import Evaluator, Outcome, Task
from agent.live.samples import LiveCall, Sample
from agent.live.uses import Use
from sdk.bundle.baseline import TensorBaseline
from sdk.drift.figures import CallSummary
from sdk.drift.shifts import SHORT_WINDOW
from sdk.drift.window import DriftWindow
from sdk.errors import BundleError
from sdk.findings import Drift, DriftState, Findings
from sdk.ipc.messages import Subject
from sdk.metrics import Figures
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
# Samples a second. The first verdict should come soon, and then the long window spans four minutes.
_FIRST_RATE, _RATE = 4.0, 0.5
# A device reports this many changes of verdict at once, and then one in this many seconds.
_REPORTS_AT_ONCE, _REPORT_SECONDS = 8, 3 * 3600


class Notes(Protocol):
    """The part of `HealthWatch` that keeps findings."""

    metrics: dict[str, Figures]

    def findings(self, subject: Subject) -> Findings: ...

    def note(self, subject: Subject, *, announce: bool = False, **fields: object) -> None: ...


class ReportBudget:
    """Bounds the reports that drift causes, so that a flapping verdict cannot run up a bill."""

    def __init__(self) -> None:
        self._left = float(_REPORTS_AT_ONCE)
        self._counted_at = 0.0

    def spend(self, now: float, is_urgent: bool) -> bool:
        """Take one report, if any is left. Half of them are kept for urgent news."""
        earned = max(0, now - self._counted_at) / _REPORT_SECONDS
        self._left = min(self._left + earned, _REPORTS_AT_ONCE)
        self._counted_at = max(now, self._counted_at)
        is_allowed = self._left >= 1 + (0 if is_urgent else _REPORTS_AT_ONCE / 2)
        self._left -= is_allowed
        return is_allowed


@dataclass
class _Watched:
    window: DriftWindow
    # What hosts have not been told: "state" or only "changes".
    news: str | None = None


class DriftWatch(Use):
    def __init__(self, store: Store, evaluator: Evaluator, notes: Notes) -> None:
        self._store, self._evaluator, self._notes = store, evaluator, notes
        self._versions: dict[str, str] = {}
        self._watched: dict[Subject, _Watched] = {}
        self._budget = ReportBudget()

    def rate(self, subject: Subject, now: float) -> float:
        self._follow_versions()
        watched = self._watched.get(subject)
        if watched is None or not watched.window.baseline.tensors:
            return 0.0
        return _FIRST_RATE if watched.window.verdict.calls < SHORT_WINDOW else _RATE

    def take(self, sample: Sample, now: float) -> None:
        subject = sample.about.subject
        arguments = (self._watched[subject].window.baseline.tensors, sample)
        done = partial(self.summarised, subject, now)
        self._evaluator.submit(Task("agent.live.drift:summarise_call", arguments, done))

    def tick(self, now: float) -> None:
        self._follow_versions()
        for subject, watched in self._watched.items():
            self._note(subject, watched, now)

    def summarised(self, subject: Subject, made_at: float, outcome: Outcome) -> None:
        if outcome.error is None and (watched := self._watched.get(subject)):
            watched.window.add(outcome.value, made_at)
            self._note(subject, watched, made_at)

    def _note(self, subject: Subject, watched: _Watched, now: float) -> None:
        noted, verdict = self._notes.findings(subject).drift, watched.window.verdict
        is_early = verdict.state == DriftState.TOO_FEW_CALLS
        if noted is not None and is_early and noted.state in DriftState.VERDICTS:
            return  # The verdict from before a restart stands until there is a new one.
        is_first = noted is None or noted.state not in DriftState.VERDICTS
        if verdict.state in DriftState.VERDICTS and _figures(noted) != _figures(verdict):
            is_new_state = noted is None or noted.state != verdict.state
            watched.news = "state" if is_new_state else watched.news or "changes"
            log.info("'%s': %s.", subject.name, verdict.words or "no drift")
        # A version's first verdict comes once for each deployment, so it needs no budget.
        announce = bool(watched.news) and (
            is_first or self._budget.spend(now, is_urgent=watched.news == "state")
        )
        if announce or verdict != noted:
            self._notes.note(subject, announce=announce, drift=verdict)
        if announce:
            watched.news = None

    def _follow_versions(self) -> None:
        """Watch each member of each active version. An unchanged member keeps its window."""
        versions = {model: figures.version for model, figures in self._notes.metrics.items()}
        if versions == self._versions:
            return
        before, self._versions, self._watched = self._watched, versions, {}
        for model in versions:
            try:
                pointer = self._store.pointer(model)
                for name, member in pointer.active.each_member().items() if pointer else ():
                    subject = Subject(model, member.version, name)
                    self._watched[subject] = before.get(subject) or self._begin(subject)
            except (BundleError, OSError):  # The agent repairs a damaged file, so try again.
                self._versions = {}

    def _begin(self, subject: Subject) -> _Watched:
        manifest = self._store.manifest(subject.version)
        return _Watched(DriftWindow(manifest.baseline, manifest.interface.class_names))


def _figures(verdict: Drift | None) -> object:
    """What must differ for a verdict to be news. Its counts and shares change all the time."""
    return verdict and (verdict.state, {(each.tensor, each.figure) for each in verdict.changes})


def summarise_call(tensors: Sequence[TensorBaseline], call: LiveCall) -> CallSummary:
    """In the evaluator: reduce a call to its figures."""
    from sdk.drift.summaries import summarise  # It loads numpy.

    return summarise(tensors, call.feeds, call.outputs)
