"""Resizes pixels without antialiasing, as OpenCV's INTER_LINEAR does for YOLO's own tools.

Each result mixes the four pixels around its centre, and is within one level of OpenCV's.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from sdk.interface import Array

# How many source values are worked on at a time: few enough to stay in the processor's cache.
_STRIP_VALUES = 2**17


class Interpolation:
    """From one size to another, each as (rows, columns). Results are uint8 (channels, H, W)."""

    def __init__(self, source: tuple[int, int], size: tuple[int, int]) -> None:
        self._size = size
        self._down, self._across = (_neighbours(*pair) for pair in zip(source, size))
        step = source[0] // size[0]
        # Cameras' usual sizes shrink by a whole factor, which slices do faster than indices.
        self._step = step if source == (step * size[0], step * size[1]) else 0

    def resize(self, pixels: Array, with_opencv: bool) -> Array:
        """`with_opencv` allows the use of OpenCV, if the program has already imported it."""
        opencv: Any = sys.modules.get("cv2") if with_opencv else None
        if hasattr(opencv, "resize") and hasattr(opencv, "split"):
            resized = opencv.resize(pixels, self._size[::-1], interpolation=opencv.INTER_LINEAR)
            return np.stack(opencv.split(resized))
        if self._step % 2:
            middle = np.s_[self._step // 2 :: self._step]
            return pixels[middle, middle].transpose(2, 0, 1)
        _, columns, channels = pixels.shape
        lines = pixels.reshape(len(pixels), -1)
        planes = np.empty((channels, *self._size), np.uint8)
        resize = self._averaged if self._step else self._mixed
        height = max(1, _STRIP_VALUES // (columns * channels))
        for top in range(0, self._size[0], height):
            strip = slice(top, top + height)
            planes[:, strip] = resize(lines, strip, channels).transpose(1, 0, 2)
        return planes

    def _averaged(self, lines: Array, strip: slice, channels: int) -> Array:
        """With an even step, each centre lies midway between four pixels."""
        step, first = self._step, self._step // 2 - 1
        sums = lines[first::step][strip].astype(np.uint16)
        sums += lines[first + 1 :: step][strip]
        planes = sums.reshape(len(sums), -1, channels).transpose(0, 2, 1)
        # Along rows: numpy is slow when its inner loop is three channels.
        means = np.add(planes[..., first::step], planes[..., first + 1 :: step], order="C")
        means += 2
        means >>= 2
        return np.asarray(means)

    def _mixed(self, lines: Array, strip: slice, channels: int) -> Array:
        above, below, down = (each[strip] for each in self._down)
        left, right, across = self._across
        # In 256ths of a level, with half a level added so that cutting off the rest rounds.
        weights = np.rint(down * 256).astype(np.uint16)[:, None]
        rows, lower = lines[above].astype(np.uint16), lines[below].astype(np.uint16)
        rows *= 256 - weights
        lower *= weights
        rows += lower
        rows += 128
        planar = np.arange(channels)[:, None]
        mixed = rows.take(left * channels + planar, axis=1) * ((1 - across) / 256)
        mixed += rows.take(right * channels + planar, axis=1) * (across / 256)
        return np.asarray(mixed)


def _neighbours(length: int, size: int) -> tuple[Array, Array, Array]:
    """Return the pixels before and after each result's centre, and the second one's share."""
    centres = ((np.arange(size) + 0.5) * length / size - 0.5).clip(0, length - 1)
    before = centres.astype(np.intp)
    return before, np.minimum(before + 1, length - 1), (centres - before).astype(np.float32)
