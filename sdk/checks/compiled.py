"""Carries the checks' model for the Edge TPU from the host, which compiles it, to the device."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Mapping

from sdk.base.text import format_limit
from sdk.bundle.blob import Blob
from sdk.errors import EdgeError, UnavailableError
from sdk.limits import KIB, MIB

VARIANT = "edgetpu-int8"
SOURCE = Path(__file__).with_name("models") / "pair.int8.tflite"
# Half a message, since it travels as base64.
_PACKED_BYTES, _UNPACKED_BYTES = 60 * KIB, 4 * MIB


def pack(compiled: Path) -> dict[str, bytes]:
    """Key the file by the digest of its source, which another release may have changed."""
    data = zlib.compress(compiled.read_bytes(), 9)
    if len(data) > _PACKED_BYTES:
        raise EdgeError(f"The compiled model is over {format_limit(_PACKED_BYTES)} when packed.")
    return {Blob.of_file(SOURCE).sha256: data}


def unpack(packed: Mapping[str, bytes], path: Path) -> Path:
    data = packed.get(Blob.of_file(SOURCE).sha256)
    if data is None:
        raise UnavailableError(
            "The host sent no model that is compiled for the Edge TPU. Run `edge doctor --device "
            "NAME --deep` on a host that has the Edge TPU compiler and this release of edgeship."
        )
    stream = zlib.decompressobj()
    path.write_bytes(stream.decompress(data, _UNPACKED_BYTES))
    if not stream.eof:
        limit = format_limit(_UNPACKED_BYTES)
        raise EdgeError(f"The compiled model that the host sent is cut short, or over {limit}.")
    return path
