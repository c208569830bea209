"""Records what became of the reconciler's jobs: in the ledger, as a problem, or as a retry."""

from __future__ import annotations

import errno
import logging
import time
from functools import partial
from typing import NamedTuple

from agent.deployment.installer import Installer
from agent.errors import CancelledError, PostponedError, RejectedError
from agent.job import Finished
from agent.state.ledger import Assignment, Ledger, Retries
from agent.state.store_writer import StoreWriter
from sdk.base.formats import is_shadow, shadow_of
from sdk.base.states import EntryState
from sdk.base.text import one_line
from sdk.bundle.manifest import short
from sdk.protocol.messages import Entry

log = logging.getLogger("edgeship")


class _Problem(NamedTuple):
    """What is wrong with a model's active version, and why the last repair failed."""

    cause: str
    repair_error: str | None = None

    def __str__(self) -> str:
        if self.repair_error is None:
            return self.cause
        return f"{self.cause} Not repaired yet: {self.repair_error}"


class Outcomes:
    """Every method runs on the supervisor's thread."""

    def __init__(self, store: StoreWriter, ledger: Ledger, installer: Installer) -> None:
        self.retries = Retries()
        self.problems: dict[str, _Problem] = {}
        self._store, self._ledger, self._installer = store, ledger, installer

    def installed(self, begun: Assignment, finished: Finished) -> None:
        model, version, error = begun.entry.model, begun.entry.version, finished.error
        received = begun.bytes_received + finished.job.bytes_received
        detour = finished.job.detour or begun.detour
        record = partial(self._ledger.record, begun, bytes_received=received, detour=detour)
        subject = f"'{model}' {short(version)}" if version else f"Removal of '{model}'"
        if isinstance(error, CancelledError):
            record()
        elif error is None:
            record(state=_state_after(begun.entry), reason=None)
            self.problems.pop(model, None)
            self.retries.forget(model)
            self._forget_ended_shadow(model)
            log.info("%s is %s.", subject, _state_after(begun.entry) if version else "done")
        elif isinstance(error, RejectedError):
            lost = {"race": error.race, "member": error.member}
            record(state=EntryState.REJECTED, reason=one_line(error), **lost)
            log.warning("%s is rejected. %s", subject, one_line(error))
        else:
            record(reason=self._postpone(model, subject, error))

    def repaired(self, model: str, finished: Finished) -> None:
        if finished.error is None:
            log.info("'%s' is repaired. %s", model, self.problems.pop(model, ""))
            self.retries.forget(model)
        elif model in self.problems and not isinstance(finished.error, CancelledError):
            repair_error = self._postpone(model, f"Repairing '{model}'", finished.error)
            self.problems[model] = self.problems[model]._replace(repair_error=repair_error)

    def checked(self, finished: Finished) -> None:
        if finished.error is not None:
            log.warning("Checking the store failed: %s", one_line(finished.error))
            return
        for model, problem in finished.result.items():
            if model not in self.problems:
                log.warning("'%s' needs a repair. %s", model, problem)
        self.problems = {
            model: self.problems.get(model, _Problem(problem))
            for model, problem in finished.result.items()
        }

    def abandon_pending(self) -> None:
        """Settle every unfinished entry, for an agent that will not run again to resume it."""
        for assignment in self._ledger.pending():
            pointer = self._store.sound_pointer(assignment.entry.model)
            if pointer is not None and pointer.active.version == assignment.entry.version:
                self._ledger.record(assignment, state=_state_after(assignment.entry), reason=None)
            else:
                reason = assignment.reason or "The deployment was interrupted. Deploy again."
                self._ledger.record(assignment, state=EntryState.REJECTED, reason=reason)

    def _forget_ended_shadow(self, model: str) -> None:
        shadow = shadow_of(model)
        if self._ledger.ends_shadow(model) and shadow not in self._store.shadow_names():
            self._ledger.assignments.pop(shadow, None)
            self.problems.pop(shadow, None)
            self._installer.forget(shadow)

    def _postpone(self, model: str, subject: str, error: Exception) -> str:
        self.retries.postpone(model, time.monotonic())
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            error = PostponedError(f"The disk of {self._store.root} is full. Free some space.")
        expected = isinstance(error, (PostponedError, RejectedError, OSError))
        log.warning("%s must wait. %s", subject, error, exc_info=None if expected else error)
        return one_line(error if expected else f"{type(error).__name__}: {error}")


def _state_after(entry: Entry) -> str:
    if entry.version is None:
        return EntryState.REMOVED
    return EntryState.SHADOW if is_shadow(entry.model) else EntryState.ACTIVE
