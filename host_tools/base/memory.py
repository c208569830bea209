"""Runs Python's cycle collector when that frees a large model, and otherwise rarely."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdk.limits import MIB

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
COLLECT_ABOVE_BYTES = 32 * MIB


def collect_before_reading(path: Path) -> None:
    """A graph is full of reference cycles, so the last one's weights may still be in memory."""
    with suppress(OSError):  # The reader says what is wrong with it.
        if path.stat().st_size > COLLECT_ABOVE_BYTES:
            gc.collect()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """A node is dozens of objects that all stay alive, so frequent collections only cost time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
