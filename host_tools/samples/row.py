"""One sample, on its way from the user's file to a batch."""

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
