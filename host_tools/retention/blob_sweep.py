"""Finds the blobs of this fleet that nothing needs, and deletes them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from host_tools.artifacts.blob_index import BlobIndex, Holdings, Upload
from host_tools.artifacts.blob_store import uses_fleet_broker
from host_tools.artifacts.retention import NEW, UNSURE
from host_tools.retention.inventory import DEVICES, REQUESTS_AT_ONCE, Inventory
from sdk.base.progress import Progress
from sdk.bundle.blob import Blob
from sdk.limits import MAX_CATALOG_BYTES
from sdk.protocol import wire
from sdk.protocol.messages import Catalog
from sdk.transfer.blob_client import BlobStoreError


class Sweep(NamedTuple):
    # Why each version stays, or None for one that goes.
    reasons: dict[str, str | None]
    # The blobs to delete, with their sizes.
    blobs: dict[str, int]
    # What the index said of each version.
    uploads: dict[str, Upload]

    @property
    def spare(self) -> set[str]:
        return {version for version, why in self.reasons.items() if why is None}


def doubt(inventory: Inventory) -> str | None:
    """Say why this host cannot tell what devices still need from the store, if it cannot."""
    if not inventory.fleet.can_sign:
        return "Only a key that may deploy can prune the blob store."
    if DEVICES in inventory.problems:
        return inventory.problems[DEVICES]
    remote = [peer for peer in inventory.peers if uses_fleet_broker(peer.device)]
    if not (remote or inventory.fleet.is_owner):
        return (
            "The broker lists no device, and may have lost its state. Prune as the fleet's owner."
        )
    on_hub = inventory.on_hub[0]
    if on_hub and all(each.why_kept != UNSURE for each in on_hub):
        return None  # The hub restores whatever the broker has lost.
    silent = [peer.device.name for peer in remote if peer.retained_report is None]
    if not silent:
        return None
    return (
        f"The broker has no report of {', '.join(silent[:5])}{', ...' * (len(silent) > 5)}, so "
        "another host may have asked for versions that are not known here. Prune when each has "
        "connected, or after `edge device remove`."
    )


class BlobSweeper:
    def __init__(self, inventory: Inventory, index: BlobIndex) -> None:
        self._inventory, self._index = inventory, index
        self._named: dict[Blob, set[str]] = {}

    def plan(self, agreed: Sweep | None = None) -> Sweep:
        """With `agreed`, only its versions go, and none that a host has entered again since."""
        inventory, others = self._inventory, self._index.read().fleets
        ours = others.pop(inventory.fleet.id, Holdings())
        on_hub = {each.version: each.why_kept for each in inventory.on_hub[0]}
        reasons = {
            each.version: each.why_kept or on_hub.get(each.version)
            for each in inventory.stored_of(ours)
        }
        if agreed is not None:  # By the clock of that host, the entry may look old.
            among = {it for it in agreed.spare if ours.versions.get(it) == agreed.uploads[it]}
            reasons = {it: why or (None if it in among else NEW) for it, why in reasons.items()}
        uploads = [ours.versions[version] for version, why in reasons.items() if why]
        uploads += [each for fleet in others.values() for each in fleet.versions.values()]
        needed = {name for each in uploads for name in each.blobs}
        # A host of an earlier release enters nothing in the index.
        unlisted = {it for _, it in inventory.needs.catalogs if it.sha256 not in needed}
        needed.update(*map(self._blobs_of, unlisted))
        spare = {it: size for it, size in ours.written.items() if it not in needed}
        return Sweep(reasons, spare, ours.versions)

    def sweep(self, agreed: Sweep, progress: Progress) -> Sweep:
        """Delete what was agreed, except what a deployment has come to need since."""
        index = self._index
        with index.leased(progress) as renew, ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            now = self.plan(agreed)
            names = sorted(now.blobs.keys() & agreed.blobs)
            # No version is offered once its files begin to go. If this is interrupted, the rest
            # still stand in the index as written, and the next prune deletes them.
            index.forget(now.spare)
            for first in range(0, len(names), REQUESTS_AT_ONCE):
                progress(f"deleting {len(names):,} files from the blob store")
                renew()
                list(pool.map(index.writer.delete, names[first : first + REQUESTS_AT_ONCE]))
            index.forget(now.spare, set(names))
        return now._replace(blobs={name: now.blobs[name] for name in names})

    def _blobs_of(self, catalog: Blob) -> set[str]:
        if catalog not in self._named:
            names = {catalog.sha256}
            if (data := self._index.writer.read(catalog.sha256, MAX_CATALOG_BYTES)) is not None:
                if Blob.of_bytes(data) != catalog:
                    raise BlobStoreError(f"its file {catalog.sha256}, which is in use, is damaged")
                listed = wire.decode(data, Catalog)
                names.update(blob.sha256 for each in listed.parcels for blob in each.blobs)
                names.update(self._blobs_of(listed.whole) if listed.whole else ())
            self._named[catalog] = names
        return self._named[catalog]
