"""Times every candidate at every thread count and batch size, each in a new process."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

from msgspec.structs import replace

from sdk.base.input_shapes import shapes_by_input
from sdk.base.process import Child
from sdk.base.progress import Progress
from sdk.base.text import one_line
from sdk.bench.conditions import with_conditions
from sdk.bench.probing import backends_to_list
from sdk.bench.results import BenchSweep, Timing, TimingState
from sdk.bench.stopwatch import check_threads
from sdk.bundle.manifest import Manifest
from sdk.errors import BusyError, EdgeError, InputError, UnavailableError
from sdk.hardware.capability import Capability
from sdk.hardware.cpus import allowed_cpus
from sdk.interface import TensorSpec, format_shape, shape_fits
from sdk.runtimes.backends import Backend, backends_for, find_backend
from sdk.runtimes.runner import RunnerConfig
from sdk.store.race_results import Race
from sdk.store.reader import Store

_WORKER = "sdk.bench.worker"


class BenchCandidate(NamedTuple):
    """A variant on a provider that works here."""

    variant: str
    runner_config: RunnerConfig
    deployed: bool = False
    # Known from the compiler, where the runtime cannot tell.
    graph_share: float | None = None

    def row(self, **fields: Any) -> Timing:
        config = self.runner_config
        return Timing(
            variant=self.variant, runtime=config.runtime, provider=config.provider, **fields
        )


def check_shapes(specs: Sequence[TensorSpec], sweep: BenchSweep) -> None:
    declared = {spec.name: spec for spec in specs}
    for name, shape in shapes_by_input(sweep.shapes, declared).items():
        if not shape_fits(shape, declared[name].shape):
            raise InputError(
                f"--shape {format_shape(shape)} does not fit input {declared[name]}. "
                "Change only the sizes that may vary."
            )


def split_backends(
    variant: str,
    backends: Sequence[Backend],
    capabilities: Sequence[Capability],
    expected: Sequence[str] = (),
    wide_integers: str | None = None,
) -> tuple[list[Backend], list[Timing]]:
    """Return the backends that work here, and a row for each expected one that does not."""
    working, absent = [], []
    if not backends:
        reason = "this edgeship has no runtime for it. Upgrade edgeship"
        absent.append(Timing(variant=variant, state=TimingState.UNAVAILABLE, reason=reason))
    for backend, capability in backends_to_list(backends, capabilities, expected):
        obstacle = backend.why_inexact(wide_integers) or backend.why_not_here(variant, capability)
        if capability.works and not obstacle:
            working.append(backend)
        else:
            row = Timing(variant=variant, runtime=backend.runtime, provider=backend.provider)
            reason = one_line(obstacle or capability.reason)
            absent.append(replace(row, state=TimingState.UNAVAILABLE, reason=reason))
    return working, absent


def candidates_of(
    manifest: Manifest, store: Store, capabilities: Sequence[Capability], race: Race | None = None
) -> tuple[list[BenchCandidate], list[Timing]]:
    """Return each variant on each working backend, and rows for those that cannot run here."""
    ranked = [(c.variant, c.runtime, c.provider, c.threads) for c in race.passing] if race else []
    candidates, absent = [], []
    for variant in manifest.variants:
        working, rows = split_backends(
            variant.name,
            backends_for(variant.name),
            capabilities,
            manifest.accelerators,
            manifest.wide_integers,
        )
        absent += rows
        for backend in working:
            key = (variant.name, backend.runtime, backend.provider)
            best = next((each for each in ranked if each[:3] == key), None)
            config = store.runner_config(manifest, *key, (best and best[3]) or allowed_cpus(), {})
            deployed = best is not None and best == ranked[0]
            candidates.append(BenchCandidate(variant.name, config, deployed, variant.mapped_share))
    absent += [
        Timing(variant=left.name, reason=one_line(f"not in the bundle ({left.reason})"))
        for left in manifest.left_out
    ]
    return candidates, absent


class Series:
    def __init__(
        self,
        sweep: BenchSweep,
        inputs: Path,
        progress: Progress,
        call_limit: float,
        spawn: Callable[[], Child] = Child,
        borrow: Callable[[], ContextManager[object]] = nullcontext,
    ) -> None:
        """`borrow` is a context that frees an accelerator which only one process can use."""
        self._sweep = sweep
        self._inputs = inputs
        self._progress = progress
        self._call_limit = call_limit
        self._spawn = spawn
        self._borrow = borrow

    def run(self, candidates: Sequence[BenchCandidate]) -> Iterator[Timing]:
        plan = [
            (candidate, threads, batch)
            for candidate in candidates
            for threads in self._thread_counts(candidate.runner_config)
            for batch in self._sweep.batches or (None,)
        ]
        for number, (candidate, threads, batch) in enumerate(plan, 1):
            config = candidate.runner_config
            self._progress(
                f"timing {candidate.variant} on {config.provider} ({number} of {len(plan)})"
            )
            deployed = candidate.deployed and threads == config.threads
            row = candidate.row(threads=threads, batch=batch, deployed=deployed)
            try:
                row = self._time(candidate, replace(config, threads=threads), row)
            except EdgeError as error:
                row = replace(row, state=_state_after(error), reason=one_line(error))
            yield row

    def _thread_counts(self, config: RunnerConfig) -> Sequence[int]:
        threaded = find_backend(config.runtime, config.provider).threaded
        return (threaded and self._sweep.threads) or (config.threads,)

    def _time(self, candidate: BenchCandidate, config: RunnerConfig, row: Timing) -> Timing:
        check_threads(config.threads)
        backend, seconds = find_backend(config.runtime, config.provider), self._sweep.seconds
        loading = (f"{_WORKER}:load", config, self._inputs, self._sweep, row)
        load_limit = backend.load_limit + self._call_limit
        if backend.builds_engine:  # A build must count in neither load time nor memory.
            with self._spawn() as builder:
                builder.call(*loading, timeout=load_limit, progress=self._progress)
        with self._borrow() if backend.exclusive else nullcontext(), self._spawn() as child:
            loaded = child.call(*loading, timeout=load_limit)
            limit = 2 * (seconds + self._call_limit)
            row = with_conditions(
                lambda: child.call(f"{_WORKER}:measure", loaded, seconds, timeout=limit), seconds
            )
            share = candidate.graph_share or child.call(
                f"{_WORKER}:graph_share", timeout=load_limit
            )
        if share == 0:
            raise UnavailableError(
                f"{config.provider} took none of the graph; the CPU would run it"
            )
        return replace(row, graph_share=share and round(share, 3))


def _state_after(error: EdgeError) -> str:
    if isinstance(error, InputError):
        return TimingState.SKIPPED
    return (
        TimingState.UNAVAILABLE
        if isinstance(error, (UnavailableError, BusyError))
        else TimingState.FAILED
    )
