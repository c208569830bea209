"""A clock that starts a year ago and is moved on until it is right. `main` runs `edge` by it."""

import mmap
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from host_tools.cli.main import main as edge

YEAR = 365 * 86_400
# The file holds the seconds that have been skipped.
_SKIPPED = struct.Struct("q")


class Clock:
    """Several processes can share one, through its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("a+b") as file:
            file.truncate(_SKIPPED.size)
            self._shared = mmap.mmap(file.fileno(), _SKIPPED.size)

    @property
    def _behind(self) -> int:
        return YEAR - int(_SKIPPED.unpack_from(self._shared)[0])

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Make it this process's time of day. Timeouts and keepalives stay on the real clock."""
        real = time.time_ns

        def nanoseconds() -> int:
            return real() - self._behind * 10**9

        with mock.patch.multiple(time, time_ns=nanoseconds, time=lambda: nanoseconds() / 1e9):
            yield

    def move_to(self, seconds: int, *stores: Path) -> None:
        """First backdate the new folders in `stores`, which the kernel dated by the real clock."""
        for folder in (each for store in stores for each in store.glob("*")):
            with suppress(FileNotFoundError):
                if (changed := folder.stat().st_mtime) > time.time():
                    os.utime(folder, (changed - self._behind,) * 2)
        self._shared[:] = _SKIPPED.pack(seconds)


def main() -> int:
    # A hub measures the minutes for which it spares a new version by the monotonic clock.
    moved = SimpleNamespace(monotonic=lambda: time.time())
    with Clock(Path(sys.argv.pop(1))).in_force(), mock.patch("host_tools.hub.storage.time", moved):
        return edge()
