"""The figures of one picture: brightness, contrast, sharpness and colour."""

from __future__ import annotations

import math

import numpy as np

from sdk.bundle.baseline import Pixels
from sdk.drift.figures import TensorSummary
from sdk.interface import Array

# About this many rows and columns are read, so a large picture costs little more than a small one.
_LINES = 48
# Shades run from 0 to 1. Two that are closer than this are the same 8-bit value.
_SAME_SHADE = 0.002
# A picture whose shades vary by less than this shows nothing. Below `_BLACK`, it is black.
_FLAT, _BLACK = 0.008, 0.08
# Padding that nobody recorded is known by its edge, along which the picture differs from it.
_EDGE_SHARE = 0.9
# Fine detail is compared with the change over this many pixels.
_COARSE = 4
SMALLEST_SIDE = 4 * _COARSE


def summarise_picture(planes: Array, pixels: Pixels) -> TensorSummary:
    """`planes` has the shape (channels, height, width), and the model's own values."""
    planes = planes[:3]
    black, white = np.array([pixels.black, pixels.white], np.float32).reshape(2, -1, 1, 1)

    def shades(part: Array) -> Array:
        return np.asarray((part.astype(np.float32) - black) / (white - black))

    def lines(part: Array) -> Array:
        """Evenly spaced rows, at their full resolution."""
        return shades(part[:, :: max(1, part.shape[1] // _LINES)])

    rows, columns = lines(planes), lines(planes.swapaxes(1, 2))
    # A letterbox pads the last pixel, whether it centres the picture or not.
    corner = shades(planes[:, -1:, -1:])
    if pixels.padding is None or np.allclose(corner, pixels.padding, atol=_SAME_SHADE):
        down, across = _content(columns, corner), _content(rows, corner)
        inside = planes[:, down, across]
        if inside.shape != planes.shape and min(inside.shape[1:]) > _COARSE:
            parts = lines(inside), lines(inside.swapaxes(1, 2))
            if pixels.padding is not None or all(_has_edges(part, corner) for part in parts):
                rows, columns = parts
    return _summarise(rows, columns, pixels)


def _content(lines: Array, padding: Array) -> slice:
    """The stretch along the lines that lies between any padding at their ends."""
    found = np.flatnonzero((np.abs(lines - padding) > _SAME_SHADE).any(axis=(0, 1)))
    return slice(found[0], found[-1] + 1) if len(found) else slice(None)


def _has_edges(lines: Array, padding: Array) -> bool:
    """Tell a picture within padding from an object on a plain ground."""
    differs = (np.abs(lines[:, :, [0, -1]] - padding) > _SAME_SHADE).any(axis=0)
    return bool(differs.mean() >= _EDGE_SHARE)


def _summarise(rows: Array, columns: Array, pixels: Pixels) -> TensorSummary:
    grey = rows.mean(axis=0)
    brightness, variation = float(grey.mean()), float(grey.std())
    # The other figures are relative to this, so that less light changes only the brightness.
    light = max(brightness, 0) + _SAME_SHADE
    figures = {"brightness": brightness, "contrast": variation / light}
    is_flat = variation < _FLAT
    if not is_flat and min(rows.shape[2], columns.shape[2]) > _COARSE:
        figures["sharpness"] = math.sqrt(_detail(grey) * _detail(columns.mean(axis=0)))
    if len(rows) == 3 and not is_flat:
        figures["colour"] = float((rows.max(axis=0) - rows.min(axis=0)).mean()) / light
        tint = float((rows[0] - rows[2]).mean()) / light
        figures["tint" if pixels.order else "balance"] = -tint if pixels.order == "bgr" else tint
    blank = "black" if brightness < _BLACK else "blank"
    return TensorSummary(figures, blank=blank if is_flat else None)


def _detail(lines: Array) -> float:
    """The finest detail against coarser changes. Blur lowers it, while light and fog do not."""
    fine = np.square(np.diff(lines, 2)).mean()
    coarse = np.square(lines[:, _COARSE:] - lines[:, :-_COARSE]).mean()
    return math.sqrt(fine / (coarse + _SAME_SHADE**2))
