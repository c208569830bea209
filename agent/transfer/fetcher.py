"""Brings a version's manifest and files into the store. Nothing arrives there unverified."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import Container, Iterable

from agent.errors import PostponedError, RejectedError
from agent.job import Job
from agent.state.store_writer import StoreWriter
from agent.transfer.puller import Puller
from sdk.base.process import DiskFullError, ReplaceableChild, again_if_killed
from sdk.base.text import format_limit, format_size
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.bundle.release import Release, decode_release
from sdk.errors import BundleError, ChildError, TrustError
from sdk.limits import MAX_CATALOG_BYTES, MAX_MANIFEST_BYTES, MIB
from sdk.protocol import wire
from sdk.protocol.messages import BlobSource, Catalog, Parcel
from sdk.protocol.trust import Trust
from sdk.transfer.partial import verify_file

log = logging.getLogger("edgeship")


class Fetcher:
    def __init__(
        self,
        job: Job,
        store: StoreWriter,
        puller: Puller,
        trust: Trust,
        version: str,
        catalog: Blob | None,
        source: BlobSource | None = None,
    ) -> None:
        self._job = job
        self._store = store
        self._puller = puller
        # The child process decodes files, and talks to the blob store.
        self._child = ReplaceableChild(job.spawn)
        self._blobs = puller.open_store(source, self._child.get) if source else None
        self._trust = trust
        self._version = version
        self._catalog_blob = catalog
        self._catalog: Catalog | None = None
        self._release: Release | None = None
        self._folder = store.partial / version

    def release(self) -> Release:
        """Return the version's release, having fetched the manifests that the store lacks."""
        if self._release is None:
            try:
                self._release = self._store.release(self._version)
            except BundleError:  # Not here yet, or damaged.
                self._release = self._fetch_release()
        return self._release

    def _fetch_release(self) -> Release:
        fetched: list[bytes] = []

        def read(version: str) -> bytes:
            with suppress(BundleError):
                return self._store.version_bytes(version)
            parcel = self._parcels(version)[0]
            if parcel.file.size > MAX_MANIFEST_BYTES:
                raise BundleError(f"its manifest is over {format_limit(MAX_MANIFEST_BYTES)}")
            fetched.append(self._unpack(parcel, "the manifest").read_bytes())
            return fetched[-1]

        catalog = self._open_catalog()
        try:
            catalog.seal.verify(self._version, self._trust.fleet, self._trust.sealing_keys)
            release = decode_release(read(self._version), lambda blob: read(blob.sha256))
        except (TrustError, BundleError) as cause:
            raise RejectedError(f"The bundle is refused: {cause}") from cause
        for data in reversed(fetched):  # A stored release never lacks a member's manifest.
            self._store.put_manifest(data)
        return release

    def files(self, named: Iterable[tuple[str, Blob]]) -> None:
        """Fetch the blobs that are missing or damaged. Their names appear in progress lines."""
        self._job.say("checking the stored files")
        blobs = {blob: name for name, blob in named}
        lacking = [blob for blob in blobs if not self._store.blobs.is_intact(blob)]
        ways: dict[Blob, list[Parcel]] = {}
        # A fallback may be a delta against its variant, which then has to come first.
        for blob in sorted(lacking, key=lambda blob: self._has_base_among(blob, lacking)):
            ways[blob] = self._parcels(blob.sha256, ways)
        if ways:
            on_disk = sum(path.stat().st_size for path in self._folder.iterdir())
            largest = max(parcels[0].data.size for parcels in ways.values())
            self._store.require_space(sum(blob.size for blob in ways) + largest - on_disk)
        for blob, parcels in ways.items():
            self._fetch(blob, blobs[blob], parcels)
        self._child.close()

    def loose_file(self, sha256: str, name: str, limit: int) -> Path:
        """Fetch a file that no release names. It lies among the downloads until the next one."""
        parcel = self._parcels(sha256)[0]
        if parcel.file.size > limit:
            raise BundleError(f"{name} is larger than {format_size(limit)}")
        return self._unpack(parcel, name)

    def _fetch(self, blob: Blob, name: str, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            try:
                unpacked = self._unpack(parcel, name)
                if blob in self.release().private_blobs:  # No app reads them.
                    unpacked.chmod(0o600)
                self._store.blobs.commit(unpacked, blob)
                return
            except (TrustError, BundleError) as cause:
                if parcel.base is None:
                    raise RejectedError(f"The file of {name} is refused: {cause}") from cause
                log.warning(
                    "The delta for %s failed, so the whole file is fetched: %s", name, cause
                )
        raise RejectedError(
            f"The delta update for {name} failed, and the deployment includes no full copy. "
            "Run `edge deploy` again."
        )

    def _has_base_among(self, file: Blob, others: Container[Blob]) -> bool:
        return any(each.base in others for each in self._listed(file.sha256))

    def _parcels(self, sha256: str, coming: Container[Blob] = ()) -> list[Parcel]:
        """Return a file's usable parcels, smallest first. Blobs in `coming` count as present."""
        stored = self._store.blobs
        usable = [
            parcel
            for parcel in self._listed(sha256)
            if parcel.base is None or parcel.base in coming or stored.is_intact(parcel.base)
        ]
        if not usable:
            raise RejectedError(f"The catalog lacks file {short(sha256)}. Deploy again.")
        return sorted(usable, key=lambda parcel: parcel.data.size)

    def _listed(self, sha256: str) -> list[Parcel]:
        """Return a file's parcels. The whole catalog is fetched only if the short one has none."""
        catalog = self._open_catalog()
        listed = [each for each in catalog.parcels if each.file.sha256 == sha256]
        if listed or catalog.whole is None:
            return listed
        parcels = (*catalog.parcels, *self._pull_catalog(catalog.whole).parcels)
        self._catalog = Catalog(catalog.seal, tuple(dict.fromkeys(parcels)))
        return self._listed(sha256)

    def _open_catalog(self) -> Catalog:
        if self._catalog is None:
            if self._catalog_blob is None:
                raise RejectedError(
                    f"Files of {short(self._version)} are not on the device, and no host offers "
                    "them. Deploy that model or bundle again."
                )
            self._catalog = self._pull_catalog(self._catalog_blob)
        return self._catalog

    def _pull_catalog(self, blob: Blob) -> Catalog:
        self._job.say("fetching the catalog")
        self._store.require_space(0)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        try:
            return wire.decode(self._pull_small(blob), Catalog)
        except (TrustError, BundleError) as cause:
            raise RejectedError(f"The catalog is refused: {cause}") from cause

    def _pull_small(self, blob: Blob) -> bytes:
        if blob.size > MAX_CATALOG_BYTES:
            raise BundleError(f"a catalog or index is over {format_limit(MAX_CATALOG_BYTES)}")
        path = self._folder / blob.sha256
        self._puller.pull(self._job, self._version, blob, None, path, store=self._blobs)
        return path.read_bytes()

    def _unpack(self, parcel: Parcel, name: str) -> Path:
        encoded, decoded = self._folder / parcel.data.sha256, self._folder / "decoded"
        total = format_size(parcel.data.size)
        self._child.get()  # The child starts while the first pieces arrive.
        self._puller.pull(
            self._job,
            self._version,
            parcel.data,
            self._pull_small(parcel.index) if parcel.index else None,
            encoded,
            lambda done: self._job.say(f"fetching {name}: {format_size(done)} of {total}"),
            self._blobs,
        )
        self._job.say(f"unpacking {name}")
        base = self._store.blobs.path(parcel.base) if parcel.base else None
        arguments = (encoded, decoded, parcel.file.size, base)

        def decode() -> None:
            child, limit = self._child.get(), 120 + parcel.file.size / MIB
            self._job.call(child, "sdk.transfer.codec:decode", *arguments, timeout=limit)

        try:
            again_if_killed(decode)
        except DiskFullError as cause:  # The decoder has removed what it wrote.
            why = "the disk is full. Free some space."
            raise PostponedError(f"Unpacking {name} failed: {why}") from cause
        except ChildError as cause:
            decoded.unlink(missing_ok=True)
            if base is None:
                raise PostponedError(f"Unpacking {name} failed: {cause}") from cause
            encoded.unlink()
            raise BundleError(str(cause)) from cause  # The whole file is tried next.
        encoded.unlink()
        verify_file(decoded, parcel.file)
        return decoded
