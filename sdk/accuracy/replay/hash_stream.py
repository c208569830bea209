"""Random numbers that are the same everywhere. numpy's own may change between its versions.

A stream is the output of SHAKE128 (FIPS 202) for its key in UTF-8, read as little-endian integers.
"""

from __future__ import annotations

import hashlib
import math

import numpy as np

from sdk.interface import Array

_CENTRE = np.float32(2**16 - 1)
_TO_UNIT_VARIANCE = np.float32(math.sqrt(6) / 2**16)


def integers(key: str, count: int, below: int) -> Array:
    """`count` integers from 0 up to `below`: each is 64 bits of the stream, modulo that."""
    return (_words(key, count, "<u8") % np.uint64(below)).astype(np.int64)


def noise(key: str, shape: tuple[int, ...]) -> Array:
    """float32 with mean 0 and variance 1. Each value is the sum of two 16-bit integers, scaled.

    A normal distribution would take a logarithm, whose last bit differs between machines.
    """
    words = _words(key, 2 * math.prod(shape), "<u2").astype(np.float32)
    return np.asarray((words[::2] + words[1::2] - _CENTRE) * _TO_UNIT_VARIANCE).reshape(shape)


def _words(key: str, count: int, dtype: str) -> Array:
    data = hashlib.shake_128(key.encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype)
