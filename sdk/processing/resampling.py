"""Resizes pixels with an antialiased triangle filter, the one that Pillow calls bilinear.

It takes numpy alone, so a host and a device cannot differ by the libraries that they have. Each
axis is a product with a banded matrix, which is cut into small dense blocks for BLAS to multiply.
"""

from __future__ import annotations

import math
import threading
from typing import NamedTuple

import numpy as np

from sdk.interface import Array

_BLOCK = 8
# OpenBLAS gives a larger product to its own threads, which would then spin against the model's.
_MULTIPLICATIONS = 2**18
# How many values are held as floats at a time: few enough to stay in the processor's cache.
_STRIP_VALUES = 2**18
_MOST_BUFFERED_VALUES = 2**23

# Each thread keeps its working arrays: fresh pages for every frame cost more than the arithmetic.
_buffers = threading.local()


class Filter(NamedTuple):
    """Makes `size` pixels along one axis, from the source's `span`."""

    size: int
    span: slice
    # For each block of results: the pixels of the span that it reads, (blocks, taps), and how
    # much each counts for each result, (blocks, taps, _BLOCK).
    reads: Array
    weights: Array


def triangle_filter(length: int, size: int, margin: float) -> Filter:
    """Return the filter from `length` pixels, less a `margin` at each end, to `size` pixels."""
    step = (length - 2 * margin) / size
    reach = max(step, 1.0)
    # The last block is filled up with repeats of the last result.
    results = np.minimum(np.arange(-(-size // _BLOCK) * _BLOCK), size - 1)
    centres = (margin + (results + 0.5) * step - 0.5).reshape(-1, 1, _BLOCK)
    first = np.maximum(np.floor(centres[:, 0, 0] - reach) + 1, 0).astype(np.intp)
    stop = np.minimum(np.ceil(centres[:, 0, -1] + reach), length).astype(np.intp)
    taps = int((stop - first).max())
    reads = np.minimum(first, stop[-1] - taps)[:, None] + np.arange(taps)
    weights = np.maximum(1 - np.abs(reads[..., None] - centres) / reach, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    start = int(reads.min())
    return Filter(size, slice(start, int(stop[-1])), reads - start, weights.astype(np.float32))


def resample(pixels: Array, down: Filter, across: Filter) -> Array:
    """Resize (rows, columns, channels) to unrounded float32 planes (channels, height, width).

    They are valid until this thread's next call.
    """
    window = pixels[down.span, across.span]
    _, columns, channels = window.shape
    blocks, taps = down.reads.shape
    planes = _working_array("planes", channels, blocks * _BLOCK, across.size)
    strip = max(1, _STRIP_VALUES // (max(taps, _BLOCK) * columns * channels))
    for start in range(0, blocks, strip):
        some = slice(start, start + strip)
        rows = _working_array("read", *down.reads[some].shape, columns, channels)
        rows[...] = window[down.reads[some]]
        turned = _filter_and_turn(rows, down.weights[some]).reshape(columns, -1)
        read = _working_array("read", *across.reads.shape, turned.shape[1])
        turned.take(across.reads, axis=0, out=read, mode="clip")  # Any other mode makes a copy.
        done = _filter_and_turn(read, across.weights).reshape(channels, len(rows) * _BLOCK, -1)
        planes[:, start * _BLOCK : (start + strip) * _BLOCK] = done[..., : across.size]
    return planes[:, : down.size]


def _filter_and_turn(read: Array, weights: Array) -> Array:
    """From (blocks, taps, ...) to (..., blocks, _BLOCK): done twice, it leaves planes of colour."""
    blocks, taps, _ = weights.shape
    lines = read.reshape(blocks, taps, -1).transpose(0, 2, 1)
    result = _working_array("filtered", lines.shape[1], blocks, _BLOCK)
    width = max(1, _MULTIPLICATIONS // (taps * _BLOCK))
    for left in range(0, len(result), width):
        part = slice(left, left + width)
        np.matmul(lines[:, part], weights, out=result[part].transpose(1, 0, 2))
    return result


def _working_array(name: str, *shape: int) -> Array:
    size = math.prod(shape)
    array: Array | None = getattr(_buffers, name, None)
    if array is None or array.size < size:
        array = np.empty(size, np.float32)
        if size <= _MOST_BUFFERED_VALUES:
            setattr(_buffers, name, array)
    return array[:size].reshape(shape)
