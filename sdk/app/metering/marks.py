"""Shows which versions apps run on the local device, whose agent runs only during commands.

A mark is an empty file for one version of one model, on which every app that runs it holds a
shared lock. So a mark stops counting when its last app ends, however that ends.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import IO, Collection

from sdk.base.locks import is_locked, try_lock
from sdk.ipc.messages import Running
from sdk.store.reader import Store

_SUFFIX = ".running"


class Marks:
    """The marks that this process holds in one store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[Running, IO[bytes]] = {}

    def hold_only(self, running: Collection[Running]) -> None:
        """A mark that a reader is testing is left for the next call."""
        for each in self._held.keys() - set(running):
            self._held.pop(each).close()
        for each in set(running) - self._held.keys():
            with suppress(OSError):
                self._delete_outdated(each.model)
                name = f"{each.model}+{each.version}{_SUFFIX}"
                file = self._store.socket.with_name(name).open("ab")
                if try_lock(file, shared=True):
                    self._held[each] = file
                else:
                    file.close()

    def _delete_outdated(self, model: str) -> None:
        for version, path in _marks(self._store, model).items():
            if not self._store.manifest_path(version).exists():
                path.unlink()


def marked_versions(store: Store, model: str) -> tuple[str, ...]:
    return tuple(version for version, path in _marks(store, model).items() if is_locked(path))


def _marks(store: Store, model: str) -> dict[str, Path]:
    paths = sorted(store.socket.parent.glob(f"{model}+*{_SUFFIX}"))
    return {path.stem.rpartition("+")[2]: path for path in paths}
