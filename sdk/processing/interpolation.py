"""Resizes pixels without antialiasing, as OpenCV's INTER_LINEAR does for YOLO's own tools.

Each result mixes the four pixels around its centre, in the integer arithmetic of OpenCV's own code.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from sdk.interface import Array

# How many source values are worked on at a time: few enough to stay in the processor's cache.
_STRIP_VALUES = 2**17
# Two neighbours' weights add up to this.
_WHOLE = 2048


class Interpolation:
    """From one size to another, each as (rows, columns). Results are uint8 (channels, H, W)."""

    def __init__(self, source: tuple[int, int], size: tuple[int, int]) -> None:
        self._size = size
        self._down, self._across = (_neighbours(*pair) for pair in zip(source, size))
        step = source[0] // size[0]
        # Cameras' usual sizes shrink by a whole factor, which slices do faster than indices.
        self._step = step if source == (step * size[0], step * size[1]) else 0
        # By the number of channels. None after one frame, since that size may never come again.
        self._opencv_agrees: dict[int, bool | None] = {}

    def resize(self, pixels: Array) -> Array:
        """An OpenCV that the program has imported is faster, and is used if it changes nothing."""
        opencv = sys.modules.get("cv2")
        if hasattr(opencv, "resize") and self._agrees(opencv, pixels.shape):
            return self._with_opencv(opencv, pixels)
        return self._with_numpy(pixels)

    def _agrees(self, opencv: Any, shape: tuple[int, ...]) -> bool:
        """Some builds hand some sizes to a processor's own library, which rounds differently."""
        known, channels = self._opencv_agrees, shape[2]
        if channels not in known:
            known[channels] = None
        elif known[channels] is None:
            noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            theirs = self._with_opencv(opencv, noise)
            known[channels] = np.array_equal(theirs, self._with_numpy(noise))
        return bool(known[channels])

    def _with_opencv(self, opencv: Any, pixels: Array) -> Array:
        resized = opencv.resize(pixels, self._size[::-1], interpolation=opencv.INTER_LINEAR)
        planes = np.empty((pixels.shape[2], *self._size), np.uint8)
        opencv.split(resized, list(planes))
        return planes

    def _with_numpy(self, pixels: Array) -> Array:
        if self._step % 2:
            middle = np.s_[self._step // 2 :: self._step]
            return pixels[middle, middle].transpose(2, 0, 1)
        _, columns, channels = pixels.shape
        lines = pixels.reshape(len(pixels), -1)
        planes = np.empty((channels, *self._size), np.uint8)
        resize = self._averaged if self._step else self._mixed
        height = max(1, _STRIP_VALUES // (columns * channels * (1 if self._step else 2)))
        for top in range(0, self._size[0], height):
            strip = slice(top, top + height)
            planes[:, strip] = resize(lines, strip, channels).transpose(1, 0, 2)
        return planes

    def _averaged(self, lines: Array, strip: slice, channels: int) -> Array:
        """With an even step, each centre lies midway between four pixels."""
        step, first = self._step, self._step // 2 - 1
        sums = lines[first::step][strip].astype(np.uint16, order="C")
        sums += lines[first + 1 :: step][strip]
        # Adding every pixel to the next is faster than picking out the pairs that are needed.
        means = np.empty_like(sums)
        np.add(sums.ravel()[:-channels], sums.ravel()[channels:], out=means.ravel()[:-channels])
        means += 2
        means >>= 2
        return means.reshape(len(means), -1, channels).transpose(0, 2, 1)[..., first::step]

    def _mixed(self, lines: Array, strip: slice, channels: int) -> Array:
        (left, right), (to_left, to_right) = self._across
        rows, weights = (each[:, strip] for each in self._down)
        read, planar = lines[rows], np.arange(channels)[:, None]
        mixed = read.take(left * channels + planar, axis=2) * to_left
        mixed += read.take(right * channels + planar, axis=2) * to_right
        # OpenCV drops bits at these three points, and each shows in the result.
        mixed >>= 4
        mixed *= weights[..., None, None]
        mixed >>= 16
        sums = mixed[0] + mixed[1]
        sums += 2
        sums >>= 2
        return np.asarray(sums)


def _neighbours(length: int, size: int) -> tuple[Array, Array]:
    """Return the pixels before and after each result's centre, and their weights: (2, size)."""
    centres = ((np.arange(size) + 0.5) * (1 / (size / length)) - 0.5).astype(np.float32)
    before = np.floor(centres)
    places = np.stack([before, before + 1]).clip(0, length - 1).astype(np.intp)
    share = centres - before
    return places, np.rint(np.stack([1 - share, share]) * _WHOLE).astype(np.int32)
