"""Reads image files as people have them, into the pixels that a camera would give."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sdk.errors import InputError
from sdk.interface import Array

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
# Whatever a file is called, only these decoders see it: others start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def read_picture(path: Path) -> Array:
    """Upright uint8 pixels, grey or RGB. Transparency is dropped, as training code does."""
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(
                path, formats=[name for name in _FORMATS if name in Image.OPEN]
            ) as file:
                return _pixels(ImageOps.exif_transpose(file))
    except Exception as cause:  # Pillow's decoders raise all kinds.
        raise InputError(
            f"Cannot read the image '{path}': {cause}. Remove or replace it."
        ) from cause


def _pixels(picture: Image.Image) -> Array:
    if picture.mode == "F":
        raise ValueError("its pixels are floats of an unknown range")
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        return np.asarray(np.rint(np.asarray(picture).clip(0, 65535) / 257), np.uint8)
    return np.asarray(picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB"))
