"""Formats a column of numbers in one unit and with one number of decimals, so that rows compare."""

import math
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

Format = Callable[[float | None], str]

_TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))
_SIZE_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def latency_column(milliseconds: Iterable[float | None], unit: str = " ms") -> Format:
    """Return the format that shows three digits of the shortest time."""
    decimals = _decimals(min(filter(None, milliseconds), default=1), digits=3, most=5)
    return lambda value: "" if value is None else f"{value:.{decimals}f}{unit}"


def size_column(sizes: Iterable[float | None]) -> Format:
    """Return the format that shows every size in the unit of the largest."""
    known = [size for size in sizes if size] or [1]
    unit, scale = next((each for each in _SIZE_UNITS if max(known) >= each[1]), ("B", 1))
    decimals = 0 if scale == 1 else max(1, _decimals(min(known) / scale, digits=2, most=3))
    least = 10**-decimals

    def format_size(size: float | None) -> str:
        if not size:
            return ""
        return f"{'<' * (size / scale < least)}{max(size / scale, least):.{decimals}f} {unit}"

    return format_size


def time_since(moment: datetime) -> str:
    """Return the time that has passed, in its largest whole unit, as in "3 h"."""
    seconds = max(0, (datetime.now(UTC) - moment).total_seconds())
    size, unit = next((each for each in _TIME_UNITS if seconds >= each[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit}"


def _decimals(value: float, digits: int, most: int) -> int:
    """Return how many decimals it takes to show `digits` digits of `value`."""
    return max(0, min(most, digits - 1 - math.floor(math.log10(value))))
