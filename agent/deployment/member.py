"""Gets one member of a release ready on this device: fetches what it lacks, and races it."""

from __future__ import annotations

from functools import partial
from typing import Iterable, Iterator, NamedTuple

from msgspec.structs import replace

from agent.deployment.integrity import has_damaged_graph
from agent.errors import PostponedError, RejectedError
from agent.job import Job
from agent.race.probe import fingerprint, race_stamp
from agent.race.racer import Racer, Results
from agent.race.ranking import accelerator_unused
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from sdk.base.text import one_line
from sdk.bench.candidates import Candidates, CandidateSpec, device_verdicts, list_candidates
from sdk.bundle.manifest import Manifest, Variant
from sdk.bundle.release import Member
from sdk.hardware.capability import Capability
from sdk.hardware.cpus import allowed_cpus
from sdk.store.policy import RacePolicy
from sdk.store.race_results import Race, RaceVerdict
from sdk.store.reader import InstalledVersion


class Worksite(NamedTuple):
    """What the members of one entry share."""

    job: Job
    store: StoreWriter
    fetcher: Fetcher
    policy: RacePolicy
    capabilities: tuple[Capability, ...]
    call_limit: float


class MemberInstaller:
    """Changes no pointer. Each way of installing returns what a pointer would hold."""

    def __init__(self, site: Worksite, member: Member) -> None:
        self._job, self._store, self._fetcher, self._policy = site[:4]
        self._capabilities, self._call_limit = site.capabilities, site.call_limit
        self._version, self._manifest = member.version, member.manifest
        self._runtimes = race_stamp(fingerprint(site.capabilities), self._manifest)
        cores = min(allowed_cpus(), site.policy.max_threads or allowed_cpus())
        self._eligible = list_candidates(
            self._manifest, site.capabilities, site.policy.require, cores
        )

    def can_keep(self, earlier: InstalledVersion) -> bool:
        """Whether `earlier` is a race of this very member that is still valid."""
        return earlier.version == self._version and self._raced_alike(earlier)

    def keep(self, earlier: InstalledVersion, *, serves: bool) -> InstalledVersion | None:
        """Make an earlier race's files whole, and return it, or None if its winner fails now.

        The engine of a member that `serves` already is not tried again.
        """
        self._fetch(candidate.variant for candidate in earlier.race.usable)
        return earlier if self._engine_still_works(earlier, serves) else None

    def wait_if_busy(self) -> None:
        if (busy := self._eligible.busy) is not None:
            raise PostponedError(f"{busy.provider} is busy: {busy.reason}")

    def must_adapt(self, earlier: InstalledVersion) -> bool:
        """Whether the runtimes have changed, and only some of their files are on the device."""
        has_changed = earlier.runtimes not in (self._runtimes, "")
        return has_changed and 0 < len(self._lacking()) < len(self._eligible.specs)

    def race_files_at_hand(self) -> InstalledVersion:
        at_hand = self._eligible.without(self._lacking(), "its file is not on the device yet")
        return replace(self._race(at_hand), runtimes="")

    def race(
        self, last: InstalledVersion | None, last_manifest: Manifest | None
    ) -> InstalledVersion:
        """Race the member. `last` is the one that it replaces, if there is one."""
        shortened = last and last_manifest and self._last_winner_alone(last, last_manifest)
        return shortened or self._race(self._eligible)

    def _raced_alike(self, installed: InstalledVersion) -> bool:
        return installed.runtimes == self._runtimes and RacePolicy.of(installed) == self._policy

    def _engine_still_works(self, installed: InstalledVersion, serves: bool) -> bool:
        """Rebuild the winner's engine if it is lost or damaged, and return whether it passes.

        Apps never compile. A damaged optimised graph is rebuilt in the same way.
        """
        winner = installed.race.selected
        if winner is None:
            return False
        is_damaged = has_damaged_graph(self._store, self._manifest, winner)
        compiled = [
            each
            for each in self._eligible.specs
            if each.ran_as(winner) and (is_damaged or (each.backend.builds_engine and not serves))
        ]
        if not compiled:
            return True
        racer = Racer(self._job, self._store, self._manifest, self._call_limit)
        return all(each.verdict == RaceVerdict.SELECTED for each in racer.race(compiled).candidates)

    def _lacking(self) -> list[CandidateSpec]:
        needs = self._eligible.needs
        return [it for it in self._eligible.specs if not all(map(self._is_at_hand, needs([it])))]

    def _is_at_hand(self, variant: Variant) -> bool:
        return all(map(self._store.blobs.holds, variant.blobs))

    def _last_winner_alone(
        self, last: InstalledVersion, active: Manifest
    ) -> InstalledVersion | None:
        """Race only the last winner and its fallback, because new weights change no speed."""
        winner = last.race.selected
        if winner is None or last.version == self._version or not self._raced_alike(last):
            return None
        if (shortened := self._eligible.after_retrain(last.race, active, self._manifest)) is None:
            return None
        try:
            installed = self._race(shortened)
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
        installed = InstalledVersion(
            version=self._version,
            race=race,
            example_shapes=results.example_shapes,
            runtimes=self._runtimes,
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


def is_doubtful(race: Race) -> bool:
    """Whether a race is worth repeating when its version is deployed again."""
    return race.under_load or RaceVerdict.FAILED in device_verdicts(race)


def _why_none_passed(race: Race, require: str | None) -> str:
    if require:
        return f"{require} is required, and cannot be used. {race.accelerator_unused}"
    first = race.candidates[0]
    return f"No variant passed on this device. {first.variant}: {first.reason}"
