"""One background thread that lets each loaded model look for a new deployment."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from typing import Protocol

log = logging.getLogger("edgeship")
_INTERVAL = 0.25


class Watched(Protocol):
    def look(self) -> None: ...


class _Watcher:
    def __init__(self) -> None:
        self._followers: weakref.WeakSet[Watched] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, follower: Watched) -> None:
        with self._lock:
            self._followers.add(follower)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="edgeship", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(timeout=10)

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            self._look_once()

    def _look_once(self) -> None:
        with self._lock:
            followers = list(self._followers)
        for follower in followers:
            try:
                follower.look()
            except Exception:  # The app keeps its model, and the other models their updates.
                log.exception("Looking for a new deployment failed.")


_watcher = _Watcher()


def watch(follower: Watched) -> None:
    """Call `follower.look()` a few times a second, for as long as something else refers to it."""
    _watcher.add(follower)


def _start_afresh() -> None:
    global _watcher
    _watcher = _Watcher()


# A runtime that is still loading while the interpreter shuts down can abort the process.
atexit.register(lambda: _watcher.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
