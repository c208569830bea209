"""Fetches a version that this host lacks from where the fleet keeps it: a blob store or a hub."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from host_tools.artifacts import blob_store
from host_tools.artifacts.version_store import VersionStore
from host_tools.fleet.blob_settings import BlobSettings
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.bundle.release import Release, decode_release
from sdk.errors import BundleError
from sdk.limits import MAX_CATALOG_BYTES
from sdk.protocol import wire
from sdk.protocol.messages import Catalog
from sdk.protocol.trust import Trust
from sdk.transfer import codec
from sdk.transfer.partial import verify_file

# Writes a blob to a path, and raises unless it matches its hash.
Download = Callable[[Blob, Path], None]


class PackedVersion:
    """A version whose files are downloaded into `folder` as they are asked for.

    A device named `catalog`, so the seal and every hash are verified.
    """

    def __init__(
        self, download: Download, version: str, catalog: Blob, trust: Trust, folder: Path
    ) -> None:
        self._download, self._version, self._folder = download, version, folder
        self._packed = folder / "packed"
        listed = self._read_catalog(catalog)
        if listed.whole is not None:
            listed = self._read_catalog(listed.whole)
        listed.seal.verify(version, trust.fleet, trust.sealing_keys)
        self.seal = listed.seal
        self._whole = {each.file.sha256: each for each in listed.parcels if each.base is None}

    def release(self) -> Release:
        data = self.unpack(self._version).read_bytes()
        return decode_release(data, lambda blob: self.unpack(blob.sha256).read_bytes())

    def unpack(self, sha256: str) -> Path:
        """Return the file of that hash. It lies beside the others, under its hash."""
        if (parcel := self._whole.get(sha256)) is None:
            raise BundleError(f"The catalog of {short(self._version)} lacks one of its files.")
        path = self._folder / sha256
        if not path.exists():
            self._download(parcel.data, self._packed)
            codec.decode(self._packed, path, parcel.file.size)
            verify_file(path, parcel.file)
        return path

    def put_into(self, version_store: VersionStore) -> None:
        """Download the rest, and store the version. `folder` must be that store's staging."""
        for blob in self.release().contents:
            self.unpack(blob.sha256)
        version_store.put(self.unpack(self._version).read_bytes(), self.seal, self._folder)

    def _read_catalog(self, catalog: Blob) -> Catalog:
        if catalog.size > MAX_CATALOG_BYTES:
            raise BundleError(f"The catalog of {short(self._version)} is too large.")
        self._download(catalog, self._packed)
        return wire.decode(self._packed.read_bytes(), Catalog)


def restore_version(
    version_store: VersionStore, store: BlobSettings, version: str, catalog: Blob, trust: Trust
) -> None:
    """Download a whole version from the blob store into the version store."""
    with version_store.staging() as folder:
        download = partial(blob_store.download, store)
        PackedVersion(download, version, catalog, trust, folder).put_into(version_store)
