"""Carries out one entry: verify, fetch what is lacking, race, switch."""

from __future__ import annotations

from functools import partial
from typing import Iterable, Iterator

from msgspec.structs import replace

from agent.deployment.integrity import has_damaged_graph
from agent.errors import PostponedError, RejectedError
from agent.job import Job
from agent.race.candidates import Candidates, CandidateSpec, line_up
from agent.race.probe import fingerprint, race_stamp
from agent.race.racer import Racer, Results
from agent.race.ranking import accelerator_unused
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from sdk.base.text import one_line
from sdk.bundle.compatibility import breaking_changes
from sdk.bundle.manifest import Manifest, Variant, short
from sdk.errors import BundleError
from sdk.hardware.capability import Capability
from sdk.hardware.cpus import allowed_cpus
from sdk.protocol.messages import Entry
from sdk.store.policy import RacePolicy
from sdk.store.race_results import Race, RaceVerdict
from sdk.store.reader import InstalledVersion


class EntryApplier:
    """Leaves the store as it was unless the entry's version has passed its race."""

    def __init__(
        self,
        job: Job,
        store: StoreWriter,
        fetcher: Fetcher,
        entry: Entry,
        capabilities: tuple[Capability, ...],
        call_limit: float,
    ) -> None:
        self._job = job
        self._store = store
        self._fetcher = fetcher
        self._entry = entry
        self._policy = RacePolicy.of(entry)
        self._capabilities = capabilities
        self._call_limit = call_limit
        self._pointer = store.sound_pointer(entry.model)
        self._manifest = fetcher.manifest()
        self._runtimes = race_stamp(fingerprint(capabilities), self._manifest)

    def install(self) -> None:
        active = self._active_manifest()
        if active is not None and not self._entry.allow_interface_change:
            self._refuse_breaking_changes(active)
        cores = min(allowed_cpus(), self._policy.max_threads or allowed_cpus())
        lineup = line_up(self._manifest, self._capabilities, self._policy.require, cores)
        release = self._earlier_release(lineup)
        if release is None and lineup.busy is not None:
            raise PostponedError(f"{lineup.busy.provider} is busy: {lineup.busy.reason}")
        if release is None and active is not None:
            self._adapt_with_files_at_hand(lineup)
            release = self._last_winner_alone(lineup, active)
        self._switch(release or self._race(lineup))

    def _active_manifest(self) -> Manifest | None:
        if self._pointer is None:
            return None
        try:
            return self._store.manifest(self._pointer.active.version)
        except BundleError:
            return None  # No app can load it, so none depends on it.

    def _refuse_breaking_changes(self, active: Manifest) -> None:
        changes = breaking_changes(active.interface, self._manifest.interface)
        if changes:
            shown = one_line("; ".join(changes))[:450]
            raise RejectedError(
                f"It would break apps: {shown}. If they are ready, add --allow-interface-change."
            )

    def _earlier_release(self, lineup: Candidates) -> InstalledVersion | None:
        """Return this version's last race if it is still valid, which makes a rollback instant."""
        if self._pointer is None:
            return None
        for release in self._pointer.installed:
            if release.version != self._entry.version or not self._raced_alike(release):
                continue
            asked_again = release is self._pointer.active and self._entry.sequence > 0
            if asked_again and _is_doubtful(release.race):
                return None
            self._fetch(candidate.variant for candidate in release.race.usable)
            if not self._engine_still_works(release, lineup):
                return None
            return replace(release, catalog=self._entry.catalog or release.catalog)
        return None

    def _raced_alike(self, release: InstalledVersion) -> bool:
        return release.runtimes == self._runtimes and RacePolicy.of(release) == self._policy

    def _engine_still_works(self, release: InstalledVersion, lineup: Candidates) -> bool:
        """Rebuild the winner's engine if it is lost or damaged, and return whether it passes.

        Apps never compile. A damaged optimised graph is rebuilt in the same way.
        """
        winner = release.race.selected
        if winner is None:
            return False
        is_damaged = has_damaged_graph(self._store, self._manifest, winner)
        compiled = [
            each
            for each in lineup.entrants
            if each.ran_as(winner) and (each.backend.builds_engine or is_damaged)
        ]
        track = Racer(self._job, self._store, self._manifest, self._call_limit)
        return all(each.verdict == RaceVerdict.SELECTED for each in track.race(compiled).candidates)

    def _adapt_with_files_at_hand(self, lineup: Candidates) -> None:
        """After the runtimes change, race the stored files first: apps cannot wait for a host."""
        assert self._pointer is not None
        held = [each for each in self._pointer.installed if each.version == self._entry.version]
        if not held or held[0].runtimes in (self._runtimes, ""):
            return
        lacking = [
            entrant
            for entrant in lineup.entrants
            if not all(map(self._is_at_hand, lineup.needs([entrant])))
        ]
        if 0 < len(lacking) < len(lineup.entrants):
            release = self._race(lineup.without(lacking, "its file is not on the device yet"))
            self._switch(replace(release, runtimes=""))

    def _is_at_hand(self, variant: Variant) -> bool:
        return all(map(self._store.blobs.holds, variant.blobs))

    def _last_winner_alone(self, lineup: Candidates, active: Manifest) -> InstalledVersion | None:
        """Race only the last winner and its fallback, because new weights change no speed."""
        assert self._pointer is not None
        last, new = self._pointer.active, self._manifest
        winner = last.race.selected
        if (
            winner is None
            or last.version == self._entry.version
            or not self._raced_alike(last)
            or active.architecture != new.architecture
            or not _variant_names(new) <= _variant_names(active)
            or {RaceVerdict.FAILED, RaceVerdict.INACCURATE} & _device_verdicts(last.race)
        ):
            return None
        staying = _winner_and_fork_safe(lineup, last.race)
        others = [entrant for entrant in lineup.entrants if entrant not in staying]
        reason = f"the graph is unchanged, and {winner.variant} won the last race"
        try:
            release = self._race(lineup.without(others, reason).preferring(winner.fallback))
        except RejectedError:
            return None
        if not any(each.key == winner.key for each in release.race.passing):
            return None
        # The choice is still the last race's, and as rough as that was.
        return replace(release, race=replace(release.race, under_load=last.race.under_load))

    def _race(self, lineup: Candidates) -> InstalledVersion:
        reserves = lineup.reserves(self._manifest.target)
        raced = lineup.without(reserves, "it races only if the accelerator cannot run the model")
        results = self._fetch_and_race(raced)
        if reserves and (on_cpu := lineup.after_accelerators(results.candidates)):
            raced, results = on_cpu, self._fetch_and_race(on_cpu)
        candidates = (*results.candidates, *raced.absent)
        require = self._policy.require
        wanted = (require,) if require else self._manifest.accelerators
        unused = accelerator_unused(self._manifest, candidates, wanted, self._capabilities)
        race = Race(candidates, results.under_load, unused and one_line(unused))
        if race.selected is None:
            raise RejectedError(_why_none_passed(race, require), race)
        assert self._entry.version is not None
        installed = InstalledVersion(
            version=self._entry.version,
            race=race,
            example_shapes=results.example_shapes,
            runtimes=self._runtimes,
            catalog=self._entry.catalog,
        )
        return self._policy.applied_to(installed)

    def _fetch_and_race(self, lineup: Candidates) -> Results:
        if lineup.entrants:
            self._fetch(variant.name for variant in lineup.needs(lineup.entrants))
        racer = Racer(self._job, self._store, self._manifest, self._call_limit)
        return racer.race(lineup.entrants, partial(self._fallbacks, lineup))

    def _fallbacks(self, lineup: Candidates, variant: Variant) -> Iterator[CandidateSpec]:
        """Yield the variant's fallbacks, best first. Each later one is fetched only when needed."""
        best, *others = lineup.fallbacks[variant.name]
        yield best
        for entrant in others:
            try:
                self._fetch([entrant.variant.name])
            except RejectedError:  # No host offers it.
                continue
            yield entrant

    def _fetch(self, variants: Iterable[str]) -> None:
        files = [(name, blob) for name in variants for blob in self._manifest.variant(name).blobs]
        golden = self._manifest.golden
        holds = self._store.blobs.holds
        if all(holds(blob) for _, blob in files):  # Or else a host is needed anyway.
            golden = golden.as_held(holds)
        replayed = [("the golden inputs", blob) for blob in golden.replayed_blobs]
        self._fetcher.files([*replayed, *files])

    def _switch(self, release: InstalledVersion) -> None:
        self._job.say(f"switching to {short(release.version)}")
        undoes = self._entry.undoes
        self._store.switch(self._entry.model, release, undoes.version if undoes else None)


def _winner_and_fork_safe(lineup: Candidates, last: Race) -> list[CandidateSpec]:
    """The last winner and, if a forked app could not use it, the best that runs its file."""
    passed = [each for ran in last.passing for each in lineup.entrants if each.ran_as(ran)]
    if not passed or last.selected is None or not passed[0].ran_as(last.selected):
        return []
    winner = passed[0]
    if winner.backend.forks or not winner.backend.threaded:
        return [winner]
    same_file = (each for each in passed if each.variant.file == winner.variant.file)
    return [winner, *[each for each in same_file if each.backend.forks][:1]]


def _device_verdicts(race: Race) -> set[str]:
    return {candidate.verdict for candidate in race.candidates if candidate.runtime is not None}


def _is_doubtful(race: Race) -> bool:
    return race.under_load or RaceVerdict.FAILED in _device_verdicts(race)


def _variant_names(manifest: Manifest) -> set[str]:
    return {variant.name for variant in manifest.variants}


def _why_none_passed(race: Race, require: str | None) -> str:
    if require:
        return f"{require} is required, and cannot be used. {race.accelerator_unused}"
    first = race.candidates[0]
    return f"No variant passed on this device. {first.variant}: {first.reason}"
