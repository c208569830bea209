"""One background thread that lets each loaded model look for a new deployment."""

from __future__ import annotations

import logging
import weakref
from typing import Protocol

from sdk.base.background.thread import BackgroundThread

log = logging.getLogger("edgeship")
_INTERVAL = 0.25


class Watched(Protocol):
    def refresh(self) -> None: ...


class _Watcher(BackgroundThread):
    def add(self, watched: Watched) -> None:
        with self._lock:
            self._watched.add(watched)
        self._ensure_started()

    def _reset(self) -> None:
        super()._reset()
        self._watched: weakref.WeakSet[Watched] = weakref.WeakSet()

    def _work(self, last: bool) -> None:
        if last:
            return
        with self._lock:
            everything = list(self._watched)
        for watched in everything:
            try:
                watched.refresh()
            except Exception:  # The app keeps its model, and the other models their updates.
                log.exception("Looking for a new deployment failed.")


_watcher = _Watcher("edgeship", _INTERVAL)


def watch(watched: Watched) -> None:
    """Call `watched.refresh()` a few times a second, for as long as something else refers to it."""
    _watcher.add(watched)
