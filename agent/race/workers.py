"""The race's child processes. Entrants that differ only in their threads share one."""

from __future__ import annotations

import contextlib
from typing import Any

from msgspec.structs import replace

from agent.job import Job
from agent.race.candidates import CandidateSpec
from sdk.base.process import Child
from sdk.bundle.manifest import Manifest
from sdk.errors import EdgeError
from sdk.store.reader import ExampleShapes, Store

_LANE = "agent.race.worker"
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

    def __contains__(self, entrant: CandidateSpec) -> bool:
        return entrant in self._loaded

    def call(self, entrant: CandidateSpec, function: str, *arguments: Any, limit: float = 0) -> Any:
        """Call into the entrant's lane. It is loaded first if need be, as after a crash."""
        if entrant not in self or not self._loaded[entrant].alive:
            self._load(entrant)
        return self._call(entrant, function, *arguments, limit=limit or self._call_limit)

    def unload(self, entrant: CandidateSpec, coming: CandidateSpec | None = None) -> None:
        """Its process ends too, unless one that is loaded, or is `coming`, needs it."""
        child = self._loaded.get(entrant)
        if child is None:
            return
        others = [each for each in (*self._loaded, coming) if each and each != entrant]
        if child.alive and _form(entrant) in map(_form, others):
            with contextlib.suppress(EdgeError):
                self._call(entrant, "unload", limit=self._call_limit)
        else:
            child.close()
        del self._loaded[entrant]

    def unload_all_but(self, staying: CandidateSpec) -> None:
        for entrant in [each for each in self._loaded if each != staying]:
            self.unload(entrant)

    def close(self) -> None:
        for child in self._children.values():
            child.close()

    def _load(self, entrant: CandidateSpec) -> None:
        variant, backend, threads = entrant
        child = self._children.get(_form(entrant))
        if child is None or not child.alive:
            child = self._children[_form(entrant)] = self._job.spawn()
        self._loaded[entrant] = child
        launch = self._store.launch(
            self._manifest, variant.name, backend.runtime, backend.provider, threads, {}
        )
        golden = self._manifest.golden.as_held(self._store.blobs.holds)
        files = map(self._store.blobs.path, golden.replayed_blobs)
        seconds = min(_REPLAY_SECONDS, self._call_limit / 4)
        launch = replace(launch, may_compile=True, holds_noise=self._manifest.draws_noise)
        arguments = (launch, variant, golden, *files, seconds)
        loaded = self._call(entrant, "load", *arguments, limit=backend.load_limit)
        self.example_shapes, self.timed_on = loaded

    def _call(self, entrant: CandidateSpec, function: str, *arguments: Any, limit: float) -> Any:
        child, name = self._loaded[entrant], f"{_LANE}:{function}"
        return self._job.call(child, name, entrant.threads, *arguments, timeout=limit)


def _form(entrant: CandidateSpec) -> object:
    return entrant.variant.name, entrant.backend
