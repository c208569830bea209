"""Reads image files as people have them, into the pixels that a camera would give."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sdk.errors import InputError
from sdk.interface import Array
from sdk.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
# Whatever a file is called, only these decoders see it: others start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_TOO_LARGE = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels, or {MAX_IMAGE_SIDE:,} a side"


def read_picture(path: Path) -> Array:
    """Upright uint8 pixels, grey or RGB. Transparency is dropped, as training code does."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as file:
            # Pillow's own limit is a global, which some libraries lift.
            if file.width * file.height > MAX_IMAGE_PIXELS or max(file.size) > MAX_IMAGE_SIDE:
                raise Image.DecompressionBombError
            return _pixels(ImageOps.exif_transpose(file))
    except Exception as cause:  # Pillow's decoders raise all kinds.
        is_large = isinstance(cause, Image.DecompressionBombError)
        why = _TOO_LARGE if is_large else getattr(cause, "strerror", None) or cause
        raise InputError(f"Cannot read the image '{path}': {why}. Remove or replace it.") from cause


def _pixels(picture: Image.Image) -> Array:
    if picture.mode == "F":
        raise ValueError("its pixels are floats of an unknown range")
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        return np.asarray(np.rint(np.asarray(picture).clip(0, 65535) / 257), np.uint8)
    return np.asarray(picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB"))
