"""Wording shared by messages on the host and the device."""

from __future__ import annotations

import difflib
import re
from typing import Iterable

from sdk.limits import MAX_REASON_CHARACTERS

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
