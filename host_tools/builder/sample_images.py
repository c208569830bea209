"""Prepares the images among the samples, and refuses those that contradict the preparation."""

import numpy as np

from host_tools.builder.float_images import FloatImages
from host_tools.builder.pictures import check_depth
from host_tools.builder.sample_sources import Row
from sdk.errors import InputError
from sdk.images import prepare_image
from sdk.interface import Array, Preparation

UNUSED_ORDER = (
    "--sample-channels has no effect: it is for uint8 arrays of colour pixels that --preprocess, "
    "or --fit and --scale, prepare. Leave it out."
)


class SampleImages:
    """Each image goes to `prepare` or `accept`, and `check` follows. All raise `InputError`."""

    def __init__(self, preparation: Preparation, channels: str | None) -> None:
        self._preparation, self._channels = preparation, channels
        self._floats = FloatImages(preparation)
        self._peaks: list[tuple[str, int]] = []
        self._has_colour_arrays = False

    def prepare(self, row: Row, dtype: str) -> Array:
        """From the row's uint8 pixels."""
        pixels, channels = _channels_last(row.arrays[self._preparation.input]), "rgb"
        if row.picture is None:
            channels = self._order_of(pixels, row)
        elif row.picture.peak is not None:
            self._peaks.append((row.name, row.picture.peak))
        return prepare_image(pixels, self._preparation, dtype, channels)

    def accept(self, row: Row, batch: Array) -> None:
        """What the user has prepared, in the input's shape and type."""
        if batch.dtype.kind == "f":
            self._floats.add(batch, row.name)

    def check(self) -> None:
        self._floats.check()
        check_depth(self._peaks)
        if self._channels and not self._has_colour_arrays:
            raise InputError(UNUSED_ORDER)

    def _order_of(self, pixels: Array, row: Row) -> str:
        if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
            return "rgb"
        self._has_colour_arrays = True
        is_unknown = self._channels is None and self._preparation.channels == "bgr"
        if is_unknown and (pixels[..., 0] != pixels[..., 2]).any():
            raise InputError(
                f"{row.name} holds colour pixels in an unknown order, for a model that takes bgr. "
                "Add --sample-channels bgr if they come from OpenCV, or --sample-channels rgb."
            )
        return self._channels or "rgb"


def _channels_last(pixels: Array) -> Array:
    image = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    is_planar = image.ndim == 3 and len(image) in (1, 3) and image.shape[2] not in (1, 3, 4)
    return np.moveaxis(image, 0, 2) if is_planar else image
