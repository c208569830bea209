"""Gives a `Model` its current version, from a file or from a store."""

from __future__ import annotations

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from pathlib import Path

from sdk.app.deployed import handed_over, is_exclusive, load_deployed, load_installed
from sdk.app.loaded import LoadedVersion, loading
from sdk.base.background.watcher import watch
from sdk.bundle.compatibility import breaking_changes
from sdk.bundle.manifest import short
from sdk.errors import EdgeError
from sdk.ipc.channel import is_served
from sdk.store.reader import InstalledVersion, Store

log = logging.getLogger("edgeship")
_RETRY_SECONDS = 30


class VersionSource(ABC):
    loaded: LoadedVersion

    def after_fork(self) -> LoadedVersion:
        """Load again in a forked child, once, whichever thread comes first."""
        with loading:
            if self.loaded.inherited:
                self.loaded = self._load_again()
            return self.loaded

    def is_behind(self) -> bool:
        """Return whether a forked child's first call would load another version."""
        return False

    def refresh_soon(self) -> None:  # noqa: B027 - a file is never refreshed
        """Refresh even if the store looks unchanged, as it does after the agent is killed."""

    @abstractmethod
    def _load_again(self) -> LoadedVersion: ...


class FileSource(VersionSource):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.loaded = _load_file(path)

    def _load_again(self) -> LoadedVersion:
        loaded = _load_file(self._path)
        if loaded.version != self.loaded.version:
            raise EdgeError(f"{self._path} has changed since the parent loaded it. Load it again.")
        return loaded


class StoreSource(VersionSource):
    _installed: InstalledVersion

    def __init__(self, store: Store, name: str, follow: bool, shared: bool | None = None) -> None:
        self._store = store
        self._name = name
        self._follow = follow
        self._shared = shared
        self._seen: object = self._stamps()
        self._retry_at = float("inf")
        self._switch(*load_deployed(store, name, shared))
        # What the app was written for, which a rollback may return to.
        self._first_interface = self.loaded.interface
        watch(self)

    def is_behind(self) -> bool:
        pointer = self._store.pointer(self._name) if self._follow else None
        return pointer is not None and pointer.active != self._installed

    def _load_again(self) -> LoadedVersion:
        """Load the current version, which may have changed in the days since the fork."""
        try:
            if self.is_behind() and (installed := self._successor()) is not None:
                self._switch(self._load(installed), installed)
        except (EdgeError, OSError) as error:
            self._stay(str(error))
        loaded = self._load(self._installed) if self.loaded.inherited else self.loaded
        self._seen = None
        watch(self)
        return loaded

    def refresh_soon(self) -> None:
        self._seen = None

    def refresh(self) -> None:
        """Switch to a new deployment once it is loaded. Until then the old version answers."""
        stamp = self._stamps()
        if stamp == self._seen and time.monotonic() < self._retry_at:
            return
        self._seen, self._retry_at = stamp, float("inf")
        try:
            self._follow_agent()
            if self._follow and (installed := self._successor()) is not None:
                loaded = self._load(installed)
                loaded.finish_loading()
                self._switch(loaded, installed)
            elif not self._follow and self.loaded.fallback:
                self._switch(self._load(self._installed), self._installed)
        except (EdgeError, OSError) as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._stay(str(error))

    def _follow_agent(self) -> None:
        """Hand the Edge TPU to an agent that has started, or load here if the agent has ended."""
        if self._shared is not None:
            return
        if self.loaded.shared and not is_served(self._store):
            # If that fails, calls go on waiting for the agent.
            with contextlib.suppress(EdgeError):
                self._switch(
                    load_installed(self._store, self._name, self._installed), self._installed
                )
        elif (
            not self.loaded.shared
            and is_exclusive(self.loaded.runner_config)
            and is_served(self._store)
        ):
            self._switch(handed_over(self._store, self.loaded), self._installed)

    def _successor(self) -> InstalledVersion | None:
        """Return the active version, if it should be loaded and the app can use it."""
        pointer = self._store.pointer(self._name)
        if pointer is None:
            self._stay("It was removed from the store.")
        elif pointer.active != self._installed or self.loaded.fallback:
            new = self._store.manifest(pointer.active.version).interface
            changes = breaking_changes(self.loaded.interface, new)
            if not (changes and breaking_changes(self._first_interface, new)):
                return pointer.active
            self._stay(
                f"In {short(pointer.active.version)}, {'; '.join(changes)}. "
                "Load the model again to use it."
            )
        return None

    def _load(self, installed: InstalledVersion) -> LoadedVersion:
        return load_installed(self._store, self._name, installed, shared=self._shared)

    def _switch(self, loaded: LoadedVersion, installed: InstalledVersion) -> None:
        with loading:
            self.loaded, self._installed = loaded, installed
        if loaded.provisional:
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _stay(self, why: str) -> None:
        log.warning("'%s' stays on %s. %s", self._name, short(self.loaded.version), why)

    def _stamps(self) -> object:
        return _stamp(self._store.pointer_path(self._name)), _stamp(self._store.socket)


def _load_file(path: Path) -> LoadedVersion:
    from sdk.app.model_files import load_file  # A deployed model needs no cryptography.

    return load_file(path)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    # The inode alone misses a double replacement, which reuses it.
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size
