"""File locks between processes. The system releases them when their holder dies."""

from __future__ import annotations

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Callable, Iterator

from sdk.errors import BusyError

if sys.platform == "win32":
    import msvcrt

    def try_lock(file: IO[bytes], shared: bool = False) -> bool:
        # Windows has no shared locks, and needs none: it refuses to delete an open file.
        try:
            if not shared:
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except OSError:
            return False
        return True

else:
    import fcntl

    def try_lock(file: IO[bytes], shared: bool = False) -> bool:
        """Lock an open file until it is closed. Works on a read-only mount too."""
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


@contextmanager
def locked(
    path: Path,
    timeout: float,
    holder: str = "Another process",
    progress: Callable[[str], None] | None = None,
) -> Iterator[None]:
    """Hold the lock at `path`, or raise a `BusyError` that blames `holder`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    with path.open("ab") as file:
        while not try_lock(file):
            if time.monotonic() >= deadline:
                raise BusyError(f"{holder} holds {path}. Try again when it has ended.")
            if progress is not None:
                progress(f"{holder} holds {path}; waiting")
            time.sleep(0.1)
        try:
            yield
        finally:
            if sys.platform != "win32":  # A child that was forked meanwhile would keep it.
                fcntl.flock(file, fcntl.LOCK_UN)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not try_lock(file)
    except FileNotFoundError:
        return False
