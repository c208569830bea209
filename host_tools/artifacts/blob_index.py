"""The blob store's index of what each fleet has uploaded, and the lease that a prune holds.

A store may not be able to list its files, and may hold other people's. So a prune deletes only what
the index says that this fleet wrote.

A deployment first enters its blobs in the index, and then looks for a lease. A prune first takes
the lease, and then reads the index. One of them therefore always sees the other.
"""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from host_tools.artifacts.blob_writers import Writer
from host_tools.artifacts.retention import Deployed, merge_records
from sdk.base.formats import check_digest, decode_versioned
from sdk.base.progress import Progress
from sdk.bundle.blob import Blob
from sdk.errors import BusyError
from sdk.limits import MAX_BLOB_INDEX_BYTES
from sdk.transfer.blob_client import BlobStoreError

INDEX, LEASE = "edgeship-index", "edgeship-lease"
TEST_DATA = b"edgeship wrote this to try the store. It may be deleted.\n"
_FORMAT = 1
# A prune renews its lease this often. One that stays the same for much longer has lost its holder.
_RENEW_SECONDS, _LEASE_SECONDS = 10.0, 120.0
_LONGEST_WAIT_SECONDS = 1800
# Long enough for the write of a rival that read at the same moment to arrive.
_SETTLE_SECONDS = 1.0
_TRIES = 5


class UnusableIndexError(BlobStoreError):
    """The store answers, but its index cannot be used."""

    @property
    def is_refusal(self) -> bool:
        return True


class Upload(msgspec.Struct, omit_defaults=True):
    """One version in the store."""

    # When a host last began to upload it.
    at: float = 0.0
    # Its catalogs, and all that they name.
    blobs: set[str] = set()
    deployed: list[Deployed] = []


class Holdings(msgspec.Struct):
    """One fleet's part of the store."""

    versions: dict[str, Upload] = {}
    # The size of each blob that this fleet put there, which leaves out those that it found there.
    written: dict[str, int] = {}

    def __post_init__(self) -> None:
        for name in (*self.versions, *self.written):
            check_digest(name)


class Index(msgspec.Struct, kw_only=True):
    format: int = _FORMAT
    fleets: dict[str, Holdings] = {}


class BlobIndex:
    """Raises `BlobStoreError` if the store cannot be read or written."""

    def __init__(self, writer: Writer, fleet: str) -> None:
        self.writer, self._fleet = writer, fleet
        # All that this command has entered. Each write repeats it, in case a rival's erased it.
        self._entered = Holdings()
        # A lease that has run out. A cache may go on showing it after it is cleared.
        self._dead_lease = b""

    def read(self) -> Index:
        if (data := self.writer.read(INDEX, MAX_BLOB_INDEX_BYTES)) is None:
            return Index()
        return decode_versioned(data, Index, _FORMAT, f"its file {INDEX}", UnusableIndexError)

    def enter_upload(self, version: str, blobs: Iterable[Blob]) -> None:
        upload = self._entered.versions.setdefault(version, Upload())
        upload.at = time.time()
        upload.blobs.update(blob.sha256 for blob in blobs)

    def enter_written(self, blobs: Iterable[Blob]) -> None:
        self._entered.written.update({blob.sha256: blob.size for blob in blobs})

    def enter_deployed(self, record: Deployed) -> None:
        self._entered.versions[record.version].deployed.append(record)

    def save(self) -> None:
        self._change(self._add_entered)

    def save_between_prunes(self, progress: Progress) -> None:
        """Save, and return once no prune can delete a blob that was entered."""
        self.save()
        while self._wait_for_lease(progress):
            self.save()

    def forget(self, versions: Collection[str] = (), blobs: Collection[str] = ()) -> None:
        def without(ours: Holdings) -> None:
            ours.versions = {it: each for it, each in ours.versions.items() if it not in versions}
            ours.written = {it: size for it, size in ours.written.items() if it not in blobs}

        self._change(without)

    @contextmanager
    def leased(self, progress: Progress) -> Iterator[Callable[[], None]]:
        """Keep deployments waiting. Call what this yields before each deletion."""
        self._wait_for_lease(progress)
        token, renewed_at = self._new_lease(), time.monotonic()
        time.sleep(_SETTLE_SECONDS)

        def check() -> None:
            if self._lease() != token:
                raise BusyError("Another command has taken over the blob store. Prune again.")

        def renew() -> None:
            nonlocal token, renewed_at
            if time.monotonic() - renewed_at > _RENEW_SECONDS:
                check()
                renewed_at, token = time.monotonic(), self._new_lease()

        check()
        try:
            yield renew
        finally:
            with suppress(BlobStoreError, BusyError):  # Then it runs out by itself.
                check()
                self.writer.write(LEASE, b"")

    def _add_entered(self, ours: Holdings) -> None:
        ours.written.update(self._entered.written)
        for version, new in self._entered.versions.items():
            old = ours.versions.get(version, Upload())
            deployed = merge_records([*old.deployed, *new.deployed])
            ours.versions[version] = Upload(max(old.at, new.at), old.blobs | new.blobs, deployed)

    def _change(self, change: Callable[[Holdings], None]) -> None:
        """Write until the change is read back, since not every store has compare-and-swap."""
        for _ in range(_TRIES):
            index = self.read()
            if not index.fleets:
                self._require_reading()
            before = msgspec.json.encode(index, order="sorted")
            change(index.fleets.setdefault(self._fleet, Holdings()))
            if (data := msgspec.json.encode(index, order="sorted")) == before:
                return
            if len(data) > MAX_BLOB_INDEX_BYTES:
                raise UnusableIndexError(f"its file {INDEX} is full, until you run `edge prune`")
            self.writer.write(INDEX, data)
        raise UnusableIndexError(f"its file {INDEX} does not read back as it was written")

    def _require_reading(self) -> None:
        """To a key that may only write, S3's index looks missing, and writing would erase it."""
        name = Blob.of_bytes(TEST_DATA).sha256
        if self.writer.size(name) is None:
            self.writer.write(name, TEST_DATA)
            if self.writer.size(name) is None:
                raise UnusableIndexError("the write key cannot read what it writes")

    def _lease(self) -> bytes:
        return self.writer.read(LEASE, 100) or b""

    def _new_lease(self) -> bytes:
        self.writer.write(LEASE, token := secrets.token_hex(16).encode())
        return token

    def _wait_for_lease(self, progress: Progress) -> bool:
        """Return whether there was a lease to wait for. It compares no two hosts' clocks."""
        seen, began = b"", time.monotonic()
        changed_at = began
        while (lease := self._lease()) not in (b"", self._dead_lease):
            now = time.monotonic()
            if lease != seen:
                seen, changed_at = lease, now
            if now - began > _LONGEST_WAIT_SECONDS:
                raise BusyError(
                    "`edge prune` is using the blob store. Try again when it has ended."
                )
            if now - changed_at > _LEASE_SECONDS:
                self._dead_lease = lease
                self.writer.write(LEASE, b"")
                break
            progress("waiting for `edge prune` to finish with the blob store")
            time.sleep(_SETTLE_SECONDS)
        return bool(seen)
