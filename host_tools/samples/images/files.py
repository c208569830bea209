"""Reads image files into the uint8 pixels that a camera would give."""

import warnings
from pathlib import Path

from PIL import Image

from sdk.errors import InputError
from sdk.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from sdk.processing.pictures import Picture, decode_picture

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
# Whatever a file is called, only these decoders see it: others start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_TOO_LARGE = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels, or {MAX_IMAGE_SIDE:,} a side"


def read_picture(path: Path) -> Picture:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"):
            return decode_picture(path, formats, _admit)
    except Exception as cause:  # Pillow's decoders raise all kinds.
        is_large = isinstance(cause, Image.DecompressionBombError)
        why = _TOO_LARGE if is_large else getattr(cause, "strerror", None) or cause
        raise InputError(f"Cannot read the image '{path}': {why}. Remove or replace it.") from cause


def _admit(width: int, height: int) -> None:
    # Pillow's own limit is a global, which some libraries lift.
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise Image.DecompressionBombError
