"""Runs Python's cycle collector when that frees a large model, and otherwise rarely."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdk.limits import MIB

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
COLLECT_ABOVE_BYTES = 32 * MIB


def collect_before_reading(path: Path) -> None:
    """Collect before reading a large model: the last graph's cycles may still hold its weights."""
    with suppress(OSError):  # The reader reports an unreadable file.
        if path.stat().st_size > COLLECT_ABOVE_BYTES:
            gc.collect()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collect rarely within the block. A graph is many long-lived objects, so scans are wasted."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
