"""Runs the race: checks each candidate in a child process, and then times them in rounds."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Callable, Iterable, NamedTuple

from msgspec.structs import replace

from agent.errors import PostponedError
from agent.job import Job
from agent.race import ranking
from agent.race.ranking import Timed
from agent.race.workers import RaceWorkers
from sdk.base.process import DiskFullError
from sdk.bench.candidates import CandidateSpec
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, Variant
from sdk.errors import BusyError, ChildError, EdgeError, UnavailableError
from sdk.hardware.load import LoadMeter, available_memory
from sdk.limits import MIB
from sdk.store.race_results import Candidate, RaceVerdict
from sdk.store.reader import ExampleShapes, Store

_ROUND_SECONDS = 0.05
_MOST_FINALISTS = 4
# An optimised graph is optional, so it must not take the disk space for the next version.
_SPARE_DISK = 256 * MIB


class Results(NamedTuple):
    candidates: list[Candidate]
    under_load: bool
    example_shapes: ExampleShapes


class Racer:
    def __init__(self, job: Job, store: Store, manifest: Manifest, call_limit: float) -> None:
        self._job = job
        self._store = store
        self._meter = LoadMeter()
        self._timed: list[Timed] = []
        self._lost: list[Candidate] = []
        self._workers = RaceWorkers(job, store, manifest, call_limit)
        # Why each fallback that was tried is wrong; None for one that is right.
        self._tried: dict[Fallback, str | None] = {}
        # By guarded variant.
        self._fallbacks: dict[str, Fallback] = {}

    def race(
        self,
        specs: list[CandidateSpec],
        fallbacks: Callable[[Variant], Iterable[CandidateSpec]] | None = None,
    ) -> Results:
        """A guarded variant passes only with one of its `fallbacks`, where those are given."""
        try:
            for number, spec in enumerate(specs, 1):
                self._job.say(f"checking {spec} ({number} of {len(specs)})")
                self._keep_finalists(upcoming=spec)
                if spec.backend.exclusive:
                    self._race_alone(spec)
                else:
                    self._qualify(spec)
            if fallbacks is not None:
                self._find_fallbacks(fallbacks)
            self._keep_finalists()
            while finalists := ranking.undecided(self._finalists()):
                self._job.say(f"timing {len(finalists)} of {len(specs)} candidates")
                for timed in finalists:
                    self._time_round(timed)
            while self._timed and not self._finalize(ranking.choose(self._timed)):
                pass
        finally:
            self._workers.close()
        # With a single candidate, load cannot have changed the winner.
        under_load = self._meter.under_load and len(self._timed) > 1
        passing = [
            replace(
                each, fallback=self._fallbacks.get(each.variant), timed_on=self._workers.timed_on
            )
            for each in ranking.ranked(self._timed)
        ]
        return Results([*passing, *self._lost], under_load, self._workers.example_shapes)

    def _find_fallbacks(self, offered: Callable[[Variant], Iterable[CandidateSpec]]) -> None:
        variants = {timed.spec.variant.name: timed.spec.variant for timed in self._timed}
        for variant in (each for each in variants.values() if each.guard):
            faults = []
            for spec in offered(variant):
                fallback = spec.as_fallback
                if fallback not in self._tried:
                    self._tried[fallback] = self._fault_of(spec)
                if self._tried[fallback] is None:
                    self._fallbacks[variant.name] = fallback
                    break
                faults.append(f"{fallback.variant}: {self._tried[fallback]}")
            else:
                reason = f"it needs a float fallback, and none works here. {'; '.join(faults)}"
                for timed in [each for each in self._timed if each.spec.variant is variant]:
                    self._timed.remove(timed)
                    self._lose(timed.spec, timed.spec.candidate(RaceVerdict.FAILED, reason))

    def _fault_of(self, fallback: CandidateSpec) -> str | None:
        """Check a fallback without timing it, and return why it is wrong, or None."""
        if any(timed.spec[:2] == fallback[:2] for timed in self._timed):
            return None
        self._job.say(f"checking the fallback {fallback.variant.name}")
        self._keep_finalists(upcoming=fallback)
        try:
            return self._check(fallback)[1]
        except EdgeError as error:
            return str(error)
        finally:
            self._workers.unload(fallback)

    def _race_alone(self, spec: CandidateSpec) -> None:
        """Race a candidate in one go, because apps wait while it holds their accelerator."""
        with self._job.accelerator_lent():
            self._qualify(spec)
            if spec in self._workers:
                self._finish_early(self._timed[-1])

    def _qualify(self, spec: CandidateSpec) -> None:
        variant, backend, _ = spec
        try:
            snr_db, wrong, share = self._check(spec)
        except EdgeError as error:
            self._lose_to(error, spec)
            return
        if variant.mapped_operators and backend.provider != "cpu":
            share = variant.mapped_share
        if wrong:
            self._lose(spec, spec.candidate(RaceVerdict.INACCURATE, wrong, snr_db=round(snr_db, 1)))
        elif spec.stayed_in_fp32(snr_db):
            reason = f"{backend.runtime} computes this model in fp32 when it is asked for fp16"
            self._lose(spec, spec.candidate(RaceVerdict.UNAVAILABLE, reason))
        elif share == 0:
            reason = f"{backend.provider} took none of the graph, so it would run on the CPU"
            self._lose(spec, spec.candidate(RaceVerdict.UNAVAILABLE, reason, graph_share=0))
        else:
            self._timed.append(Timed(spec, snr_db, share and round(share, 3), [], [], []))
            self._time_round(self._timed[-1])

    def _check(self, spec: CandidateSpec) -> tuple[float, str | None, float | None]:
        try:
            return self._workers.call(spec, "check")  # type: ignore[no-any-return]
        except BusyError:
            if spec.backend.exclusive or not self._finalists():
                raise
        # The finalists may be what fills the GPU, and they would again in every later race.
        self._workers.unload(spec)
        for timed in self._finalists():
            self._finish_early(timed)
        return self._check(spec)

    def _finalize(self, winner: Timed) -> bool:
        """Cache the winner's optimised graph, and return whether it still passes."""
        spec = winner.spec
        variant, backend, _ = spec
        if not backend.caches_graph:
            return True
        self._job.say(f"preparing {spec} for a quick start")
        self._workers.unload_all_but(spec)
        has_space = shutil.disk_usage(self._store.root).free > 4 * variant.size + _SPARE_DISK
        finalize = partial(self._workers.call, spec, "finalize", limit=3 * backend.load_limit)
        try:
            try:
                wrong = finalize(has_space)
            except ChildError:  # Caching takes more memory than running, and is optional.
                self._workers.unload(spec)
                wrong = finalize(False)
        except EdgeError as error:
            self._lose_to(error, spec)
        else:
            if wrong is None:
                return True
            self._lose(spec, spec.candidate(RaceVerdict.INACCURATE, wrong))
        self._timed.remove(winner)
        return False

    def _time_round(self, timed: Timed) -> None:
        self._meter.start_round()
        try:
            median_ms, quickest_ms, cost_ms, cpu_seconds = self._workers.call(
                timed.spec, "time_round", _ROUND_SECONDS
            )
        except EdgeError as error:
            self._timed.remove(timed)
            self._lose_to(error, timed.spec)
            return
        self._meter.end_round(cpu_seconds)
        timed.medians.append(median_ms)
        timed.quickest.append(quickest_ms)
        timed.costs.append(cost_ms)

    def _finalists(self) -> list[Timed]:
        return [timed for timed in self._timed if timed.spec in self._workers]

    def _keep_finalists(self, upcoming: CandidateSpec | None = None) -> None:
        """Unload those that cannot win, and more if the next candidate needs the memory."""
        finalists = self._finalists()
        keep = ranking.contenders(finalists)[:_MOST_FINALISTS]
        for timed in finalists:
            if timed not in keep:
                self._workers.unload(timed.spec, coming=upcoming)
        while upcoming and keep and available_memory() < 3 * upcoming.variant.size + 256 * MIB:
            self._finish_early(keep.pop())

    def _finish_early(self, timed: Timed) -> None:
        """Time a candidate's remaining rounds now, and unload it."""
        while timed.spec in self._workers and len(timed.medians) < ranking.FEWEST_ROUNDS:
            self._time_round(timed)
        self._workers.unload(timed.spec)

    def _lose_to(self, error: EdgeError, spec: CandidateSpec) -> None:
        if isinstance(error, BusyError):
            raise PostponedError(f"{spec.backend.provider} is busy: {error}") from error
        if isinstance(error, DiskFullError):
            raise PostponedError(
                f"The disk is too full to race {spec}. Free some space."
            ) from error
        verdict = (
            RaceVerdict.UNAVAILABLE if isinstance(error, UnavailableError) else RaceVerdict.FAILED
        )
        self._lose(spec, spec.candidate(verdict, error))

    def _lose(self, spec: CandidateSpec, candidate: Candidate) -> None:
        self._workers.unload(spec)
        self._lost.append(candidate)
