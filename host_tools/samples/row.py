"""One sample, on its way from the user's file to a batch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from host_tools.samples.image_files import Picture
from sdk.interface import Tensors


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
    # For sound, the rows of each file, in the order in which they were recorded.
    sequences: tuple[range, ...] = ()
