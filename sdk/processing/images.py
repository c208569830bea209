"""Turns a picture into a model's input, the same way on the host and on the device."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sdk.errors import InputError
from sdk.interface import Array, Preparation
from sdk.processing.interpolation import Interpolation
from sdk.processing.resampling import resample, triangle_filter

_LUMA = (0.299, 0.587, 0.114)


class Placement(NamedTuple):
    """Where a frame lies in the model's input, after preprocessing has resized it.

    A point x of the frame is at `x * scale_x + pad_x` in the input. The padding is negative if the
    frame was cropped.
    """

    scale_x: float
    scale_y: float
    pad_x: float
    pad_y: float

    def to_frame(self, points: Any) -> Array:
        """Convert points or boxes from the pixels of the model's input to those of the frame.

        Each row is x, y or x1, y1, x2, y2. A box may be followed by its score and class, which stay
        as they are.
        """
        values = np.asarray(points, np.float32)
        if _are_detections(values):
            return np.concatenate([self.to_frame(values[..., :4]), values[..., 4:]], axis=-1)
        if values.shape != (0,) and values.shape[-1:] not in ((2,), (4,)):
            raise InputError(
                f"The points have shape {values.shape}. Pass rows of x, y or of x1, y1, x2, y2, "
                "without scores or classes: `rows[..., :4]` of detections, `rows[..., :2]` of "
                "keypoints, or `rows.reshape(-1, 2)` of polygons."
            )
        pairs = values.reshape(-1, 2) - (self.pad_x, self.pad_y)
        return np.asarray(pairs / (self.scale_x, self.scale_y), np.float32).reshape(values.shape)


def _are_detections(rows: Array) -> bool:
    """Tell a box with score and class from three points, by whether a score can be there."""
    return rows.shape[-1:] == (6,) and any((np.abs(rows[..., i]) <= 1).all() for i in (4, 5))


def prepare_image(
    image: Array,
    preparation: Preparation,
    dtype: str = "float32",
    channels: str = "rgb",
) -> Array:
    """Return a batch of one from uint8 pixels of shape (H, W) or (H, W, C), ordered `channels`.

    A fourth channel is dropped.
    """
    pixels = _checked(image)
    if channels not in ("rgb", "bgr", "grey") or (channels == "grey" and pixels.shape[2] > 1):
        raise InputError(
            f"The image has shape {image.shape}, and `channels` is {channels!r}. Give 'rgb' or "
            "'bgr' (as from OpenCV), or 'grey' for one channel."
        )
    if pixels.shape[2] == 3 and pixels.strides[2] < 0:
        # A view such as frame[..., ::-1] is several times slower to read than what it reverses.
        pixels, channels = pixels[..., ::-1], "bgr" if channels == "rgb" else "rgb"
    plan = _plan(preparation, *pixels.shape[:2])
    planes = _in_channels(plan.resize(pixels), channels, preparation.channels)
    values = plan.normalise(planes)
    if np.dtype(dtype).kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def place_image(image: Array, preparation: Preparation) -> Placement:
    return _plan(preparation, *_checked(image).shape[:2]).placement


def _checked(image: Array) -> Array:
    found = f"a {type(image).__name__}"
    if isinstance(image, np.ndarray):
        pixels = image[..., None] if image.ndim == 2 else image
        is_picture = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size > 0
        if image.dtype == np.uint8 and is_picture:
            return np.asarray(pixels)
        found = f"{image.dtype} {image.shape}"
    raise InputError(
        f"The image is {found}. Pass a numpy array of uint8 pixels, of shape (height, width) or "
        "(height, width, channels)."
    )


def _in_channels(planes: Array, given: str, wanted: str) -> Array:
    if len(planes) == 1:
        return planes  # It is spread over the colours as it is written.
    rgb = planes[2::-1] if given == "bgr" else planes[:3]
    if wanted == "grey":
        return np.asarray(sum(plane * np.float32(share) for plane, share in zip(rgb, _LUMA)))[None]
    return rgb[::-1] if wanted == "bgr" else rgb


class _Plan:
    """All that depends only on the picture's size, which a camera repeats with every frame."""

    def __init__(self, preparation: Preparation, rows: int, columns: int) -> None:
        self._preparation = preparation = preparation.for_frame(rows, columns)
        source = (rows, columns)
        canvas = fitted = (preparation.height, preparation.width)
        ratios, margins = (canvas[0] / rows, canvas[1] / columns), (0.0, 0.0)
        if preparation.fit == "crop":
            # The window is cut before resizing, so nothing is spent on what is thrown away.
            ratio = max(ratios) / preparation.crop_share
            margins = max(rows - canvas[0] / ratio, 0) / 2, max(columns - canvas[1] / ratio, 0) / 2
        elif preparation.fit == "letterbox":
            fitted = max(1, round(rows * min(ratios))), max(1, round(columns * min(ratios)))
        top, left = ((whole - part) // 2 for whole, part in zip(canvas, fitted))
        self._inside = np.s_[:, top : top + fitted[0], left : left + fitted[1]]
        self._borders = (
            np.s_[:, :top],
            np.s_[:, top + fitted[0] :],
            np.s_[:, :, :left],
            np.s_[:, :, left + fitted[1] :],
        )
        self._is_padded = fitted != canvas
        is_resized = fitted != source or any(margins)
        is_filtered = is_resized and (preparation.antialias or any(margins))
        self._filters = tuple(map(triangle_filter, source, fitted, margins)) if is_filtered else ()
        self._plain = Interpolation(source, fitted) if is_resized and not is_filtered else None

        down, across = (fitted[axis] / (source[axis] - 2 * margins[axis]) for axis in (0, 1))
        self.placement = Placement(
            across, down, left - margins[1] * across, top - margins[0] * down
        )

        mean, std = (np.reshape(part, (-1, 1, 1)) for part in (preparation.mean, preparation.std))
        self._gain = (preparation.scale / std).astype(np.float32)
        self._offset = (-mean / std).astype(np.float32)

    def resize(self, pixels: Array) -> Array:
        """Resize the pixels, and return them as planes of shape (channels, height, width)."""
        if self._plain:
            return self._plain.resize(pixels)
        return resample(pixels, *self._filters) if self._filters else pixels.transpose(2, 0, 1)

    def normalise(self, planes: Array) -> Array:
        """A new float32 batch, with the planes in their place."""
        wanted = self._preparation
        size, depth = (wanted.height, wanted.width), 1 if wanted.channels == "grey" else 3
        is_planar = wanted.layout == "nchw"
        batch = np.empty((1, depth, *size) if is_planar else (1, *size, depth), np.float32)
        canvas = batch[0] if is_planar else batch[0].transpose(2, 0, 1)
        inside = canvas[self._inside]
        # Along rows, whatever the layout: numpy is slow when its inner loop is three channels.
        np.multiply(planes, self._gain, out=inside, order="C")
        for border in self._borders if self._is_padded else ():
            canvas[border] = np.float32(wanted.pad_value) * self._gain
        if self._offset.any():
            np.add(canvas, self._offset, out=canvas, order="C")
        return batch


_plan = lru_cache(maxsize=16)(_Plan)
