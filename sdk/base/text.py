"""Formats and parses the text that people read and write, on the host and the device."""

from __future__ import annotations

import codecs
import errno
import json
import logging
import re
from pathlib import Path
from typing import Callable, Iterable

from sdk.errors import InputError
from sdk.limits import GIB, KIB, MAX_REASON_CHARACTERS, MAX_TEXT_FILE_BYTES, MIB

log = logging.getLogger("edgeship")

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SIZE = re.compile(r"(\d{1,15}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_REMEDIES = {
    errno.EACCES: "Check its permissions, and its folder's",
    errno.EPERM: "Check its permissions, and its folder's",
    errno.EROFS: "Choose a place that can be written",
    errno.EISDIR: "Give a file",
    errno.ENOSPC: "Free some of the disk",
    errno.EDQUOT: "Free some of the disk, or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk",
}


def format_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def parse_size(text: str, option: str = "The size") -> int:
    """Parse 500MB, 0.5GiB or a plain number as bytes. MB is 1000 kB, and MiB is 1024 KiB."""
    size = 0
    if match := _SIZE.fullmatch(text.strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = round(float(number) * (1024 if binary else 1000) ** power)
    if size < 1:
        raise InputError(f"{option} must be like 500MB or 0.5GiB, and above zero, not {text!r}.")
    return size


def format_limit(size: int) -> str:
    """A limit in bytes, as docs/reference/limits.md spells it."""
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} bytes"


def file_trouble(error: OSError, verb: str = "use", path: object = None) -> str:
    """Describe a file error, with the next step. `path` defaults to the error's own."""
    path, said = path or error.filename, error.strerror or str(error)
    if path is None:
        remedy = _REMEDIES.get(error.errno or 0)
        return f"{said.rstrip('.')}." + (f" {remedy}." if remedy else "")
    return f"Cannot {verb} '{path}': {said}. {_REMEDIES.get(error.errno or 0, 'Check the path')}."


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names that are nearest to an unknown one."""
    names = list(known)
    import difflib  # An idle agent is spared its memory.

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


def read_text_file(path: Path, detect: Callable[[bytes], str | None] = json.detect_encoding) -> str:
    """Read a text file with any line ending. `detect` names the encoding of its bytes.

    The default tells UTF-8, UTF-16 and UTF-32 apart, and never guesses a code page: a password
    must not change, and the installer has only the standard library.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_FILE_BYTES + 1)
    except OSError as cause:
        raise InputError(file_trouble(cause, "read", path)) from cause
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise InputError(
            f"{path} is over {format_limit(MAX_TEXT_FILE_BYTES)}, the limit for a text file. "
            "Check the path."
        )
    encoding = detect(data) or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from cause
    if codecs.lookup(encoding).name not in ("ascii", "utf-8", "utf-8-sig"):
        log.warning("Read %s as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return re.sub(r"\r\n?", "\n", text)
