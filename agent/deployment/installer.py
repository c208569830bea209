"""The work of the reconciler's jobs: carrying out an entry, and repairing a version."""

from __future__ import annotations

from typing import Callable

from agent.deployment.apply import EntryApplier
from agent.errors import PostponedError
from agent.job import Job
from agent.race.probe import Probe
from agent.state.ledger import Assignment
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from agent.transfer.puller import Puller
from sdk.base.formats import shadow_of
from sdk.base.states import EntryState
from sdk.protocol.messages import Entry
from sdk.protocol.trust import Trust
from sdk.store.policy import RacePolicy
from sdk.store.reader import InstalledVersion


class Installer:
    """The methods that take a `Job` run on its thread."""

    def __init__(
        self,
        store: StoreWriter,
        probe: Probe,
        trust: Callable[[], Trust],
        puller: Puller,
        call_limit: float,
    ) -> None:
        self._store = store
        self._probe = probe
        self._trust = trust
        self._puller = puller
        self._call_limit = call_limit
        # The races of a release's members, until it is installed or another entry comes.
        self._raced: dict[str, dict[str, InstalledVersion]] = {}

    def forget(self, model: str) -> None:
        self._raced.pop(model, None)

    def carry_out(self, entry: Entry, ends_shadow: bool, unfinished: set[str], job: Job) -> None:
        """The shadow goes last, so that a promotion which is rejected or cut short leaves it."""
        self._install(entry, unfinished, job)
        if ends_shadow and shadow_of(entry.model) in self._store.shadow_names():
            self._store.remove(shadow_of(entry.model))

    def repair(self, model: str, last: Assignment | None, unfinished: set[str], job: Job) -> None:
        """Install the active version again, which fetches damaged files and races if needed."""
        if (pointer := self._store.sound_pointer(model)) is not None:
            entry = entry_for(model, pointer.active, last)
        elif last is not None and last.state in EntryState.INSTALLED:
            entry = last.entry
        else:
            raise PostponedError("Deploy it again.")
        self._install(entry, unfinished, job)

    def fetcher(self, entry: Entry, job: Job) -> Fetcher:
        assert entry.version is not None
        trust = self._trust()
        return Fetcher(
            job, self._store, self._puller, trust, entry.version, entry.catalog, entry.source
        )

    def _install(self, entry: Entry, unfinished: set[str], job: Job) -> None:
        if entry.version is None:
            self._store.remove(entry.model)
            return
        self._store.create()
        self._store.delete_unused({entry.version, *unfinished})
        capabilities = self._probe.current(job)
        fetcher, raced = self.fetcher(entry, job), self._raced.setdefault(entry.model, {})
        EntryApplier(
            job, self._store, fetcher, entry, capabilities, self._call_limit, raced
        ).install()
        self.forget(entry.model)


def entry_for(model: str, installed: InstalledVersion, last: Assignment | None) -> Entry:
    """Return an entry that asks for an installed version as it is, from the last entry's source."""
    source = last.entry.source if last else None
    entry = Entry(model, 0, installed.version, installed.catalog, source=source)
    return RacePolicy.of(installed).applied_to(entry)
