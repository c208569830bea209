"""Holds the race: each entrant in a child process, checked first, then timed in turns."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Callable, Iterable, NamedTuple

from msgspec.structs import replace

from agent.errors import PostponedError
from agent.job import Job
from agent.race import ranking
from agent.race.candidates import CandidateSpec
from agent.race.ranking import Timed
from agent.race.workers import RaceWorkers
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, Variant
from sdk.errors import BusyError, ChildError, EdgeError, UnavailableError
from sdk.hardware.load import LoadMeter, available_memory
from sdk.limits import MIB
from sdk.store.race_results import Candidate, RaceVerdict
from sdk.store.reader import ExampleShapes, Store

_ROUND_SECONDS = 0.05
_MOST_FINALISTS = 4
# An optimised graph is a convenience: it never takes the room for the next version.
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
        self._lanes = RaceWorkers(job, store, manifest, call_limit)
        # Why each fallback that was tried is wrong; None for one that is right.
        self._tried: dict[Fallback, str | None] = {}
        # By guarded variant.
        self._fallbacks: dict[str, Fallback] = {}

    def race(
        self,
        entrants: list[CandidateSpec],
        fallbacks: Callable[[Variant], Iterable[CandidateSpec]] | None = None,
    ) -> Results:
        """A guarded variant passes only with one of its `fallbacks`, where those are given."""
        try:
            for number, entrant in enumerate(entrants, 1):
                self._job.say(f"checking {entrant} ({number} of {len(entrants)})")
                self._keep_finalists(room_for=entrant)
                if entrant.backend.exclusive:
                    self._race_alone(entrant)
                else:
                    self._qualify(entrant)
            if fallbacks is not None:
                self._find_fallbacks(fallbacks)
            self._keep_finalists()
            while finalists := ranking.undecided(self._finalists()):
                self._job.say(f"timing {len(finalists)} of {len(entrants)} candidates")
                for timed in finalists:
                    self._time_round(timed)
            while self._timed and not self._settle(ranking.choose(self._timed)):
                pass
        finally:
            self._lanes.close()
        # A lone entrant won nothing that load could have changed.
        under_load = self._meter.under_load and len(self._timed) > 1
        passing = [
            replace(each, fallback=self._fallbacks.get(each.variant), timed_on=self._lanes.timed_on)
            for each in ranking.ranked(self._timed)
        ]
        return Results([*passing, *self._lost], under_load, self._lanes.example_shapes)

    def _find_fallbacks(self, offered: Callable[[Variant], Iterable[CandidateSpec]]) -> None:
        variants = {timed.entrant.variant.name: timed.entrant.variant for timed in self._timed}
        for variant in (each for each in variants.values() if each.guard):
            faults = []
            for entrant in offered(variant):
                fallback = entrant.as_fallback
                if fallback not in self._tried:
                    self._tried[fallback] = self._fault_of(entrant)
                if self._tried[fallback] is None:
                    self._fallbacks[variant.name] = fallback
                    break
                faults.append(f"{fallback.variant}: {self._tried[fallback]}")
            else:
                reason = f"it needs a float fallback, and none works here. {'; '.join(faults)}"
                for timed in [each for each in self._timed if each.entrant.variant is variant]:
                    self._timed.remove(timed)
                    self._lose(timed.entrant, timed.entrant.candidate(RaceVerdict.FAILED, reason))

    def _fault_of(self, fallback: CandidateSpec) -> str | None:
        """It is checked as a candidate is, unless it has passed as one. It is not timed."""
        if any(timed.entrant[:2] == fallback[:2] for timed in self._timed):
            return None
        self._job.say(f"checking the fallback {fallback.variant.name}")
        self._keep_finalists(room_for=fallback)
        try:
            return self._check(fallback)[1]
        except EdgeError as error:
            return str(error)
        finally:
            self._lanes.unload(fallback)

    def _race_alone(self, entrant: CandidateSpec) -> None:
        """Apps wait while it has their accelerator, so it does not stay for the turns."""
        with self._job.accelerator_lent():
            self._qualify(entrant)
            if entrant in self._lanes:
                self._finish_early(self._timed[-1])

    def _qualify(self, entrant: CandidateSpec) -> None:
        variant, backend, _ = entrant
        try:
            snr_db, wrong, share = self._check(entrant)
        except EdgeError as error:
            self._lose_to(error, entrant)
            return
        if variant.mapped_operators and backend.provider != "cpu":
            share = variant.mapped_share
        if wrong:
            self._lose(
                entrant, entrant.candidate(RaceVerdict.INACCURATE, wrong, snr_db=round(snr_db, 1))
            )
        elif entrant.stayed_in_fp32(snr_db):
            reason = f"{backend.runtime} computes this model in fp32 when it is asked for fp16"
            self._lose(entrant, entrant.candidate(RaceVerdict.UNAVAILABLE, reason))
        elif share == 0:
            reason = f"{backend.provider} took none of the graph, so it would run on the CPU"
            self._lose(entrant, entrant.candidate(RaceVerdict.UNAVAILABLE, reason, graph_share=0))
        else:
            self._timed.append(Timed(entrant, snr_db, share and round(share, 3), [], [], []))
            self._time_round(self._timed[-1])

    def _check(self, entrant: CandidateSpec) -> tuple[float, str | None, float | None]:
        try:
            return self._lanes.call(entrant, "check")  # type: ignore[no-any-return]
        except BusyError:
            if entrant.backend.exclusive or not self._finalists():
                raise
        # The finalists may be what fills the GPU, and they would again in every later race.
        self._lanes.unload(entrant)
        for timed in self._finalists():
            self._finish_early(timed)
        return self._check(entrant)

    def _settle(self, winner: Timed) -> bool:
        """Have it keep its optimised graph. Whether it is still the winner after that."""
        entrant = winner.entrant
        variant, backend, _ = entrant
        if not backend.keeps:
            return True
        self._job.say(f"preparing {entrant} for a quick start")
        self._lanes.unload_all_but(entrant)
        has_room = shutil.disk_usage(self._store.root).free > 4 * variant.size + _SPARE_DISK
        settle = partial(self._lanes.call, entrant, "settle", limit=3 * backend.load_limit)
        try:
            try:
                wrong = settle(has_room)
            except ChildError:  # Keeping takes more memory than running, and is not needed.
                self._lanes.unload(entrant)
                wrong = settle(False)
        except EdgeError as error:
            self._lose_to(error, entrant)
        else:
            if wrong is None:
                return True
            self._lose(entrant, entrant.candidate(RaceVerdict.INACCURATE, wrong))
        self._timed.remove(winner)
        return False

    def _time_round(self, timed: Timed) -> None:
        self._meter.start_round()
        try:
            median_ms, quickest_ms, cost_ms, cpu_seconds = self._lanes.call(
                timed.entrant, "time_round", _ROUND_SECONDS
            )
        except EdgeError as error:
            self._timed.remove(timed)
            self._lose_to(error, timed.entrant)
            return
        self._meter.end_round(cpu_seconds)
        timed.medians.append(median_ms)
        timed.quickest.append(quickest_ms)
        timed.costs.append(cost_ms)

    def _finalists(self) -> list[Timed]:
        return [timed for timed in self._timed if timed.entrant in self._lanes]

    def _keep_finalists(self, room_for: CandidateSpec | None = None) -> None:
        """Unload those that cannot win, and more if the next entrant needs the memory."""
        finalists = self._finalists()
        keep = ranking.contenders(finalists)[:_MOST_FINALISTS]
        for timed in finalists:
            if timed not in keep:
                self._lanes.unload(timed.entrant, coming=room_for)
        while room_for and keep and available_memory() < 3 * room_for.variant.size + 256 * MIB:
            self._finish_early(keep.pop())

    def _finish_early(self, timed: Timed) -> None:
        """It leaves the turns, so it gets its rounds now."""
        while timed.entrant in self._lanes and len(timed.medians) < ranking.FEWEST_ROUNDS:
            self._time_round(timed)
        self._lanes.unload(timed.entrant)

    def _lose_to(self, error: EdgeError, entrant: CandidateSpec) -> None:
        if isinstance(error, BusyError):
            raise PostponedError(f"{entrant.backend.provider} is busy: {error}") from error
        verdict = (
            RaceVerdict.UNAVAILABLE if isinstance(error, UnavailableError) else RaceVerdict.FAILED
        )
        self._lose(entrant, entrant.candidate(verdict, error))

    def _lose(self, entrant: CandidateSpec, candidate: Candidate) -> None:
        self._lanes.unload(entrant)
        self._lost.append(candidate)
