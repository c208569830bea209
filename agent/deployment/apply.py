"""Carries out one entry: verify, fetch what is lacking, race, switch."""

from __future__ import annotations

from functools import partial
from typing import Iterable, Iterator

from msgspec.structs import replace

from agent.deployment.integrity import has_damaged_graph
from agent.errors import PostponedError, RejectedError
from agent.job import Job
from agent.race.candidates import Candidates, CandidateSpec, list_candidates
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
        eligible = list_candidates(self._manifest, self._capabilities, self._policy.require, cores)
        installed = self._earlier_result(eligible)
        if installed is None and eligible.busy is not None:
            raise PostponedError(f"{eligible.busy.provider} is busy: {eligible.busy.reason}")
        if installed is None and active is not None:
            self._adapt_with_files_at_hand(eligible)
            installed = self._last_winner_alone(eligible, active)
        self._switch(installed or self._race(eligible))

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

    def _earlier_result(self, eligible: Candidates) -> InstalledVersion | None:
        """Return this version's last race if it is still valid, which makes a rollback instant."""
        if self._pointer is None:
            return None
        for installed in self._pointer.installed:
            if installed.version != self._entry.version or not self._raced_alike(installed):
                continue
            asked_again = installed is self._pointer.active and self._entry.sequence > 0
            if asked_again and _is_doubtful(installed.race):
                return None
            self._fetch(candidate.variant for candidate in installed.race.usable)
            if not self._engine_still_works(installed, eligible):
                return None
            return replace(installed, catalog=self._entry.catalog or installed.catalog)
        return None

    def _raced_alike(self, installed: InstalledVersion) -> bool:
        return installed.runtimes == self._runtimes and RacePolicy.of(installed) == self._policy

    def _engine_still_works(self, installed: InstalledVersion, eligible: Candidates) -> bool:
        """Rebuild the winner's engine if it is lost or damaged, and return whether it passes.

        Apps never compile. A damaged optimised graph is rebuilt in the same way.
        """
        winner = installed.race.selected
        if winner is None:
            return False
        is_damaged = has_damaged_graph(self._store, self._manifest, winner)
        compiled = [
            each
            for each in eligible.specs
            if each.ran_as(winner) and (each.backend.builds_engine or is_damaged)
        ]
        racer = Racer(self._job, self._store, self._manifest, self._call_limit)
        return all(each.verdict == RaceVerdict.SELECTED for each in racer.race(compiled).candidates)

    def _adapt_with_files_at_hand(self, eligible: Candidates) -> None:
        """After the runtimes change, race the stored files first: apps cannot wait for a host."""
        assert self._pointer is not None
        held = [each for each in self._pointer.installed if each.version == self._entry.version]
        if not held or held[0].runtimes in (self._runtimes, ""):
            return
        lacking = [
            spec
            for spec in eligible.specs
            if not all(map(self._is_at_hand, eligible.needs([spec])))
        ]
        if 0 < len(lacking) < len(eligible.specs):
            installed = self._race(eligible.without(lacking, "its file is not on the device yet"))
            self._switch(replace(installed, runtimes=""))

    def _is_at_hand(self, variant: Variant) -> bool:
        return all(map(self._store.blobs.holds, variant.blobs))

    def _last_winner_alone(self, eligible: Candidates, active: Manifest) -> InstalledVersion | None:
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
        staying = _winner_and_fork_safe(eligible, last.race)
        others = [spec for spec in eligible.specs if spec not in staying]
        reason = f"the graph is unchanged, and {winner.variant} won the last race"
        try:
            installed = self._race(eligible.without(others, reason).preferring(winner.fallback))
        except RejectedError:
            return None
        if not any(each.key == winner.key for each in installed.race.passing):
            return None
        # The choice is still the last race's, and as rough as that was.
        return replace(installed, race=replace(installed.race, under_load=last.race.under_load))

    def _race(self, eligible: Candidates) -> InstalledVersion:
        reserves = eligible.reserves(self._manifest.target)
        raced = eligible.without(reserves, "it races only if the accelerator cannot run the model")
        results = self._fetch_and_race(raced)
        if reserves and (on_cpu := eligible.after_accelerators(results.candidates)):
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

    def _fetch_and_race(self, eligible: Candidates) -> Results:
        if eligible.specs:
            self._fetch(variant.name for variant in eligible.needs(eligible.specs))
        racer = Racer(self._job, self._store, self._manifest, self._call_limit)
        return racer.race(eligible.specs, partial(self._fallbacks, eligible))

    def _fallbacks(self, eligible: Candidates, variant: Variant) -> Iterator[CandidateSpec]:
        """Yield the variant's fallbacks, best first. Each later one is fetched only when needed."""
        best, *others = eligible.fallbacks[variant.name]
        yield best
        for spec in others:
            try:
                self._fetch([spec.variant.name])
            except RejectedError:  # No host offers it.
                continue
            yield spec

    def _fetch(self, variants: Iterable[str]) -> None:
        files = [(name, blob) for name in variants for blob in self._manifest.variant(name).blobs]
        golden = self._manifest.golden
        holds = self._store.blobs.holds
        if all(holds(blob) for _, blob in files):  # Or else a host is needed anyway.
            golden = golden.as_held(holds)
        replayed = [("the golden inputs", blob) for blob in golden.replayed_blobs]
        self._fetcher.files([*replayed, *files])

    def _switch(self, installed: InstalledVersion) -> None:
        self._job.say(f"switching to {short(installed.version)}")
        undoes = self._entry.undoes
        self._store.switch(self._entry.model, installed, undoes.version if undoes else None)


def _winner_and_fork_safe(eligible: Candidates, last: Race) -> list[CandidateSpec]:
    """The last winner and, if a forked app could not use it, the best that runs its file."""
    passed = [each for ran in last.passing for each in eligible.specs if each.ran_as(ran)]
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
