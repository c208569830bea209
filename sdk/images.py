"""Turns a picture into a model's input, the same way on the host and on the device."""

from __future__ import annotations

import numpy as np

from sdk.errors import InputError, UnavailableError
from sdk.interface import Array, Preparation

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def prepare_image(image: Array, preparation: Preparation, dtype: str = "float32") -> Array:
    """A batch of one, from uint8 pixels of shape (H, W) or (H, W, C): grey, RGB or RGBA."""
    pixels = _fit(_in_channels(image, preparation.channels), preparation).astype(np.float32)
    mean, std = (np.array(values, np.float32) for values in (preparation.mean, preparation.std))
    values = (pixels * np.float32(preparation.scale) - mean) / std
    if np.dtype(dtype).kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    if preparation.layout == "nchw":
        values = values.transpose(2, 0, 1)
    return np.ascontiguousarray(values[None], dtype)


def _in_channels(image: Array, channels: str) -> Array:
    pixels = image[..., None] if image.ndim == 2 else image
    is_picture = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size > 0
    if image.dtype != np.uint8 or not is_picture:
        raise InputError(
            f"The image is {image.dtype} {image.shape}. Pass uint8 pixels of shape "
            "(height, width) or (height, width, channels), in RGB order."
        )
    pixels = pixels[..., :3]
    if pixels.shape[2] == 1:
        return pixels if channels == "grey" else pixels.repeat(3, axis=2)
    if channels == "grey":
        return np.asarray(np.rint(pixels @ _LUMA), np.uint8)[..., None]
    return pixels[..., ::-1] if channels == "bgr" else pixels


def _fit(pixels: Array, preparation: Preparation) -> Array:
    height, width = preparation.height, preparation.width
    if preparation.fit == "stretch":
        return _resize(pixels, height, width)
    ratios = (height / pixels.shape[0], width / pixels.shape[1])
    if preparation.fit == "crop":
        # The window is cut while resizing, so a long thin picture is never enlarged whole.
        ratio = max(ratios) / preparation.crop_share
        top, left = (pixels.shape[0] - height / ratio) / 2, (pixels.shape[1] - width / ratio) / 2
        return _resize(pixels, height, width, max(top, 0), max(left, 0))
    rows, columns = (max(1, round(size * min(ratios))) for size in pixels.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    canvas = np.full((height, width, pixels.shape[2]), preparation.pad_value, np.uint8)
    canvas[top : top + rows, left : left + columns] = _resize(pixels, rows, columns)
    return canvas


def _resize(pixels: Array, height: int, width: int, top: float = 0, left: float = 0) -> Array:
    """Resize what is left of `pixels` after cutting these margins from both sides."""
    rows, columns, channels = pixels.shape
    if (rows, columns, top, left) == (height, width, 0, 0):
        return pixels
    try:
        from PIL import Image
    except ImportError as cause:
        raise UnavailableError("Resizing an image takes Pillow. Run: pip install pillow") from cause
    picture = Image.fromarray(np.ascontiguousarray(pixels[..., 0] if channels == 1 else pixels))
    window = (left, top, columns - left, rows - top)
    resized = picture.resize((width, height), Image.Resampling.BILINEAR, window)
    return np.asarray(resized).reshape(height, width, channels)
