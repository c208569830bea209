"""A background thread for an app, which is safe across `fork` and at exit."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from abc import ABC, abstractmethod

log = logging.getLogger("edgeship")
_EXIT_SECONDS = 10


class BackgroundThread(ABC):
    """Calls `_work` every `interval` seconds. Make one for each process: it is never freed.

    A forked child inherits no thread, and may inherit a lock that is held. So it gets a new lock,
    and starts a thread of its own when it needs one.
    """

    def __init__(self, name: str, interval: float) -> None:
        self._name = name
        self._interval = interval
        self._reset()
        # A runtime that is still loading while the interpreter shuts down can abort the process.
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @abstractmethod
    def _work(self, last: bool) -> None:
        """One round of work. `last` is true once, when the process exits."""

    def _reset(self) -> None:
        """Runs at first, and in each forked child. A subclass extends it with its own state."""
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def _ensure_started(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()

    def _stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(_EXIT_SECONDS)

    def _run(self) -> None:
        last = False
        while not last:
            last = self._stopping.wait(self._interval)
            try:
                self._work(last)
            except Exception:  # It must never take the app down, or stop for good.
                log.exception("A round of the background thread '%s' failed.", self._name)
