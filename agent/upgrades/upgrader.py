"""Carries out the entry of an upgrade: the old agent installs it, and the new one proves itself."""

from __future__ import annotations

import logging
import math
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable

from msgspec.structs import replace

from agent.errors import CancelledError, NoSenderError, PostponedError, RejectedError
from agent.job import Finished, Job
from agent.race.probe import Probe
from agent.state.ledger import Assignment, Ledger
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from agent.upgrades.checks import run_checks
from agent.upgrades.record import Launch, Record, Staged, Trial, UpgradeFolder
from agent.upgrades.resuming import resume
from sdk.base.formats import AGENT
from sdk.base.states import EntryState
from sdk.base.text import one_line
from sdk.bundle.signing import Signed
from sdk.errors import BundleError, TrustError
from sdk.protocol.messages import Entry, Installed, ReportedModel
from sdk.protocol.trust import Trust
from sdk.setup.device_config import DeviceConfig

log = logging.getLogger("edgeship")
FetcherOf = Callable[[Entry, Job], Fetcher]
_STEADY_SECONDS = 30
_CHECK_ROUNDS = 3
_NOT_LAUNCHED = (
    "This agent was not started by its service's launcher, so it takes no upgrade. Install it "
    "with `edge device add`, over ssh."
)
_PASSED_OVER = (
    "The launcher has not started the upgrade, so the agent that was installed over ssh runs in "
    "its place. The service's journal says why, and a restart tries again."
)
_NO_SENDER = (
    "No host is sending the agent's files. Run the same `edge device upgrade` again: it carries "
    "on from where it stopped."
)
_REVOKED = (
    "The key that signed the running agent has been revoked. The agent keeps running. Upgrade it "
    "with another key, or reinstall it over ssh if the key may have been misused."
)


class Upgrader:
    """`work` runs on a job's thread, and all else on the supervisor's.

    Without a `launch` it refuses every upgrade, and touches no file.
    """

    def __init__(self, launch: Launch | None, config: DeviceConfig, store: StoreWriter) -> None:
        self.launch = launch
        self.on_trial = launch is not None and launch.on_trial
        # The agent should end, so that the launcher starts another.
        self.wants_restart = False
        self._config, self._store = config, store
        self._folder = UpgradeFolder(Path(launch.folder if launch else os.devnull))
        self._record = self._written = self._folder.read() or Record(nonce="")
        if not self.on_trial:  # A full disk may have kept the launcher from ending a trial.
            self._record = replace(self._record, trial=None)
        self._heard = threading.Event()
        self._rounds = 0
        self._steady_at = time.monotonic() + _STEADY_SECONDS if launch else math.inf

    @property
    def keys(self) -> tuple[Signed, ...]:
        """The key lists that the device has seen, even if its store has been emptied since."""
        return self._record.keys

    @property
    def holds_store(self) -> bool:
        """Whether other work must wait, so that both agents find the store as the old left it."""
        return self.on_trial or self.wants_restart or self._store.root == self._folder.rescue

    def resume(self, ledger: Ledger, trust: Trust) -> None:
        """Bring the ledger into line with what the launcher has done."""
        if self.launch is not None:
            resume(ledger, self._record, self.launch, trust, self._config.name)
        if self.on_trial:
            self._folder.note_trouble("It did not reach the broker.")

    def heard_broker(self) -> None:
        """Take note that the device's own trace has come back through the broker."""
        self._heard.set()

    def follow(self, ledger: Ledger) -> None:
        """Take note of the ledger, before it is saved."""
        record, held = self._record, ledger.assignments.get(AGENT)
        record = replace(record, keys=ledger.keys, starts=ledger.starts)
        if held is not None and held.signed not in (None, record.last):
            record = replace(record, last=held.signed, failure=None)
        self._record = record
        with suppress(OSError):  # The next change tries again.
            self._save(record)
        if record.trial is not None and not self._asks_for(held, record.trial):
            self._end_trial("The upgrade was withdrawn.")

    def tick(self, ledger: Ledger) -> None:
        held = ledger.assignments.get(AGENT)
        if time.monotonic() >= self._steady_at and not self.on_trial:
            self.stop()
            if held is None or held.state != EntryState.PENDING:
                self._steady_at = math.inf
                self._tidy(held.entry.version if held else None)

    def stop(self) -> None:
        """Record that this start was no failure."""
        with suppress(OSError):
            self._save(replace(self._record, failed_starts=0))

    def work(
        self, assignment: Assignment, probe: Probe, fetch: FetcherOf, job: Job
    ) -> Trial | None:
        """Return the trial that the entry needs next, or None if it needs nothing more."""
        entry = assignment.entry
        if self.launch is None or assignment.signed is None:
            raise RejectedError(_NOT_LAUNCHED)
        if self.on_trial:
            self._prove(probe, job)
            return None
        from agent.upgrades import staging, verification  # The idle agent does without zipfile.

        try:
            verification.check_installation(entry, self.launch.platform.installation)
            if entry.version is None or entry.version == self.launch.version:
                return None
            self._store.create()
            self._tidy(entry.version)
            staging.install(self._folder, entry.version, fetch(entry, job), self._store, job)
        except NoSenderError as cause:
            raise PostponedError(_NO_SENDER) from cause
        except (TrustError, BundleError) as cause:
            raise RejectedError(f"The upgrade is refused: {str(cause).rstrip('.')}.") from cause
        began = time.monotonic()
        results = run_checks(job, self._store, self._config, probe.current(job))
        passed = tuple(name for name, trouble in results.items() if trouble is None)
        for name in results.keys() - passed:
            log.warning("The trial leaves out %s, which fails already: %s", name, results[name])
        job.say("starting the new agent")
        return Trial(self._staged(assignment), passed, time.monotonic() - began)

    def finish(self, begun: Assignment, finished: Finished) -> Finished:
        """Record what `work` has achieved. An entry that is not done yet counts as interrupted."""
        if finished.job.cancelled or (self.wants_restart and self.on_trial):
            return finished._replace(error=CancelledError())
        try:
            if finished.result is not None:
                trial = replace(finished.result, staged=self._staged(begun))
                self._save(replace(self._record, trial=trial))
                self.wants_restart = True
                log.info("The new agent is installed, and this one ends for its trial.")
                return finished._replace(error=CancelledError())
            if finished.error is None and begun.entry.version is not None:
                self._confirm(self._staged(begun))
        except OSError as error:
            self._folder.note_trouble(error)
            return finished._replace(error=error)
        if self.on_trial:
            self._count_failed_round(finished.error)
        elif self.launch and not isinstance(finished.error, (PostponedError, OSError)):
            self._tidy(begun.entry.version)
        return finished

    def shown_in(self, models: dict[str, ReportedModel], trust: Trust) -> dict[str, ReportedModel]:
        """Add to the report which upgrade runs, and what is wrong with it."""
        launch, confirmed = self.launch, self._record.confirmed
        own = models.get(AGENT) or ReportedModel(state=EntryState.ROLLED_BACK)
        if launch is None and own.state == EntryState.ACTIVE:
            return {**models, AGENT: replace(own, problem=_PASSED_OVER)}
        if launch is None or (AGENT not in models and launch.problem is None):
            return models
        own = replace(own, problem=launch.problem)
        if confirmed is not None and launch.version is not None:
            problem = _REVOKED if trust.has_revoked(confirmed.entry.key) else None
            own = replace(own, active=Installed(confirmed.version), problem=problem)
        return {**models, AGENT: own}

    def _asks_for(self, held: Assignment | None, trial: Trial) -> bool:
        if held is None or self.launch is None or held.state != EntryState.PENDING:
            return False
        is_for_here = held.entry.installation == self.launch.platform.installation
        return is_for_here and held.entry.version == trial.staged.version

    def _prove(self, probe: Probe, job: Job) -> None:
        trial = self._record.trial
        assert trial is not None
        job.say("on trial: waiting for the broker")
        while not self._heard.wait(0.1):
            job.check()
        self._folder.note_trouble("It did not finish its checks.")
        results = run_checks(job, self._store, self._config, probe.current(job), trial.checks)
        for name, trouble in results.items():
            if trouble is not None:
                raise PostponedError(f"The new agent failed the check of {name}: {trouble}")

    def _staged(self, assignment: Assignment) -> Staged:
        assert assignment.entry.version and assignment.signed
        return Staged(assignment.entry.version, assignment.signed, self.keys)

    def _confirm(self, staged: Staged) -> None:
        """A repeated entry comes here too, so that its key vouches for the agent from now on."""
        self._save(replace(self._record, confirmed=staged, trial=None, failed_starts=0))
        signal.alarm(0)
        self.on_trial = False

    def _count_failed_round(self, error: Exception | None) -> None:
        self._rounds += 1
        self._folder.note_trouble(error)
        if self._rounds >= _CHECK_ROUNDS:
            self._end_trial(one_line(error))

    def _end_trial(self, reason: str) -> None:
        """The launcher does the rest. If this cannot be written, the trial's time runs out."""
        trial = self._record.trial
        if trial is not None and trial.ended is None:
            with suppress(OSError):
                self._save(replace(self._record, trial=replace(trial, ended=reason)))
                self.wants_restart = self.wants_restart or self.on_trial

    def _tidy(self, wanted: str | None) -> None:
        confirmed = self._record.confirmed
        self._folder.delete_unused(confirmed.version if confirmed else None, wanted)

    def _save(self, record: Record) -> None:
        if self.launch is not None and record != self._written:
            self._folder.write(record)
        self._record = self._written = record
