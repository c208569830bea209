"""Reads a time as people type it."""

import re
import time
from datetime import UTC, datetime, timedelta

from sdk.errors import InputError

_UNITS = {
    1: ("s", "sec", "secs", "second", "seconds"),
    60: ("m", "min", "mins", "minute", "minutes"),
    3600: ("h", "hr", "hrs", "hour", "hours"),
    86_400: ("d", "day", "days"),
    604_800: ("w", "week", "weeks"),
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names}
_SPAN = r"(\d{1,9}(?:\.\d+)?) ?([a-z]+) ?"
_CLOCK = r"(\d{1,2}):(\d\d.*)"


def parse_time(when: str | datetime, option: str, now: datetime | None = None) -> datetime:
    """Return a moment in UTC. Without a zone it is in this computer's, and a date is 00:00.

    The text is ISO 8601, a time of today, `now`, `today`, `yesterday`, or a span such as `2h ago`.
    """
    now = now or datetime.now(UTC)
    try:
        moment = when if isinstance(when, datetime) else _read(" ".join(when.split()), now)
        return moment.astimezone(UTC)
    except (ValueError, OverflowError, OSError, AttributeError):
        raise InputError(
            f"{option} takes a time such as 2026-03-17, '2026-03-17 14:30', 2026-03-17T13:30Z, "
            f"14:30, yesterday, 90m, 2h or 3d, and not {when!r}."
        ) from None


def milliseconds(moment: datetime) -> int:
    """Return the time since 1970."""
    return round(moment.timestamp() * 1000)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def _read(text: str, now: datetime) -> datetime:
    words = text.lower()
    if words == "now":
        return now
    # "3M" may mean months.
    if (span := re.fullmatch(rf"-?((?:{_SPAN})+?)(?:ago)?", words)) and not re.search(
        r"\dM\b", text
    ):
        parts = re.findall(_SPAN, span[1].removesuffix("ago"))
        if all(unit in _SECONDS for _, unit in parts):
            return now - timedelta(seconds=sum(float(n) * _SECONDS[unit] for n, unit in parts))
    if re.fullmatch(_CLOCK, words):
        words = f"today {words}"
    for word, days in (("today", 0), ("yesterday", 1)):
        words = words.replace(word, str(now.astimezone().date() - timedelta(days)))
    words = re.sub(r"[ t](\d:)", r" 0\1", words)
    return datetime.fromisoformat(re.sub(r" ?(utc|gmt|z)$", "+00:00", words).upper())
