"""Reads the agent's log a page at a time, so that a reader can follow it across rotations."""

from __future__ import annotations

import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Optional, Tuple

from msgspec import Struct

from sdk.limits import KIB

_PAGE_BYTES = 16 * KIB
_STAMP = "%Y-%m-%d %H:%M:%S"


class Place(Struct, frozen=True, array_like=True):
    """A place in the log. A file is known by its first line, which a rotation leaves alone."""

    file: int
    offset: int


class LogPage(Struct, frozen=True, omit_defaults=True):
    lines: Tuple[str, ...]
    # Where the next page begins, or None while the log is empty.
    end: Optional[Place] = None
    more: bool = False
    # Lines that were asked for may have been rotated away.
    gap: bool = False


def log_files(folder: Path) -> tuple[Path, Path]:
    """Return the older file, and the one that is being written."""
    return folder / "log.old", folder / "log"


def read_log(
    folder: Path, lines: int, seconds: float | None = None, after: Place | None = None
) -> LogPage:
    """Return the page `after` a place, or the first of the last `lines` lines and `seconds`."""
    text, starts = _read(folder)
    if after is not None:
        gap = after.file not in starts
        start = 0 if gap else starts[after.file] + max(after.offset, 0)
    else:
        every = text.splitlines(keepends=True)
        first = 0 if seconds is None else _first_since(every, time.time() - seconds)
        gap = seconds is not None and first == 0 and len(every) <= lines and len(starts) > 1
        start = sum(map(len, every[: max(first, len(every) - lines)]))
    page = text[start : start + _PAGE_BYTES]
    page = page[: page.rfind(b"\n") + 1] or page
    end = start + len(page)
    places = [Place(file, end - begins) for file, begins in starts.items() if begins <= end]
    shown = tuple(line.decode(errors="replace") for line in page.splitlines())
    return LogPage(shown, places[-1] if places else None, end < len(text), gap)


def _read(folder: Path) -> tuple[bytes, dict[int, int]]:
    """Return the whole lines of both files, and where each file begins in them."""
    found = {}
    # The newer comes first, so that a rotation meanwhile gives one file twice, and loses none.
    for path in reversed(log_files(folder)):
        with suppress(FileNotFoundError):
            data = path.read_bytes()
            if data := data[: data.rfind(b"\n") + 1]:
                found[zlib.crc32(data.partition(b"\n")[0])] = data
    text, starts = b"", {}
    for file, data in reversed(found.items()):
        starts[file], text = len(text), text + data
    return text, starts


def _first_since(lines: list[bytes], since: float) -> int:
    """The device's own clock wrote the times, so it may be wrong as long as it has not jumped."""
    stamp = time.strftime(_STAMP, time.localtime(max(since, 0))).encode()
    dated = (n for n, line in enumerate(lines) if line[:4].isdigit() and line >= stamp)
    return next(dated, len(lines))
