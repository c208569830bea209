"""Resizes pixels with an antialiased triangle filter, the one that Pillow calls bilinear.

It takes numpy alone, so a host and a device cannot differ by the libraries that they have. Each
axis is a product with a banded matrix, which is cut into small dense blocks for BLAS to multiply.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sdk.interface import Array

_BLOCK = 8
# OpenBLAS gives a larger product to its own threads, which would then spin against the model's.
_MULTIPLICATIONS = 2**18
# Of the pixels that are held as floats at a time: few enough to stay in the processor's cache.
_STRIP_VALUES = 2**18


class Filter(NamedTuple):
    """Makes `size` pixels along one axis, from the source's `span`."""

    size: int
    span: slice
    # For each block of results: the pixels of the span that it reads, (blocks, taps), and how
    # much each counts for each result, (blocks, taps, _BLOCK).
    reads: Array
    weights: Array


def triangle_filter(length: int, size: int, margin: float) -> Filter:
    """From `length` pixels, less a `margin` at each end, to `size`."""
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
    """Float32 planes (channels, height, width), not rounded, from (rows, columns, channels)."""
    window = pixels[down.span, across.span]
    _, columns, channels = window.shape
    turned = _shrink_and_turn(window, down)
    planes = _shrink_and_turn(turned.reshape(columns, channels, -1), across)
    return planes.reshape(channels, -1, planes.shape[1])[:, : down.size, : across.size]


def _shrink_and_turn(source: Array, along: Filter) -> Array:
    """Filter the first axis and make it the last, so that twice gives planes, with no transpose."""
    blocks, taps = along.reads.shape
    lanes = source[0].size
    result = np.empty((lanes, blocks, _BLOCK), np.float32)
    by_block = result.transpose(1, 0, 2)
    strip = max(1, _STRIP_VALUES // (taps * lanes))
    width = max(1, _MULTIPLICATIONS // (taps * _BLOCK))
    for start in range(0, blocks, strip):
        some = slice(start, start + strip)
        values = source[along.reads[some]].astype(np.float32, copy=False)
        values = values.reshape(-1, taps, lanes).transpose(0, 2, 1)
        for left in range(0, lanes, width):
            part = slice(left, left + width)
            np.matmul(values[:, part], along.weights[some], out=by_block[some, part])
    return result.reshape(lanes, -1)
