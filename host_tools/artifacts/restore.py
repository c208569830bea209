"""Restores a version from the blob store into the version store."""

from pathlib import Path

from host_tools.artifacts.blob_store import download
from host_tools.artifacts.version_store import VersionStore
from host_tools.fleet.blob_settings import BlobSettings
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import decode_manifest, short
from sdk.errors import BundleError
from sdk.limits import MAX_CATALOG_BYTES
from sdk.protocol import wire
from sdk.protocol.messages import Catalog
from sdk.protocol.trust import Trust
from sdk.transfer import codec
from sdk.transfer.partial import verify_file


def restore_version(
    version_store: VersionStore, store: BlobSettings, version: str, catalog: Blob, trust: Trust
) -> None:
    """Download a version. A device named `catalog`, so the seal and every hash are verified."""
    with version_store.staging() as folder:
        packed = folder / "packed"
        if catalog.size > MAX_CATALOG_BYTES:
            raise BundleError(f"The catalog of {short(version)} is too large.")
        download(store, catalog, packed)
        listed = wire.decode(packed.read_bytes(), Catalog)
        listed.seal.verify(version, trust.fleet, trust.sealing_keys)
        whole = {each.file.sha256: each for each in listed.parcels if each.base is None}

        def unpack(sha256: str) -> Path:
            if (parcel := whole.get(sha256)) is None:
                raise BundleError(f"The catalog of {short(version)} lacks one of its files.")
            download(store, parcel.data, packed)
            codec.decode(packed, folder / sha256, parcel.file.size)
            verify_file(folder / sha256, parcel.file)
            return folder / sha256

        manifest = unpack(version).read_bytes()
        for blob in decode_manifest(manifest).blobs:
            unpack(blob.sha256)
        version_store.put(manifest, listed.seal, folder)
