"""The agent's log: to stderr, which systemd keeps, and to a bounded file for `edge logs`."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path

from sdk.base.text import one_line
from sdk.limits import KIB

log = logging.getLogger("edgeship")
_FILE_BYTES = 128 * KIB
_REPLY_CHARACTERS = 16 * KIB
_REFUSALS_PER_MINUTE = 60


class _LogFile(logging.Handler):
    """Rotates between two files. `logging.handlers` would cost the supervisor a megabyte."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the agent.
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                print(self.format(record), file=file)
                full = file.tell() > _FILE_BYTES
            if full:
                self._path.replace(self._path.with_suffix(".old"))


def start_logging(folder: Path) -> None:
    stderr = logging.StreamHandler()
    stderr.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    log.addHandler(stderr)
    log.addHandler(_LogFile(folder / "log"))
    log.setLevel(logging.INFO)


def last_lines(folder: Path, count: int) -> list[str]:
    paths = [path for path in (folder / "log.old", folder / "log") if path.exists()]
    text = "".join(path.read_text("utf-8", "replace") for path in paths)
    return text[-_REPLY_CHARACTERS:].splitlines()[-max(count, 1) :]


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
