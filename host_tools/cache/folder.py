"""The folder that keeps the results of build steps: records by key, and files by their hashes.

It needs no lock. Everything appears by a rename and is checked against a hash when it is read, so
whatever is damaged, half written or evicted by another build is simply not found.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from host_tools.base.paths import make_private
from sdk.base.files import TEMPORARY_SUFFIX
from sdk.base.formats import decode_versioned
from sdk.bundle.blob import Blob
from sdk.errors import EdgeError
from sdk.limits import GIB, MAX_CACHE_BYTES, MIB

# A cache must never be what fills the disk.
_SPARE_BYTES = GIB
_BLOCK_BYTES = 4096
_FORMAT = 1


class Record(msgspec.Struct, kw_only=True):
    format: int = _FORMAT
    # The step's result, as JSON. It names the files.
    result: msgspec.Raw
    files: dict[str, Blob]


class CacheFolder:
    def __init__(self, path: Path, limit: int = MAX_CACHE_BYTES) -> None:
        self.path, self._limit = path, limit

    def take(self, key: str, into: Path) -> Record | None:
        """Copy a record's files to the folder `into`. None if any part is missing or damaged."""
        try:
            checksum, _, body = (self.path / f"{key}.step").read_bytes().partition(b"\n")
            if checksum != _checksum(key, body):
                return None
            record = decode_versioned(body, Record, _FORMAT, "A cached step")
            for name, blob in record.files.items():
                _copy_checked(self.path / blob.sha256, into / Path(name).name, blob)
        except (OSError, EdgeError):
            return None
        for name in (f"{key}.step", *(blob.sha256 for blob in record.files.values())):
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(self.path / name)
        return record

    def put(self, key: str, result: bytes, files: Mapping[Path, Blob]) -> None:
        """Store a result. Raises `OSError`, also if it would evict most others."""
        size = sum(blob.size for blob in files.values())
        if size > self._limit / 2:
            raise OSError("the step's files are too large for it")
        make_private(self.path)  # It holds the user's samples.
        if shutil.disk_usage(self.path).free < size + _SPARE_BYTES:
            raise OSError("the disk is nearly full")
        for path, blob in files.items():
            with path.open("rb") as source, _write_atomically(self.path / blob.sha256) as copy:
                shutil.copyfileobj(source, copy, MIB)
        named = {path.name: blob for path, blob in files.items()}
        body = msgspec.json.encode(Record(result=msgspec.Raw(result), files=named))
        with _write_atomically(self.path / f"{key}.step") as file:
            file.write(_checksum(key, body) + b"\n" + body)
        self._evict()

    def _evict(self) -> None:
        """Remove the least recently used files, which in time include those of a killed build."""
        found = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                found.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
        total = 0
        for _, size, path in sorted(found, reverse=True):
            total += size
            if total > self._limit:
                with contextlib.suppress(OSError):
                    Path(path).unlink()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


def _copy_checked(source: Path, destination: Path, blob: Blob) -> None:
    digest = hashlib.sha256()
    with source.open("rb") as file, _write_atomically(destination) as copy:
        while block := file.read(MIB):
            digest.update(block)
            copy.write(block)
        if digest.hexdigest() != blob.sha256:
            raise OSError(f"{source} is damaged")


@contextlib.contextmanager
def _write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically, without `replacing`'s fsync. The hash detects what a crash lost."""
    temporary = path.with_name(f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("xb") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
