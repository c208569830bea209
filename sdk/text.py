"""Text that people write or read, on the host and the device."""

from __future__ import annotations

import codecs
import difflib
import re
from pathlib import Path
from typing import Iterable

from sdk.errors import InputError
from sdk.limits import MAX_REASON_CHARACTERS, MAX_TEXT_FILE_BYTES

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def format_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names that are nearest to an unknown one."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    if not names:
        return "There are none."
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"Choose from {', '.join(map(repr, names[:8]))}{more}."


def printable(text: str) -> str:
    """`text` without the control characters that would steer a terminal."""
    return _CONTROL.sub(" ", text)


def one_line(cause: object) -> str:
    """An error as a bounded line, fit for a report or a log."""
    text = " ".join(printable(str(cause)).split())
    return text if len(text) <= MAX_REASON_CHARACTERS else text[: MAX_REASON_CHARACTERS - 3] + "..."


def read_text_file(path: Path) -> str:
    """A file that a person saved, as UTF-8 or UTF-16 and with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_FILE_BYTES + 1)
    except OSError as cause:
        raise InputError(f"Cannot read {path}: {cause.strerror}. Check the path.") from cause
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise InputError(f"{path} is over {format_size(MAX_TEXT_FILE_BYTES)}. Check the path.")
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as cause:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from cause
