"""The race's child processes. Candidates that differ only in their threads share one."""

from __future__ import annotations

import contextlib
from typing import Any

from msgspec.structs import replace

from agent.job import Job
from sdk.base.process import Child, again_if_killed
from sdk.bench.candidates import CandidateSpec
from sdk.bundle.manifest import Manifest
from sdk.errors import EdgeError
from sdk.store.reader import ExampleShapes, Store

_WORKER = "agent.race.worker"
# A candidate that is too slow to answer every golden input in this time is judged on fewer.
_REPLAY_SECONDS = 20.0


class RaceWorkers:
    def __init__(self, job: Job, store: Store, manifest: Manifest, call_limit: float) -> None:
        self.example_shapes: ExampleShapes = {}
        self.timed_on: str | None = None
        self._job = job
        self._store = store
        self._manifest = manifest
        self._call_limit = call_limit
        self._children: dict[object, Child] = {}
        self._loaded: dict[CandidateSpec, Child] = {}

    def __contains__(self, spec: CandidateSpec) -> bool:
        return spec in self._loaded

    def call(self, spec: CandidateSpec, function: str, *arguments: Any, limit: float = 0) -> Any:
        """Call into the candidate's process, loading the candidate first if necessary."""

        def attempt() -> Any:
            if spec not in self or not self._loaded[spec].alive:
                self._load(spec)
            return self._call(spec, function, *arguments, limit=limit or self._call_limit)

        return again_if_killed(attempt)

    def unload(self, spec: CandidateSpec, coming: CandidateSpec | None = None) -> None:
        """Unload a candidate, and end its process unless a loaded or `coming` one shares it."""
        child = self._loaded.get(spec)
        if child is None:
            return
        others = [each for each in (*self._loaded, coming) if each and each != spec]
        if child.alive and _process_key(spec) in map(_process_key, others):
            with contextlib.suppress(EdgeError):
                self._call(spec, "unload", limit=self._call_limit)
        else:
            child.close()
        del self._loaded[spec]

    def unload_all_but(self, staying: CandidateSpec) -> None:
        for spec in [each for each in self._loaded if each != staying]:
            self.unload(spec)

    def close(self) -> None:
        for child in self._children.values():
            child.close()

    def _load(self, spec: CandidateSpec) -> None:
        variant, backend, threads = spec
        child = self._children.get(_process_key(spec))
        if child is None or not child.alive:
            child = self._children[_process_key(spec)] = self._job.spawn()
        self._loaded[spec] = child
        config = self._store.runner_config(
            self._manifest,
            variant.name,
            backend.runtime,
            backend.provider,
            threads,
            _frame_extremes(self._manifest),
        )
        golden = self._manifest.golden.as_held(self._store.blobs.holds)
        files = map(self._store.blobs.path, golden.replayed_blobs)
        seconds = min(_REPLAY_SECONDS, self._call_limit / 4)
        config = replace(config, may_compile=True, holds_noise=self._manifest.draws_noise)
        arguments = (config, variant, golden, *files, seconds)
        loaded = self._call(spec, "load", *arguments, limit=backend.load_limit)
        self.example_shapes, self.timed_on = loaded

    def _call(self, spec: CandidateSpec, function: str, *arguments: Any, limit: float) -> Any:
        child, name = self._loaded[spec], f"{_WORKER}:{function}"
        return self._job.call(child, name, spec.threads, *arguments, timeout=limit)


def _frame_extremes(manifest: Manifest) -> ExampleShapes:
    """The least and greatest shapes of a prepared frame. An engine takes only what it was shown."""
    preparation = manifest.interface.preparation
    if preparation is None or not preparation.free or "tensorrt" not in manifest.accelerators:
        return {}
    (spec,) = (each for each in manifest.interface.inputs if each.name == preparation.input)
    least = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
    least[preparation.height_axis : preparation.height_axis + 2] = (
        preparation.height,
        preparation.width,
    )
    most = tuple(least)
    for axis, size, _ in preparation.free_axes:
        least[axis] = size
    return {spec.name: (tuple(least), most)}


def _process_key(spec: CandidateSpec) -> object:
    return spec.variant.name, spec.backend
