"""The agent's log: to stderr, which systemd keeps, and to a bounded file for `edge logs`."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path

from sdk.base.text import one_line
from sdk.limits import KIB
from sdk.protocol.requests import LogsRequest
from sdk.store.log import LogPage, log_files, read_log

log = logging.getLogger("edgeship")
_FILE_BYTES = 128 * KIB
_REFUSALS_PER_MINUTE = 60


class _LogFile(logging.Handler):
    """Rotates between two files. `logging.handlers` would cost the supervisor a megabyte."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._older, self._path = log_files(folder)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the agent.
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                print(self.format(record), file=file)
                full = file.tell() > _FILE_BYTES
            if full:
                self._path.replace(self._older)


def start_logging(folder: Path) -> None:
    stderr = logging.StreamHandler()
    stderr.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    log.addHandler(stderr)
    log.addHandler(_LogFile(folder))
    log.setLevel(logging.INFO)


def answer(folder: Path, request: LogsRequest) -> LogPage | tuple[str, ...]:
    page = read_log(folder, request.lines, request.seconds, request.after)
    if request.paged:
        return page
    while page.more:  # An old host asks only once, so it gets the last page.
        page = read_log(folder, request.lines, after=page.end)
    return page.lines


class Refusals:
    """Logs refused messages, up to a rate: a flood must not wear out the flash."""

    def __init__(self) -> None:
        self._minute_began = 0.0
        self._count = 0

    def __call__(self, cause: Exception) -> None:
        if time.monotonic() - self._minute_began > 60:
            self._minute_began, self._count = time.monotonic(), 0
        self._count += 1
        if self._count <= _REFUSALS_PER_MINUTE:
            log.warning("Refused a message: %s", one_line(cause))
        if self._count == _REFUSALS_PER_MINUTE:
            log.warning("Further refusals in this minute are not logged.")
