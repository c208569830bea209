"""One sample, on its way from the user's file to a batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdk.interface import Tensors
from sdk.limits import MAX_SAMPLES
from sdk.processing.pictures import Picture

# Where there are too many rows, sequences are left out before any is cut to fewer than this.
_LEAST_KEPT = MAX_SAMPLES // 10


class SampleRow(NamedTuple):
    # The file or argument that holds the sample, as messages name it.
    origin: str
    arrays: Tensors
    label: Any = None
    # Its index, if the origin has several rows.
    place: int | None = None
    # Set if it was read from an image file.
    picture: Picture | None = None

    @property
    def name(self) -> str:
        return self.origin if self.place is None else f"Row {self.place} of {self.origin}"


class SampleRows(NamedTuple):
    length: int
    read: Callable[[int], SampleRow]
    notes: tuple[str, ...] = ()
    # If every row is an image file, this holds each file and its class.
    pictures: Sequence[tuple[Path, int | None]] = ()
    guessed_classes: int = 0
    # For sound or a model with a state, the rows of each sequence, in their order.
    sequences: tuple[range, ...] = ()
    is_sound: bool = False


def within_limit(counts: Sequence[int]) -> dict[int, int]:
    """Return how many rows to use of which sequence. One may be cut short, but never thinned."""
    if sum(counts) <= MAX_SAMPLES:
        return dict(enumerate(counts))
    most, files = max(_LEAST_KEPT, MAX_SAMPLES // len(counts)), len(counts)
    while True:
        chosen = np.linspace(0, len(counts) - 1, files).round().astype(int).tolist()
        kept = {number: min(counts[number], most) for number in chosen}
        if (total := sum(kept.values())) <= MAX_SAMPLES:
            return kept
        files = max(1, files * MAX_SAMPLES // total)


def as_ranges(lengths: Iterable[int]) -> tuple[range, ...]:
    """Return the places of sequences that follow one another."""
    return tuple(range(start, end) for start, end in pairwise([0, *accumulate(lengths)]))
