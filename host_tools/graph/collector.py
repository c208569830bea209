"""Keeps Python's cycle collector from walking a large graph over and over."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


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
