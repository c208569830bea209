"""Restores the agent's own files when they are deleted while it runs."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, Mapping

from agent.state.store_writer import StoreWriter
from sdk.base.locks import locked
from sdk.errors import BusyError

log = logging.getLogger("edgeship")
# Files that came back at once would make the `rm -r` that is deleting them fail.
_SETTLE_SECONDS = 1.0
_RETRY_SECONDS = 5.0


class StoreWatch:
    """Keeps the store's lock in place, and each file of `makers` by calling its function."""

    def __init__(self, store: StoreWriter, makers: Mapping[Path, Callable[[], None]]) -> None:
        self._store = store
        self._lock = ExitStack()
        # The lock comes first: without it, the others belong to another agent.
        self._makers = {store.lock: self._lock_again, **makers}
        self._watched = {path for path in self._makers if path.exists()}
        self._locked = _inode(store.lock)
        self._restore_at: float | None = None
        self._last_error = ""

    def tick(self) -> None:
        lost = [path for path in self._makers if path in self._watched and self._is_lost(path)]
        if not lost:
            self._restore_at = None
        elif self._restore_at is None:
            self._restore_at = time.monotonic() + _SETTLE_SECONDS
        elif time.monotonic() >= self._restore_at:
            self._restore_at = time.monotonic() + _RETRY_SECONDS
            self._restore(lost)

    def close(self) -> None:
        self._lock.close()

    def _is_lost(self, path: Path) -> bool:
        inode = _inode(path)
        return inode is None or (path == self._store.lock and inode != self._locked)

    def _restore(self, lost: list[Path]) -> None:
        # A store that was put back from a copy has a socket and a ledger, but not this agent's.
        wanted = list(self._makers) if self._store.lock in lost else lost
        try:
            self._store.create()
            for path in wanted:
                if path in self._watched:
                    self._makers[path]()
        except (BusyError, OSError) as error:
            if str(error) != self._last_error:
                log.error("The agent's files were deleted, and cannot be made again: %s", error)
            self._last_error = str(error)
        else:
            self._last_error = ""
            log.warning("The agent's files in %s were deleted, and are back.", self._store.root)

    def _lock_again(self) -> None:
        self._lock.close()
        self._lock.enter_context(locked(self._store.lock, timeout=0, holder="Another agent"))
        self._locked = _inode(self._store.lock)


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino
