"""The codec's blocks of numbers. They stand apart so that plain decompression loads no numpy."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np
import zstandard

from sdk.interface import Array
from sdk.transfer.codec_frames import malformed, pack_frame, read_exactly, read_frame

_SAME, _DIFFERENCES, _NUMBERS = b"\0", b"\1", b"\2"
_GROUPINGS = (1, 2, 4)
# In noise a match costs more than its bytes do, so the first of these hardly looks for any.
_TUNINGS = (
    zstandard.ZstdCompressionParameters.from_level(1, hash_log=6, min_match=7),
    zstandard.ZstdCompressionParameters.from_level(3),
)


def pack_block(data: bytes, base: bytes, width: int) -> bytes:
    if data == base:
        return _SAME
    signed = f"<i{width}"
    differences = np.frombuffer(data, signed) - np.frombuffer(base, signed)
    # 0, -1, 1, -2... become 0, 1, 2, 3..., so that high bits stay 0.
    zigzag = np.asarray((differences << 1) ^ (differences >> (8 * width - 1)), signed)
    # Against weights that were trained anew, differences are larger than the numbers.
    choices = {_DIFFERENCES: zigzag.view(np.uint8), _NUMBERS: np.frombuffer(data, np.uint8)}
    return min(
        (
            mode + b"".join(map(_pack_plane, numbers.reshape(-1, width).T))
            for mode, numbers in choices.items()
        ),
        key=len,
    )


def read_block(packed: BinaryIO, base: bytes, width: int) -> bytes:
    mode = read_exactly(packed, 1)
    if mode == _SAME:
        return base
    if mode not in (_DIFFERENCES, _NUMBERS):
        raise malformed(f"a block has mode {mode[0]}")
    unsigned = f"<u{width}"
    planes = [_read_plane(packed, len(base) // width) for _ in range(width)]
    numbers = np.stack(planes, axis=1).ravel().view(unsigned)
    if mode == _DIFFERENCES:
        numbers = np.frombuffer(base, unsigned) + ((numbers >> 1) ^ -(numbers & 1))
    return np.asarray(numbers, unsigned).tobytes()


def _pack_plane(plane: Array) -> bytes:
    def pack(count: int) -> bytes:
        members = np.pad(plane, (0, -len(plane) % count)).reshape(-1, count).T
        frames = (_smallest_frame(row.tobytes()) for row in _transpose_bits(list(members)))
        return bytes([count]) + b"".join(frames)

    whole = pack(1)
    # Grouping helps only where most bytes are tiny.
    return min(map(pack, _GROUPINGS), key=len) if len(whole) < 0.4 * len(plane) else whole


def _read_plane(packed: BinaryIO, size: int) -> Array:
    (count,) = read_exactly(packed, 1)
    if count not in _GROUPINGS:
        raise malformed(f"a plane has {count} frames")
    rows = [np.frombuffer(read_frame(packed, -(-size // count)), np.uint8) for _ in range(count)]
    return np.stack(_transpose_bits(rows), axis=1).ravel()[:size]


def _transpose_bits(rows: list[Array]) -> list[Array]:
    """Field j of row k becomes field k of row j, a byte having as many fields as there are rows."""
    shifts = range(0, 8, 8 // len(rows))
    mask = (1 << shifts.step) - 1
    return [
        np.bitwise_or.reduce([((row >> source) & mask) << to for row, to in zip(rows, shifts)])
        for source in shifts
    ]


def _smallest_frame(data: bytes) -> bytes:
    compressors = (zstandard.ZstdCompressor(compression_params=each) for each in _TUNINGS)
    return min((pack_frame(data, compressor) for compressor in compressors), key=len)
