"""Keeps standing child processes running, such as the HTTP server."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import time
from typing import Sequence

from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_LONGEST_PAUSE_SECONDS = 60


class Sidecar:
    """Its standard input is a pipe that closes when the agent ends, however it ends."""

    def __init__(self, command: Sequence[str], store: Store) -> None:
        self._command = command
        self._store = store
        self._process: subprocess.Popen[bytes] | None = None
        self._pause = 0.0
        self._start_at = 0.0

    def keep_running(self) -> None:
        now = time.monotonic()
        if self._process is not None and (status := self._process.poll()) is not None:
            self.stop()
            self._try_later(f"ended with status {status}", now)
        elif self._process is None and now >= self._start_at:
            self._start_at = now
            try:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env={**os.environ, "EDGE_STORE": str(self._store.root)},
                    start_new_session=True,
                )
            except OSError as error:
                self._try_later(f"cannot start: {error}", now)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout=5)
                process.kill()

    def _try_later(self, what: str, now: float) -> None:
        lasted = now - self._start_at > _LONGEST_PAUSE_SECONDS
        self._pause = 0.5 if lasted else min(max(0.5, 2 * self._pause), _LONGEST_PAUSE_SECONDS)
        self._start_at = now + self._pause
        log.warning("A companion process %s, and starts again in %g s.", what, self._pause)
