"""The codec's frames: zstd data with a length before it, read within fixed bounds."""

from __future__ import annotations

import struct
from typing import BinaryIO

import zstandard

from sdk.errors import BundleError
from sdk.limits import KIB

_LENGTH = struct.Struct("<I")


def pack_frame(data: bytes, compressor: zstandard.ZstdCompressor) -> bytes:
    frame = compressor.compress(data)
    return _LENGTH.pack(len(frame)) + frame


def read_frame(
    packed: BinaryIO, size: int, dictionary: zstandard.ZstdCompressionDict | None = None
) -> bytes:
    (length,) = _LENGTH.unpack(read_exactly(packed, _LENGTH.size))
    if length > 2 * size + KIB:
        raise malformed("a frame is too long")
    frame = read_exactly(packed, length)
    try:
        # Checked first, since zstd allocates whatever size a frame states.
        if zstandard.frame_content_size(frame) != size:
            raise malformed("a frame has the wrong size")
        return zstandard.ZstdDecompressor(dictionary).decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as cause:
        raise malformed(str(cause)) from cause


def read_exactly(packed: BinaryIO, length: int) -> bytes:
    data = packed.read(length)
    if len(data) < length:
        raise malformed("it ends early")
    return data


def malformed(cause: str) -> BundleError:
    return BundleError(f"The encoded file is malformed: {cause}. Fetch it again.")
