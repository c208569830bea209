"""Decodes an image file into the uint8 pixels that a camera would give.

Samples and HTTP's pictures both come through here. Apps do not, since it needs Pillow.
"""

from __future__ import annotations

from pathlib import Path
from typing import IO, Callable, NamedTuple, Sequence

import numpy as np
from PIL import Image, ImageFile, ImageOps

from sdk.errors import InputError
from sdk.interface import Array

# White, for a sensor of 8, 10, 12 or 14 bits.
_SHORT_WHITES = (255, 1023, 4095, 16383)


class Picture(NamedTuple):
    # Upright uint8 pixels, grey or RGB.
    pixels: Array
    # The greatest value in a 16-bit file that may use fewer bits. None for other files.
    peak: int | None


def decode_picture(
    source: Path | IO[bytes], formats: Sequence[str], admit: Callable[[int, int], None]
) -> Picture:
    """Transparency is dropped, as training code drops it. Pillow's decoders raise all kinds.

    `admit` gets the width and height before any pixel is decoded, and raises to refuse them.
    """
    with Image.open(source, formats=list(formats)) as file:
        admit(*file.size)
        is_deep = _has_16_bits(file)  # Decoding forgets this.
        return _picture(ImageOps.exif_transpose(file), is_deep)


def check_depth(peaks: Sequence[tuple[str, int]]) -> None:
    """Refuse 16-bit files, given by name and peak, that a sensor of fewer bits filled.

    One dark file among bright ones is a dark scene, unless several stop at the same white.
    """
    short = [(name, peak) for name, peak in peaks if peak in _SHORT_WHITES]
    if peaks and max(peak for _, peak in peaks) <= _SHORT_WHITES[-1]:
        short = list(peaks)
    elif len(short) < 2:
        return
    peak = max(peak for _, peak in short)
    bits = next(white for white in _SHORT_WHITES if peak <= white).bit_length()
    others = f" and {len(short) - 1} more" if len(short) > 1 else ""
    raise InputError(
        f"Only {bits} of the 16 bits are used in {short[0][0]}{others}, so it is not known which "
        "value is white. Save the images with 8 bits, scaled as the app scales its frames."
    )


def _has_16_bits(file: ImageFile.ImageFile) -> bool:
    """Whether the file has 16 bits. Pillow decodes colour to 8, so its decoder's arguments tell."""
    layout = file.tile[0][3] if file.tile else None
    if file.format == "PPM" and isinstance(layout, tuple) and layout[-1] > 1:
        return bool(layout[-1] == 65535)  # Any other white is stated, and Pillow scales by it.
    return file.mode.startswith("I") or (file.format in ("PNG", "TIFF") and ";16" in str(layout))


def _picture(image: Image.Image, is_deep: bool) -> Picture:
    if image.mode == "F":
        raise ValueError("its pixels are floats of an unknown range")
    if not image.mode.startswith("I"):
        pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
        # The low byte is lost, so assume 128, which cannot be mistaken for a sensor's white.
        return Picture(pixels, int(pixels.max()) * 256 + 128 if is_deep else None)
    values = np.asarray(image)  # Pillow's own conversion clips 16-bit grey to white.
    if values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are negative or have over 16 bits, so white is not known")
    # Fewer bits that were shifted or stretched to fill the 16 are right as they are.
    is_widened = not (values % 16).any() or not (values % 257).any()
    peak = int(values.max()) if is_deep and not is_widened else None
    return Picture(np.asarray(np.rint(values / 257), np.uint8), peak)
