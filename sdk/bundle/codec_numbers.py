"""The codec's arithmetic. It stands apart so that plain decompression loads no numpy."""

from __future__ import annotations

from typing import Sequence

import numpy as np


def subtract(data: bytes, base: bytes, width: int) -> bytes:
    """Wrapping differences, coded 0, -1, 1, -2... as 0, 1, 2, 3... so that high bytes stay 0."""
    signed = f"<i{width}"
    differences = np.frombuffer(data, signed) - np.frombuffer(base, signed)
    coded = (differences << 1) ^ (differences >> (8 * width - 1))
    return np.asarray(coded, signed).tobytes()


def add(differences: bytes, base: bytes, width: int) -> bytes:
    """Undo `subtract`."""
    unsigned = f"<u{width}"
    coded = np.frombuffer(differences, unsigned)
    numbers = np.frombuffer(base, unsigned) + ((coded >> 1) ^ -(coded & 1))
    return np.asarray(numbers, unsigned).tobytes()


def split(data: bytes, width: int) -> list[bytes]:
    """The first byte of every number, then the second, and so on."""
    return [plane.tobytes() for plane in np.frombuffer(data, np.uint8).reshape(-1, width).T]


def join(planes: Sequence[bytes]) -> bytes:
    """Undo `split`."""
    return np.stack([np.frombuffer(plane, np.uint8) for plane in planes], axis=1).tobytes()
