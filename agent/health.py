"""Keeps a trial for each active version, and rolls back one that fails it."""

from __future__ import annotations

import copy
import logging
import time
from typing import Callable

from agent.serving.pool import Crashed
from agent.state.ledger import Assignment, Ledger
from agent.state.probation import Probation
from agent.state.store_writer import StoreWriter
from sdk.app.metering.spool import left_tallies
from sdk.base.states import EntryState, Health
from sdk.bundle.manifest import short
from sdk.ipc.messages import Fault, Tally
from sdk.metrics import Figures
from sdk.store.reader import Pointer

log = logging.getLogger("edgeship")
# Counts that have only grown reach the flash and the link this rarely.
_RECORD_SECONDS = 6 * 3600
_RETRY_SECONDS = 5


class HealthWatch:
    """Runs on the supervisor's thread. `figures` may be read from any."""

    def __init__(self, store: StoreWriter, ledger: Ledger, save: Callable[[], None]) -> None:
        self.figures: dict[str, Figures] = {}
        self._store = store
        self._ledger = ledger
        self._save = save
        self._trials = copy.deepcopy(ledger.trials)
        self._aged_at = time.monotonic()
        self._record_at = self._aged_at + _RECORD_SECONDS
        self._review_at = float("inf")

    def take(self, event: Tally | Fault | Crashed, undisturbed: bool) -> None:
        model, version = event.subject.model, event.subject.version
        if model not in self._trials or self._trials[model].version != version:
            pointer = self._store.sound_pointer(model)
            if pointer is None or pointer.active.version != version:
                return
            self._keep_trial(model, pointer)  # An app was quicker to the switch than its job.
        trial = self._trials[model]
        faults = len(trial.faults)
        if isinstance(event, Tally):
            trial.count(event, undisturbed)
        elif isinstance(event, Fault):
            trial.blame(event)
        else:
            trial.crashes += 1
            if event.to_blame:
                trial.blame(Fault(event.subject, "crash"))
        if len(trial.faults) > faults:  # A crash may take the agent with it next time.
            self._record_at = 0
        self.figures = {**self.figures, model: trial.figures()}

    def is_due(self) -> bool:
        """Let time pass. Whether `review` has something to do."""
        now = time.monotonic()
        for trial in self._trials.values():
            trial.age(now - self._aged_at)
        self._aged_at = now
        if now >= self._record_at:
            self.record()
            return True
        return now >= self._review_at or not all(map(self._is_recorded, self._trials))

    def review(self) -> list[str]:
        """Bring trials, ledger and store into line. Gives the models that were rolled back."""
        self._review_at = float("inf")
        pointers = {model: self._store.sound_pointer(model) for model in self._store.names()}
        for model in {*self._trials, *self._ledger.trials} - set(pointers):
            self._trials.pop(model, None)
            self._ledger.trials.pop(model, None)
        rolled_back = []
        for model, pointer in pointers.items():
            try:
                if pointer is not None and self._review(model, pointer):
                    rolled_back.append(model)
            except OSError as error:
                log.warning("The health of '%s' cannot be written to the store: %s", model, error)
                self._review_at = time.monotonic() + _RETRY_SECONDS
        self._take_left()
        self.figures = {model: trial.figures() for model, trial in self._trials.items()}
        return rolled_back

    def record(self) -> None:
        self._ledger.trials = copy.deepcopy(self._trials)
        self._record_at = time.monotonic() + _RECORD_SECONDS

    def _take_left(self) -> None:
        """Count what apps left while no agent ran. No one knows what disturbed those calls."""
        for tally in left_tallies(self._store, take=True):
            self.take(tally, undisturbed=False)
            self.record()

    def _review(self, model: str, pointer: Pointer) -> bool:
        trial = self._keep_trial(model, pointer)
        if not self._is_recorded(model):
            self._ledger.trials[model] = copy.deepcopy(trial)
            if trial.health != Health.PROBATION:
                subject = f"'{model}' {short(trial.version)}"
                log.info("%s is %s. %s", subject, trial.health, trial.reason or "")
        previous = self._store.way_back(pointer) if trial.health == Health.FAILING else None
        if previous is None:
            if pointer.health != trial.health:
                self._store.set_health(model, trial.version, trial.health)
            return False
        reason = (
            f"{short(trial.version)} was rolled back to {short(previous.version)}. {trial.reason}"
        )
        assignment = self._ledger.assignments.get(model)
        overtaken = assignment is None or assignment.entry.version != trial.version
        if assignment is not None and not overtaken:
            self._ledger.record(assignment, state=EntryState.ROLLED_BACK, reason=reason)
        # The ledger goes first: after a power cut, its failing trial has this done again.
        self._save()
        if (restored := self._store.roll_back(model, trial.version)) is None:
            return False
        log.warning("'%s' %s", model, reason)
        trial = self._keep_trial(model, restored)
        trial.restored = reason if overtaken else None
        self._ledger.trials[model] = copy.deepcopy(trial)
        return True

    def _keep_trial(self, model: str, pointer: Pointer) -> Probation:
        version, assignment = pointer.active.version, self._ledger.assignments.get(model)
        trial = self._trials.get(model)
        if trial is None or trial.version != version:
            trial = Probation(version=version, health=pointer.health)
            if trial.health == Health.FAILING:
                trial.reason = "It failed in live use."
        if assignment is not None and assignment.entry.version == version:
            entry, limit = _name_of(assignment), assignment.entry.max_latency_ms
            if assignment.state in (EntryState.PENDING, EntryState.ACTIVE) and trial.entry != entry:
                trial = Probation(version=version, entry=entry, max_latency_ms=limit)
        winner = pointer.active.race.selected
        trial.guarded = winner is not None and winner.fallback is not None
        self._trials[model] = trial
        return trial

    def _is_recorded(self, model: str) -> bool:
        live, kept = self._trials[model], self._ledger.trials.get(model)
        return kept is not None and (
            (live.version, live.entry, live.health) == (kept.version, kept.entry, kept.health)
        )


def _name_of(assignment: Assignment) -> str:
    return assignment.ticket or str(assignment.entry.sequence)
