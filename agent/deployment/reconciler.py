"""Makes the store match the ledger: it chooses what to do, one job at a time."""

from __future__ import annotations

import logging
import time
from contextlib import nullcontext
from functools import partial
from typing import Callable

from agent.deployment.extras import Extras
from agent.deployment.installer import Installer, entry_for
from agent.deployment.integrity import IntegrityCheck
from agent.deployment.outcomes import Outcomes
from agent.errors import CancelledError
from agent.job import Finished, Job, Lender
from agent.race.probe import Probe, fingerprint
from agent.state.ledger import Assignment, Ledger
from agent.state.store_writer import StoreWriter
from agent.transfer.puller import Puller
from agent.upgrades.upgrader import Upgrader
from sdk.base.formats import AGENT, is_shadow, is_upgrade, shadow_of
from sdk.base.states import EntryState
from sdk.ipc.messages import Subject
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.trust import Trust
from sdk.store.policy import RunPolicy
from sdk.store.reader import InstalledVersion

log = logging.getLogger("edgeship")
_CHECK_SECONDS = 5
_CLEANUP_SECONDS = 600


class Reconciler:
    """Every method runs on the supervisor's thread, except the work handed to a `Job`."""

    def __init__(
        self,
        store: StoreWriter,
        ledger: Ledger,
        trust: Callable[[], Trust],
        puller: Puller,
        mailbox: Mailbox,
        call_limit: float,
        upgrader: Upgrader,
        accelerator_lent: Lender = nullcontext,
    ) -> None:
        self._upgrader = upgrader
        self.probe = Probe()
        self.extras = Extras(store)
        # Whether the job fetches an extra or an upgrade, which all other work comes before.
        self._gives_way = False
        self.job: Job | None = None
        # The assignment that `job` works on; None while it checks or repairs.
        self.working_on: Assignment | None = None
        self._accelerator_lent = accelerator_lent
        self._store = store
        self._ledger = ledger
        self._mailbox = mailbox
        self._installer = Installer(store, self.probe, trust, puller, call_limit)
        self._integrity = IntegrityCheck(store)
        self._outcomes = Outcomes(store, ledger, self._installer)
        self.retries = self._outcomes.retries
        self._model: str | None = None
        self._on_finish: Callable[[Finished], None] = lambda finished: None
        self._next_check = 0.0
        self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS

    @property
    def problems(self) -> dict[str, str]:
        """What is wrong with each model's active version, for the report."""
        return {model: str(problem) for model, problem in self._outcomes.problems.items()}

    def assigned(self, model: str) -> None:
        """Cancel the work on the model's last entry, unless the new entry asks for the same."""
        self.retries.forget(model)
        self._installer.forget(model)
        self.probe.retry_failed()
        assignment = self._ledger.assignments[model]
        if self.job is None:
            return
        if self.working_on and not self.job.cancelled and _is_repeat(self.working_on, assignment):
            self.working_on = assignment
        elif self._model in (model, shadow_of(model)) or (
            self._is_rollback(assignment) and not self._upgrader.on_trial
        ):
            self.job.cancel()

    def make_way(self) -> None:
        """Interrupt a job that can wait. It carries on later."""
        if self.job is not None and self._gives_way:
            self.job.cancel()

    def check_again(self) -> None:
        self.probe.forget()
        self._next_check = 0.0

    def rolled_back(self, model: str) -> None:
        """Cancel any repair of the rolled-back version, which would install it again."""
        self._outcomes.problems.pop(model, None)
        if self.job is not None and self._model == model and self.working_on is None:
            self.job.cancel()

    def start_what_is_due(self) -> None:
        now, installer = time.monotonic(), self._installer
        if self.job is not None and not self._gives_way:
            return
        urgent_first = sorted(
            self._ledger.pending(),
            key=lambda each: (not self._is_rollback(each), is_shadow(each.entry.model)),
        )
        pending = {each.entry.model: each for each in urgent_first}
        due = [
            model
            for model in (*pending, *self._outcomes.problems)
            if self.retries.is_due(model, now)
        ]
        is_upgrade_due = AGENT in due
        due = [model for model in due if not is_upgrade(model) and not self._upgrader.holds_store]
        if self.job is not None:
            if due or (is_upgrade_due and self._model != AGENT):
                self.make_way()
        elif self._upgrader.wants_restart:
            return
        elif due and due[0] in pending:
            assignment = self.working_on = pending[due[0]]
            ends_shadow = self._ledger.ends_shadow(due[0])
            work = partial(installer.carry_out, assignment.entry, ends_shadow, self._unfinished())
            self._start(due[0], work, self._installed)
        elif due:
            last = self._ledger.assignments.get(due[0])
            work = partial(installer.repair, due[0], last, self._unfinished())
            self._start(due[0], work, partial(self._repaired, due[0]))
        elif is_upgrade_due:
            self._upgrade(pending[AGENT])
        elif self._upgrader.on_trial:
            return
        elif now >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            # Apps may have closed old versions since the last time.
            if now >= self._next_cleanup:
                self.delete_unused()
            if self._integrity.is_due() or self.probe.is_stale():
                self._start(
                    None, partial(self._check_store, self._expected_models()), self._checked
                )
        elif extra := self.extras.next_due(now):
            self._fetch_extra(*extra)

    def finish(self, finished: Finished) -> None:
        self._on_finish(finished)
        self.job = self.working_on = self._model = None
        self._gives_way = False

    def stop(self) -> None:
        if self.job is not None:
            self.job.cancel()
            self.job.join(timeout=10)

    def abandon_pending(self) -> None:
        self._outcomes.abandon_pending()

    def delete_unused(self) -> None:
        self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS
        if self._upgrader.on_trial:
            return
        try:
            self._store.delete_unused(self._unfinished())
        except OSError as error:
            log.warning("Deleting unused versions failed: %s", error)

    def _start(
        self, model: str | None, work: Callable[[Job], object], then: Callable[[Finished], None]
    ) -> None:
        self._model, self._on_finish = model, then
        self.job = Job(self._accelerator_lent).start(work, self._mailbox)

    def _installed(self, finished: Finished) -> None:
        assert self.working_on is not None
        self._outcomes.installed(self.working_on, finished)
        self.delete_unused()

    def _repaired(self, model: str, finished: Finished) -> None:
        self._outcomes.repaired(model, finished)
        if finished.error is None:
            self.delete_unused()

    def _upgrade(self, assignment: Assignment) -> None:
        def then(finished: Finished) -> None:
            latest = self.working_on or assignment  # It may have been repeated meanwhile.
            self._installed(self._upgrader.finish(latest, finished))

        self.working_on, self._gives_way = assignment, not self._upgrader.on_trial
        work = partial(self._upgrader.work, assignment, self.probe, self._installer.fetcher)
        self._start(AGENT, work, then)

    def _fetch_extra(self, subject: Subject, active: InstalledVersion) -> None:
        last = self._ledger.assignments.get(subject.model)
        fetcher = partial(self._installer.fetcher, entry_for(subject.model, active, last))
        self._gives_way = True
        self._start(None, self.extras.work(subject, fetcher), partial(self.extras.finish, subject))

    def _check_store(self, models: list[str], job: Job) -> dict[str, str]:
        return self._integrity.problems(job, models, fingerprint(self.probe.current(job)))

    def _checked(self, finished: Finished) -> None:
        if isinstance(finished.error, CancelledError):  # It made way for a rollback.
            self._integrity.make_due()
        else:
            self._outcomes.checked(finished)

    def _is_rollback(self, assignment: Assignment) -> bool:
        """Return whether the entry is a rollback, which must not wait for another model's job."""
        pointer = self._store.sound_pointer(assignment.entry.model)
        older = pointer.installed[1:] if pointer else ()
        return any(release.version == assignment.entry.version for release in older)

    def _expected_models(self) -> list[str]:
        assigned = self._ledger.assignments.items()
        installed = [model for model, each in assigned if each.state in EntryState.INSTALLED]
        return sorted({*installed, *self._store.pointer_names()} - {AGENT})

    def _unfinished(self) -> set[str]:
        """Return the versions whose downloads must be kept."""
        versions = {assignment.entry.version for assignment in self._ledger.pending()}
        pointers = map(self._store.sound_pointer, self._outcomes.problems)
        versions.update(pointer.active.version for pointer in pointers if pointer)
        return {version for version in versions if version} | self.extras.unfinished()


def _is_repeat(old: Assignment, new: Assignment) -> bool:
    was, now = old.entry, new.entry
    is_same = all(
        getattr(was, it) == getattr(now, it) for it in ("model", "version", "installation")
    )
    return is_same and RunPolicy.of(was) == RunPolicy.of(now) and new.state == EntryState.PENDING
