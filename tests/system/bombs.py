"""Small files that are past a limit, or that lie about their size."""

import io
import json
import struct
import zipfile
import zlib
from functools import cache

import numpy as np
import zstandard

from sdk.bundle.blob import Blob
from sdk.bundle.seal import Seal
from sdk.bundle.tensor_file import MAGIC
from sdk.limits import GIB, MIB
from tests.bundles import make_version
from tests.formats import as_json

# Well beyond the memory that a capped process has.
BOMB_BYTES = 2 * GIB


def deflated(head, zeros):
    """`head` and so many zeros. After a full flush a block stands alone, so it can be repeated."""
    packer = zlib.compressobj(wbits=-15)
    first, block = (
        packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH) for data in (head, bytes(MIB))
    )
    return first + block * (zeros // MIB) + packer.flush()


def bomb(head=b"", zeros=BOMB_BYTES, stated=None):
    """A zip's member: its bytes as they are stored, and what the zip's list says of them."""
    size = len(head) + zeros if stated is None else stated
    return deflated(head, zeros), {"compress_type": zipfile.ZIP_DEFLATED, "file_size": size}


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            data, claims = member if isinstance(member, tuple) else (member, {})
            archive.writestr(name, data)
            for field, value in claims.items():
                setattr(archive.getinfo(name), field, value)
    return file.getvalue()


@cache
def endless_index():
    """A zip whose list has as many entries as fit in 100 MiB."""
    whole = zipped({"x.npy": b""})
    start, end = whole.index(b"PK\1\2"), whole.index(b"PK\5\6")
    index = whole[start:end] * (100 * MIB // (end - start))
    size = struct.pack("<I", len(index))
    return whole[:start] + index + whole[end : end + 12] + size + whole[end + 16 :]


def bundle_members(keys, folder, change=lambda manifest, members: None):
    """What `change` makes of a good bundle, with a good signature."""
    manifest = json.loads(make_version(folder, 2))
    members = {f"files/{path.name}": path.read_bytes() for path in sorted(folder.iterdir())}
    change(manifest, members)
    data = json.dumps(manifest).encode()
    seal = Seal.of(Blob.of_bytes(data).sha256, keys.fleet, keys.deploy, keys.chain)
    return {"manifest.json": data, "seal.json": json.dumps(as_json(seal)).encode(), **members}


def tensors(shape=(1, 4), size=16, samples=1, length=None):
    header = json.dumps([{"name": "x", "dtype": "float32", "shape": shape, "size": size}]).encode()
    return MAGIC + (struct.pack("<I", length or len(header)) + header + bytes(16)) * samples


def parcel(size, frame=b"", spans=0, length=None):
    header = struct.pack("<4sBQQI", b"EDGZ", 1, size, 0, spans)
    return header + struct.pack("<I", length or len(frame)) + frame


def zstd_bomb(stated):
    """A frame of run-length blocks, which says that it holds `stated` bytes."""
    block = 128 * 1024
    runs = [(block << 3 | 2 | last).to_bytes(3, "little") + b"\0" for last in (0, 1)]
    header = zstandard.FRAME_HEADER + b"\xc0\x50" + struct.pack("<Q", stated)
    return header + runs[0] * (BOMB_BYTES // block - 1) + runs[1]


def npy(shape, dtype="<f4"):
    """Only the header."""
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def png(width, height):
    """Black, in one bit a pixel."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT" + zlib.compress(bytes(min(height * (width // 8 + 2), 24 * MIB)), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND")
