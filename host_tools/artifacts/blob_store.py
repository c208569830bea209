"""Uploads to a blob store, and tells each device how to read from it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from host_tools.artifacts.blob_index import TEST_DATA, BlobIndex
from host_tools.artifacts.blob_writers import open_writer
from host_tools.artifacts.retention import Deployed
from host_tools.fleet.blob_settings import READ_KEY, WRITE_KEY, BlobSettings
from host_tools.fleet.devices import Device
from sdk.base.progress import Progress
from sdk.base.text import format_size
from sdk.bundle.blob import Blob
from sdk.errors import LinkError
from sdk.limits import MIB
from sdk.protocol.messages import BlobSource
from sdk.protocol.sealing import seal
from sdk.transfer.blob_client import BlobClient, BlobStoreError, WrongRegionError


def uses_fleet_broker(device: Device) -> bool:
    """Whether the device connects to the fleet's broker, unlike `local` and tunnelled devices."""
    return not (device.is_local or device.tunnel_port)


def source_for(settings: BlobSettings | None, device: Device) -> BlobSource | None:
    if settings is None or not uses_fleet_broker(device):
        return None
    key = settings.read_key
    sealed = seal(key.encode(), device.key) if key else None
    return BlobSource(settings.read_url, settings.read_region if key else None, sealed)


class BlobUpload:
    """Uploads versions, and enters them in the store's index, unless the store refuses that."""

    def __init__(self, settings: BlobSettings, fleet: str, note: Callable[[str], None]) -> None:
        self._settings, self._note = settings, note
        with _failing_as(f"Cannot upload to {settings.url}", WRITE_KEY):
            self._index = BlobIndex(open_writer(settings), fleet)
        self._is_indexed = True

    def upload(self, versions: Mapping[str, Mapping[Blob, Path]], progress: Progress) -> int:
        """Upload what the store lacks, check that devices can read it, and return its size."""
        files = {blob: path for each in versions.values() for blob, path in each.items()}
        index, writer = self._index, self._index.writer
        progress("asking the blob store what it has")
        for version, blobs in versions.items():
            index.enter_upload(version, blobs)
        with _failing_as(f"Cannot upload to {self._settings.url}", WRITE_KEY):
            self._save(partial(index.save_between_prunes, progress))
            lacking = [blob for blob in files if writer.size(blob.sha256) != blob.size]
            index.enter_written(lacking)
            self._save(index.save)
            done, total = 0, sum(blob.size for blob in lacking)
            for blob in lacking:
                progress(f"uploading: {format_size(done)} of {format_size(total)}")
                writer.upload(blob.sha256, files[blob])
                done += blob.size
        smallest = min(files, key=lambda blob: blob.size)
        with tempfile.TemporaryDirectory() as folder:
            download(self._settings, smallest, Path(folder, "blob"))
        return total

    def note(self, record: Deployed) -> None:
        """Save that a version which was uploaded has been deployed."""
        self._index.enter_deployed(record)
        self._save(self._index.save, must=False)  # Devices have been told already.

    def _save(self, save: Callable[[], None], *, must: bool = True) -> None:
        try:
            if self._is_indexed:
                save()
        except BlobStoreError as error:
            if must and not error.is_refusal:
                raise
            self._is_indexed = False
            self._note(
                "Other hosts cannot roll back to this version from the blob store, whose index was "
                f"not updated: {str(error).rstrip('.')}."
            )


def download(settings: BlobSettings, blob: Blob, path: Path) -> None:
    """Read a blob the way that a device does."""
    client = BlobClient(settings.read_url, settings.read_region, settings.read_key)
    with _failing_as(f"Devices could not read from {settings.read_url}", READ_KEY):
        with client.get(blob.sha256) as (response, _), path.open("wb") as file:
            while data := response.read(min(MIB, blob.size - file.tell())):
                file.write(data)
        if Blob.of_file(path) != blob:
            raise BlobStoreError(f"its file {blob.sha256} is not what was uploaded. Delete it")


def try_blobs(settings: BlobSettings, progress: Progress) -> BlobSettings:
    """Write as a host and read as a device. Return the settings with the bucket's real region.

    boto3 finds the region by itself, but a device has to be told.
    """
    progress(f"trying {settings.url}")
    with tempfile.TemporaryDirectory() as folder:
        path, blob = Path(folder, "test"), Blob.of_bytes(TEST_DATA)
        path.write_bytes(TEST_DATA)
        with _failing_as(f"Cannot upload to {settings.url}", WRITE_KEY):
            open_writer(settings).upload(blob.sha256, path)
        try:
            download(settings, blob, path)
        except LinkError as error:
            if not isinstance(error.__cause__, WrongRegionError):
                raise
            settings = settings.in_region(error.__cause__.region)
            download(settings, blob, path)
    return settings


@contextmanager
def _failing_as(what: str, key: str) -> Iterator[None]:
    try:
        yield
    except BlobStoreError as error:
        suspect = key if error.status in (401, 403) else "the store and its URL"
        raise LinkError(
            f"{what}: {str(error).rstrip('.')}. Check {suspect}; `edge init --blobs URL` sets "
            "them anew."
        ) from error
