"""Checks that each active version's files are intact, and that its race is still valid."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path

from agent.job import Job
from agent.race.probe import race_stamp
from agent.state.store_writer import StoreWriter
from sdk.bundle.manifest import Manifest, short
from sdk.errors import BundleError
from sdk.runtimes import compile_cache
from sdk.runtimes.backends import find_backend
from sdk.store.damage import LOST_POINTER, find_damage
from sdk.store.race_results import Candidate
from sdk.store.reader import Store, read_pointer

log = logging.getLogger("edgeship")
# Flash can rot without touching a file's dates, so everything is hashed now and then.
_FULL_CHECK_SECONDS = 12 * 3600


class IntegrityCheck:
    def __init__(self, store: StoreWriter) -> None:
        self._store = store
        self._stamp: object = None
        self._due = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due or self._stamp != self._store_stamp()

    def make_due(self) -> None:
        self._due = 0.0

    def problems(self, job: Job, models: list[str], runtimes: str) -> dict[str, str]:
        """Return the problem of each of `models` that needs a repair."""
        self._stamp, self._due = self._store_stamp(), time.monotonic() + _FULL_CHECK_SECONDS
        found = {model: self._problem(job, model, runtimes) for model in models}
        return {model: problem for model, problem in found.items() if problem}

    def _problem(self, job: Job, model: str, runtimes: str) -> str | None:
        store = self._store
        pointer = store.sound_pointer(model)
        if pointer is None:
            return LOST_POINTER
        try:
            read_pointer(store.pointer_path(model))
        except BundleError:
            log.warning("The pointer of '%s' was damaged, and is restored from its spare.", model)
            store.put_pointer(model, pointer)
        if damage := find_damage(store, model, job.check):
            return damage
        active = pointer.active
        for name, member in active.each_member().items():
            manifest, winner = store.manifest(member.version), member.race.selected
            if member.runtimes != race_stamp(runtimes, manifest):
                changed = "agent has" if member.runtimes == runtimes else "runtimes have"
                return f"The device's {changed} changed since its race."
            if winner and has_damaged_graph(store, manifest, winner):
                place = f"{name} in " * bool(name) + short(active.version)
                return f"The optimised graph of {place} is damaged."
        return None

    def _store_stamp(self) -> list[tuple[Path, int, int]]:
        store, stamp = self._store, []
        folders = [store.models, store.shadows, store.versions, store.blobs.folder]
        folders += store.cache.glob("*/kept-*")
        paths = [path for folder in folders for path in folder.glob("[!.]*")]
        for path in sorted((*paths, *store.files.glob("*/*"))):
            with contextlib.suppress(OSError):
                stat = path.stat()
                stamp.append((path, stat.st_size, stat.st_mtime_ns))
        return stamp


def has_damaged_graph(store: Store, manifest: Manifest, winner: Candidate) -> bool:
    assert winner.runtime and winner.provider
    cache = store.cache / manifest.variant(winner.variant).file.sha256
    is_cached = find_backend(winner.runtime, winner.provider).caches_graph
    return is_cached and compile_cache.is_damaged(cache, winner.runtime)
