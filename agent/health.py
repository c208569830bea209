"""Tracks the probation of each active version, and rolls back one that fails it."""

from __future__ import annotations

import copy
import logging
import time
from typing import Callable

from msgspec.structs import replace

from agent.serving.pool import Crashed
from agent.state.ledger import Assignment, Ledger
from agent.state.probation import Probation
from agent.state.store_writer import StoreWriter
from sdk.app.metering.spool import spooled_tallies
from sdk.base.states import EntryState, Health
from sdk.bundle.manifest import short
from sdk.findings import Findings
from sdk.ipc.messages import Fault, Subject, Tally
from sdk.limits import METRICS_REPORT_SECONDS
from sdk.metrics import Figures
from sdk.store.reader import Pointer

log = logging.getLogger("edgeship")
_RETRY_SECONDS = 5


class HealthWatch:
    """Runs on the supervisor's thread. `metrics` may be read from any."""

    def __init__(self, store: StoreWriter, ledger: Ledger, save: Callable[[], None]) -> None:
        self.metrics: dict[str, Figures] = {}
        self._store = store
        self._ledger = ledger
        self._save = save
        self._probations = copy.deepcopy(ledger.trials)
        self._aged_at = time.monotonic()
        self._record_at = self._aged_at + METRICS_REPORT_SECONDS
        self._review_at = float("inf")

    def take(self, event: Tally | Fault | Crashed, undisturbed: bool) -> None:
        release = event.release if isinstance(event, Tally) else None
        if (probation := self._probation_of(event.subject, release)) is None:
            return
        faults = len(probation.faults)
        if isinstance(event, Tally):
            probation.count(event, undisturbed)
        elif isinstance(event, Fault):
            probation.blame(event)
        else:
            probation.count_crash(event.subject)
            if event.to_blame:
                probation.blame(Fault(event.subject, "crash"))
        if len(probation.faults) > faults:  # A crash may take the agent with it next time.
            self._record_at = 0
        self.metrics = {**self.metrics, event.subject.model: probation.metrics()}

    def findings(self, subject: Subject) -> Findings:
        """Return what was last noted of an active version, even before the agent restarted."""
        probation = self._probation_of(subject)
        part = probation and probation.part_for(subject)
        return part.findings if part else Findings()

    def note(self, subject: Subject, *, announce: bool = False, **fields: object) -> None:
        """Set fields of an active version's `Findings`, which travel with its metrics.

        A host that asks gets them at once. `announce` also saves and reports them now.
        """
        if (probation := self._probation_of(subject)) and (part := probation.part_for(subject)):
            part.findings = replace(part.findings, **fields)
            self.metrics = {**self.metrics, subject.model: probation.metrics()}
            if announce:
                self._record_at = 0

    def is_due(self) -> bool:
        """Advance the probations' clocks, and return whether `review` has work to do."""
        now = time.monotonic()
        for probation in self._probations.values():
            probation.age(now - self._aged_at)
        self._aged_at = now
        if now >= self._record_at:
            self.record()
            return True
        return now >= self._review_at or not all(map(self._is_recorded, self._probations))

    def review(self) -> list[str]:
        """Reconcile probations, ledger and store, and return the models that were rolled back."""
        self._review_at = float("inf")
        pointers = {model: self._store.sound_pointer(model) for model in self._store.names()}
        for model in {*self._probations, *self._ledger.trials} - set(pointers):
            self._probations.pop(model, None)
            self._ledger.trials.pop(model, None)
        rolled_back = []
        for model, pointer in pointers.items():
            try:
                if pointer is not None and self._review(model, pointer):
                    rolled_back.append(model)
            except OSError as error:
                log.warning("The health of '%s' cannot be written to the store: %s", model, error)
                self._review_at = time.monotonic() + _RETRY_SECONDS
        self._take_spooled()
        self.metrics = {model: probation.metrics() for model, probation in self._probations.items()}
        return rolled_back

    def record(self) -> None:
        self._ledger.trials = copy.deepcopy(self._probations)
        self._record_at = time.monotonic() + METRICS_REPORT_SECONDS

    def _probation_of(self, subject: Subject, release: str | None = None) -> Probation | None:
        """Return the active version's probation, if it has this member and is that `release`."""
        known = self._probations.get(subject.model)
        if known and known.part_for(subject) and release in (None, known.version):
            return known
        pointer = self._store.sound_pointer(subject.model)
        if pointer and subject.within(pointer.active) and release in (None, pointer.active.version):
            # An app called the new version before the job that installed it had finished.
            return self._track(subject.model, pointer)
        return None

    def _take_spooled(self) -> None:
        """Count the calls that apps spooled while no agent ran, without a latency limit."""
        for tally in spooled_tallies(self._store, take=True):
            self.take(tally, undisturbed=False)
            self.record()

    def _review(self, model: str, pointer: Pointer) -> bool:
        probation = self._track(model, pointer)
        if not self._is_recorded(model):
            self._ledger.trials[model] = copy.deepcopy(probation)
            if probation.health != Health.PROBATION:
                subject = f"'{model}' {short(probation.version)}"
                log.info("%s is %s. %s", subject, probation.health, probation.reason or "")
        previous = (
            self._store.rollback_target(pointer) if probation.health == Health.FAILING else None
        )
        if previous is None:
            if pointer.health != probation.health:
                self._store.set_health(model, probation.version, probation.health)
            return False
        reason = (
            f"{short(probation.version)} was rolled back to {short(previous.version)}. "
            f"{probation.reason}"
        )
        assignment = self._ledger.assignments.get(model)
        overtaken = assignment is None or assignment.entry.version != probation.version
        if assignment is not None and not overtaken:
            self._ledger.record(assignment, state=EntryState.ROLLED_BACK, reason=reason)
        # The ledger is saved first, so that a rollback cut short by a power loss is repeated.
        self._save()
        if (restored := self._store.roll_back(model, probation.version)) is None:
            return False
        log.warning("'%s' %s", model, reason)
        probation = self._track(model, restored)
        probation.restored = reason if overtaken else None
        self._ledger.trials[model] = copy.deepcopy(probation)
        return True

    def _track(self, model: str, pointer: Pointer) -> Probation:
        version, assignment = pointer.active.version, self._ledger.assignments.get(model)
        probation = self._probations.get(model)
        if probation is None or probation.version != version:
            probation = replace(Probation.of(pointer.active), health=pointer.health)
            if probation.health == Health.FAILING:
                probation.reason = "It failed in live use."
        if assignment is not None and assignment.entry.version == version:
            entry, limit = _name_of(assignment), assignment.entry.max_latency_ms
            if (
                assignment.state in (EntryState.PENDING, EntryState.ACTIVE)
                and probation.entry != entry
            ):
                probation = replace(Probation.of(pointer.active, limit), entry=entry)
        for name, member in pointer.active.each_member().items():
            part, winner = probation.members.get(name, probation), member.race.selected
            part.guarded = winner is not None and winner.fallback is not None
        self._probations[model] = probation
        return probation

    def _is_recorded(self, model: str) -> bool:
        live, recorded = self._probations[model], self._ledger.trials.get(model)
        return recorded is not None and (
            (live.version, live.entry, live.health)
            == (recorded.version, recorded.entry, recorded.health)
        )


def _name_of(assignment: Assignment) -> str:
    return assignment.ticket or str(assignment.entry.sequence)
