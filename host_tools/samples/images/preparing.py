"""Preprocesses the images among the samples, and refuses those that contradict the options."""

import numpy as np

from host_tools.samples.images.floats import FloatImages
from host_tools.samples.images.preprocessing import implied_range
from host_tools.samples.row import SampleRow
from sdk.errors import InputError
from sdk.interface import Array, Preparation, format_shape
from sdk.processing.images import prepare_image
from sdk.processing.pictures import check_depth

UNUSED_ORDER = (
    "--sample-channels has no effect: it is for uint8 arrays of colour pixels that --preprocess, "
    "or --fit and --scale, prepare. Leave it out."
)


class SampleImages:
    """Pass each image to `prepare` or `accept`, then call `check`. All raise `InputError`."""

    def __init__(self, preparation: Preparation, channels: str | None) -> None:
        self._preparation, self._channels = preparation, channels
        self._floats = FloatImages(preparation)
        self._peaks: list[tuple[str, int]] = []
        self._has_colour_arrays = False
        # The greatest pixel so far, and the sample that has it.
        self._brightest = (0, "")

    def prepare(self, row: SampleRow, dtype: str) -> Array:
        """Preprocess the row's uint8 pixels."""
        pixels, channels = _channels_last(row.arrays[self._preparation.input]), "rgb"
        if row.picture is None:
            self._check_shape(pixels, row)
            channels = self._order_of(pixels, row)
        elif row.picture.peak is not None:
            self._peaks.append((row.name, row.picture.peak))
        if (brightest := int(pixels.max())) > self._brightest[0]:
            self._brightest = (brightest, row.name)
        return prepare_image(pixels, self._preparation, dtype, channels)

    def accept(self, row: SampleRow, batch: Array) -> None:
        """Check an image that the user has already preprocessed."""
        if batch.dtype.kind == "f":
            self._floats.add(batch, row.name)
            return
        black, white = implied_range(self._preparation)
        if batch.min() < black - 1 or batch.max() > white + 1:
            raise InputError(
                f"{row.name} holds integers from {batch.min()} to {batch.max()}, and the "
                f"preprocessing gives {black:.0f} to {white:.0f}. Give the pixels as uint8 from 0 "
                "to 255, scaled as the app scales its frames."
            )

    def check(self) -> None:
        self._floats.check()
        check_depth(self._peaks)
        self._check_brightest()
        if self._channels and not self._has_colour_arrays:
            raise InputError(UNUSED_ORDER)

    def _check_shape(self, pixels: Array, row: SampleRow) -> None:
        wanted = self._preparation
        values = wanted.height * wanted.width * (1 if wanted.channels == "grey" else 3)
        # A table with a flattened image in each row would pass for one wide grey image.
        is_grey = pixels.ndim == 2 and (pixels.shape[1] != values or wanted.height == 1)
        has_channels = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)
        if not (pixels.size and (is_grey or has_channels)):
            raise InputError(
                f"{row.name} has pixels of shape {format_shape(pixels.shape)}, which is not one "
                "image. Give each sample the shape (height, width) or (height, width, channels)."
            )

    def _check_brightest(self) -> None:
        brightest, name = self._brightest
        may_be_masks = self._preparation.channels == "grey" and self._preparation.scale >= 1
        if brightest == 1 and not may_be_masks:
            raise InputError(
                f"{name} has no pixel above 1, nor has any other sample, and white is 255. "
                "Multiply the pixels by 255 before you convert them to uint8."
            )

    def _order_of(self, pixels: Array, row: SampleRow) -> str:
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
