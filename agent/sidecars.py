"""Keeps long-lived child processes running, such as the HTTP server."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import time
from typing import Sequence

from sdk.base.backoff import Backoff
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 60


class Sidecar:
    """A child process whose standard input closes when the agent ends, however it ends."""

    def __init__(self, command: Sequence[str], store: Store) -> None:
        self._command = command
        self._store = store
        self._process: subprocess.Popen[bytes] | None = None
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._started_at = 0.0

    def keep_running(self) -> None:
        now = time.monotonic()
        if self._process is not None and (status := self._process.poll()) is not None:
            self.stop()
            self._try_later(f"ended with status {status}", now)
        elif self._process is None and self._backoff.is_over(now):
            self._started_at = now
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
        pause = self._backoff.begin(now, reset=now - self._started_at > _LONGEST_PAUSE_SECONDS)
        log.warning("A sidecar process %s, and starts again in %g s.", what, pause)
