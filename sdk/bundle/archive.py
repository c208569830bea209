"""The `.edge` file: a zip of `manifest.json`, `seal.json` and `files/<sha256>`."""

from __future__ import annotations

import hashlib
import shutil
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator

import msgspec

from sdk.bundle.manifest import Blob, decode_manifest
from sdk.bundle.seal import Seal, decode_seal
from sdk.bundle.signing import fingerprint
from sdk.errors import BundleError, InputError, TrustError
from sdk.files import replacing
from sdk.limits import MAX_BUNDLE_FILES, MAX_MANIFEST_BYTES, MIB

BUNDLE_SUFFIX = ".edge"
_MANIFEST = "manifest.json"
_SEAL = "seal.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, UnicodeDecodeError)


class Bundle:
    """An open bundle that matches its own signature. Whether to trust the signer is left open."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._archive = archive
        self._path = path
        self.manifest_bytes = self._read(_MANIFEST)
        self.version = Blob.of_bytes(self.manifest_bytes).sha256
        self.seal = decode_seal(self._read(_SEAL), f"{path}'s seal")
        self.signer = fingerprint(self.seal.signed.key)
        try:
            self.seal.verify(self.version, self.seal.fleet, [self.seal.signed.key])
        except TrustError as cause:
            raise _damaged(path, "its manifest does not match its signature") from cause
        self.manifest = decode_manifest(self.manifest_bytes)
        if len(self.manifest.blobs) > MAX_BUNDLE_FILES:
            raise _damaged(path, f"it names over {MAX_BUNDLE_FILES} files")

    def extract(self, blob: Blob, folder: Path) -> Path:
        """Copy one file to `folder`. It appears there only once its hash is right."""
        destination = folder / blob.sha256
        digest, left = hashlib.sha256(), blob.size
        with _reading(self._path), replacing(destination) as out:
            with self._open(f"files/{blob.sha256}") as source:
                while left and (block := source.read(min(left, MIB))):
                    digest.update(block)
                    left -= out.write(block)
            if left or digest.hexdigest() != blob.sha256:
                raise _damaged(self._path, f"file {blob.sha256[:8]} does not match its hash")
        return destination

    def _open(self, name: str) -> IO[bytes]:
        member = self._archive.getinfo(name)
        # zipfile unpacks bzip2 and LZMA whole, so a few bytes of either could fill the memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _damaged(self._path, f"its {name} has a compression other than deflate")
        if not 0 <= member.header_offset < self._archive.start_dir:
            raise _damaged(self._path, f"its {name} lies outside it")
        return self._archive.open(member)

    def _read(self, name: str) -> bytes:
        with _reading(self._path), self._open(name) as file:
            data = file.read(MAX_MANIFEST_BYTES + 1)
        if len(data) > MAX_MANIFEST_BYTES:
            raise _damaged(self._path, f"its {name} is over {MAX_MANIFEST_BYTES} bytes")
        return data


@contextmanager
def open_bundle(path: Path) -> Iterator[Bundle]:
    try:
        file = path.open("rb")
    except OSError as cause:
        raise InputError(f"Cannot read {path}: {cause.strerror}. Check the path.") from cause
    with file:
        try:
            archive = zipfile.ZipFile(file)
        except (*_DAMAGE, OSError, ValueError, OverflowError) as cause:  # From a wild seek.
            raise _damaged(path, str(cause)) from cause
        with archive:
            yield Bundle(archive, path)


def write_bundle(path: Path, manifest_bytes: bytes, seal: Seal, files: Path) -> None:
    """Write a bundle whose files lie in the folder `files`. Equal input gives equal bytes."""
    with replacing(path) as out, zipfile.ZipFile(out, "w") as archive:
        # A bare ZipInfo has a fixed date.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest_bytes)
        archive.writestr(zipfile.ZipInfo(_SEAL), msgspec.json.encode(seal))
        for blob in decode_manifest(manifest_bytes).blobs:
            member = zipfile.ZipInfo(f"files/{blob.sha256}")
            member.file_size = blob.size
            with (files / blob.sha256).open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target, MIB)


def is_bundle_path(source: object) -> bool:
    return isinstance(source, (str, Path)) and Path(source).suffix.lower() == BUNDLE_SUFFIX


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as cause:
        raise _damaged(path, str(cause).strip('"')) from cause


def _damaged(path: Path, why: str) -> BundleError:
    return BundleError(
        f"{path} is not a whole bundle: {why}. Copy it again, or make it with `edge build`."
    )
