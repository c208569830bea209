"""A capture's file: a line of JSON, and then a compressed tensor file of three samples."""

from __future__ import annotations

import io
import secrets
from typing import NamedTuple

import msgspec
import numpy as np
import zstandard
from msgspec.structs import replace

from sdk.base.formats import decode_versioned
from sdk.base.text import format_limit
from sdk.bundle.tensor_file import read_samples, write_samples
from sdk.captures.record import CAPTURE_FORMAT, About
from sdk.errors import BundleError, InputError, TrustError
from sdk.interface import Array, Tensors
from sdk.limits import MAX_CAPTURE_BYTES, MAX_IMAGE_SIDE, MIB

_PICTURE = "picture"


class Capture(NamedTuple):
    about: About
    # uint8 pixels, as (height, width, 3) in RGB order or as (height, width).
    picture: Array | None
    # Empty if preparing the picture gives them. Otherwise a picture is only there to be looked at.
    inputs: Tensors
    # Empty if the suggestions stand for them.
    outputs: Tensors

    def encode(self) -> bytes:
        tensors, picture = io.BytesIO(), {} if self.picture is None else {_PICTURE: self.picture}
        write_samples(tensors, (picture, self.inputs, self.outputs))
        if tensors.tell() > MAX_CAPTURE_BYTES:
            raise InputError(f"A capture may take up to {format_limit(MAX_CAPTURE_BYTES)}.")
        about = msgspec.json.encode(replace(self.about, salt=secrets.token_hex(16)))
        return b"\n".join((about, zstandard.ZstdCompressor().compress(tensors.getbuffer())))

    @classmethod
    def decode(cls, data: bytes) -> Capture:
        """Raise `TrustError` unless `data` is a whole capture within the limits."""
        line, _, packed = data.partition(b"\n")
        about = decode_versioned(line[:MIB], About, CAPTURE_FORMAT, "the capture", TrustError)
        try:
            with zstandard.ZstdDecompressor().stream_reader(packed) as reader:
                tensors = reader.read(MAX_CAPTURE_BYTES)
            samples = read_samples(io.BytesIO(tensors), len(tensors))
            picture, inputs, outputs = samples
        except (zstandard.ZstdError, BundleError, ValueError) as cause:
            raise TrustError("the capture's tensors are damaged or too large.") from cause
        if any(map(_is_too_wide, (*inputs.values(), *outputs.values()))):
            raise TrustError("the capture's texts are too large.")
        pixels = picture.get(_PICTURE)
        if not (bool(inputs) if pixels is None else _is_picture(pixels)):
            raise TrustError("the capture holds no valid input.")
        return cls(about, pixels, inputs, outputs)


def _is_too_wide(array: Array) -> bool:
    """In an .npz, each text takes as much room as the longest."""
    longest = max(map(len, array.flat), default=0) if array.dtype == object else 0
    return 4 * longest * array.size > MAX_CAPTURE_BYTES


def _is_picture(pixels: Array) -> bool:
    has_sides = pixels.ndim >= 2 and all(0 < side <= MAX_IMAGE_SIDE for side in pixels.shape[:2])
    return has_sides and pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,))
