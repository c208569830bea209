"""The `.edge` file: a zip of `manifest.json`, `seal.json` and `files/<sha256>`."""

from __future__ import annotations

import hashlib
import shutil
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator

import msgspec

from sdk.base.files import replacing
from sdk.base.text import file_trouble, format_limit, format_size
from sdk.base.zips import ZIP_DAMAGE, open_member, open_zip
from sdk.bundle import BUNDLE_SUFFIX
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import Manifest
from sdk.bundle.release import decode_release
from sdk.bundle.seal import Seal, decode_seal
from sdk.bundle.signing import fingerprint
from sdk.errors import BundleError, EdgeError, InputError, TrustError
from sdk.limits import MAX_MANIFEST_BYTES, MIB

_MANIFEST = "manifest.json"
_SEAL = "seal.json"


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
        self.release = decode_release(self.manifest_bytes, self.read_manifest)

    @property
    def manifest(self) -> Manifest:
        """The manifest of its only model. Raises `InputError` for a release of several."""
        return self.release.member().manifest

    def read_manifest(self, blob: Blob) -> bytes:
        """Return the bytes of one of `release.manifests`."""
        return self._read(f"files/{blob.sha256}")

    def extract(self, blob: Blob, folder: Path) -> Path:
        """Copy one file to `folder`. It appears there only once its hash is right."""
        destination = folder / blob.sha256
        digest, left = hashlib.sha256(), blob.size
        name = f"files/{blob.sha256}"
        with _reading(self._path), open_member(self._archive, name) as source:
            if self._archive.getinfo(name).file_size < blob.size:
                raise _damaged(self._path, f"file {blob.sha256[:8]} is cut short")
            if blob.size > shutil.disk_usage(folder).free:
                raise EdgeError(
                    f"{self._path} holds a file of {format_size(blob.size)}, and {folder} has no "
                    "room for it. Free some of its disk."
                )
            with replacing(destination, _mode(blob in self.release.private_blobs)) as out:
                while left and (block := source.read(min(left, MIB))):
                    digest.update(block)
                    left -= out.write(block)
                if left or digest.hexdigest() != blob.sha256:
                    raise _damaged(self._path, f"file {blob.sha256[:8]} does not match its hash")
        return destination

    def _read(self, name: str) -> bytes:
        with _reading(self._path), open_member(self._archive, name) as file:
            data = file.read(MAX_MANIFEST_BYTES + 1)
        if len(data) > MAX_MANIFEST_BYTES:
            limit = format_limit(MAX_MANIFEST_BYTES)
            raise _damaged(self._path, f"its {name} is over the limit of {limit}")
        return data


@contextmanager
def open_bundle(path: Path) -> Iterator[Bundle]:
    with ExitStack() as stack:
        try:
            with _reading(path):
                archive = stack.enter_context(open_zip(path))
        except OSError as cause:
            raise InputError(file_trouble(cause, "read", path)) from cause
        yield Bundle(archive, path)


def write_bundle(path: Path, manifest_bytes: bytes, seal: Seal, files: Path) -> None:
    """Write a bundle whose files lie in the folder `files`. Equal input gives equal bytes."""
    release = decode_release(manifest_bytes, BlobDirectory(files).read)
    mode = _mode(bool(release.private_blobs))
    with replacing(path, mode) as out, zipfile.ZipFile(out, "w") as archive:
        # A bare ZipInfo has a fixed date.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest_bytes)
        archive.writestr(zipfile.ZipInfo(_SEAL), msgspec.json.encode(seal))
        for blob in release.contents:
            member = zipfile.ZipInfo(f"files/{blob.sha256}")
            member.file_size = blob.size
            with (files / blob.sha256).open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target, MIB)


def is_bundle_path(source: object) -> bool:
    return isinstance(source, (str, Path)) and Path(source).suffix.lower() == BUNDLE_SUFFIX


def _mode(holds_samples: bool) -> int:
    return 0o600 if holds_samples else 0o644


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ZIP_DAMAGE as cause:
        raise _damaged(path, str(cause)) from cause


def _damaged(path: Path, why: str) -> BundleError:
    return BundleError(
        f"{path} is not a whole bundle: {why}. Copy it again, or make it with `edge build`."
    )
