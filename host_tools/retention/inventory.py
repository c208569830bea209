"""Gathers which versions this host, the hub, the blob store and the devices hold."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from host_tools.artifacts.blob_index import BlobIndex, Holdings
from host_tools.artifacts.blob_store import uses_fleet_broker
from host_tools.artifacts.blob_writers import open_writer
from host_tools.artifacts.retention import Deployed, Stored, merge_records, why_kept
from host_tools.connection.hub.client import HubClient, seek_hub
from host_tools.connection.routes import connect
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import all_devices
from host_tools.fleet.events.types import VersionUse
from host_tools.fleet.home import Fleet
from host_tools.fleet.sync import refresh
from host_tools.retention.needs import installed_on, needs_of, whole_fleet
from sdk.base.formats import is_digest, is_upgrade, model_of
from sdk.base.progress import Progress
from sdk.bundle.blob import Blob
from sdk.errors import EdgeError, LinkError
from sdk.protocol.messages import Installed

HOST, HUB, BLOBS, DEVICES = "host", "hub", "blobs", "devices"
PLACE_NAMES = {HOST: "this computer", HUB: "the hub", BLOBS: "the blob store"}
REQUESTS_AT_ONCE = 8


@dataclass
class Known:
    """All that is known of one version under one model's name."""

    model: str
    version: str
    # One for each target.
    records: list[Deployed] = field(default_factory=list)
    use: VersionUse | None = None
    # Each place that has all its files, with the catalog that leads to them. The host needs none.
    places: dict[str, Blob | None] = field(default_factory=dict)
    why_kept: str | None = None
    # The devices that hold it, and those of them on which it is active.
    holders: dict[str, Installed] = field(default_factory=dict)
    running: list[str] = field(default_factory=list)
    targets: set[str] = field(default_factory=set)


class Inventory:
    """A place that cannot be asked counts as empty, and `problems` says why."""

    def __init__(self, session: Session, hub: HubClient | None) -> None:
        self.session, self.fleet = session, session.fleet
        self.hub = hub if hub and hub.alive else None
        self.problems: dict[str, str] = {}
        if hub and not self.hub:
            self.problems[HUB] = "The hub does not answer. Start `edge hub` on its server."
        self.peers = whole_fleet(session)
        self.needs = needs_of(self.fleet, self.peers)

    def on_host(self) -> list[Stored]:
        folders = self.session.version_store.folders
        return [
            Stored(version=version, why_kept=why, deployed=tuple(folders.records(version)))
            for version, why in folders.reasons(self.needs).items()
        ]

    @cached_property
    def on_hub(self) -> tuple[list[Stored], int]:
        """The hub's versions, and the bytes of those that nothing needs."""
        try:
            return self.hub.versions() if self.hub else ([], 0)
        except LinkError as error:
            self.problems[HUB] = str(error)
            return [], 0

    @cached_property
    def blob_index(self) -> BlobIndex | None:
        settings = self.fleet.settings.blobs
        with self.asking_blob_store():
            return BlobIndex(open_writer(settings), self.fleet.id) if settings else None
        return None

    @contextmanager
    def asking_blob_store(self) -> Iterator[None]:
        try:
            yield
        except EdgeError as error:
            self.problems[BLOBS] = f"Cannot use the blob store: {str(error).rstrip('.')}."

    def stored_of(self, holdings: Holdings) -> list[Stored]:
        uploads = holdings.versions
        records = (each for upload in uploads.values() for each in upload.deployed)
        stored_at = {version: upload.at for version, upload in uploads.items()}
        kept = why_kept(stored_at, records, self.needs, time.time())
        return [
            Stored(version=version, why_kept=kept.get(version), deployed=tuple(upload.deployed))
            for version, upload in uploads.items()
        ]

    def known(self, uses: tuple[VersionUse, ...], model: str | None) -> list[Known]:
        """Return the versions of one model or of all. `uses` are those in the history."""
        found: dict[tuple[str, str], Known] = {}

        def known(name: str, version: str) -> Known:
            return found.setdefault((name, version), Known(name, version))

        for use in uses:
            known(use.model, use.version).use = use
            known(use.model, use.version).targets.update(filter(None, [use.target]))
        for peer in self.peers:
            for name, installed in installed_on(peer):
                each, report = known(model_of(name), installed.version), peer.model(model_of(name))
                each.holders[peer.device.name] = installed
                each.targets.add(peer.device.target)
                each.running += [peer.device.name] * bool(report and report.active is installed)
        reasons: dict[str, str | None] = defaultdict(lambda: None, self.needs.versions)
        places = {HOST: self.on_host(), HUB: self.on_hub[0], BLOBS: self._in_blob_store(model)}
        for place, versions in places.items():
            for stored in versions:
                reasons[stored.version] = reasons[stored.version] or stored.why_kept
                for record in stored.deployed:
                    each = known(record.model, record.version)
                    each.records = merge_records([*each.records, record])
                    each.targets.add(record.target)
                    if place != HOST and record.catalog and self._is_trusted(record):
                        each.places[place] = record.catalog
        for each in found.values():
            if self.session.version_store.has(each.version):
                each.places = {HOST: None, **each.places}
            each.why_kept = reasons[each.version]
        listed = (it for it in found.values() if is_digest(it.version) and not is_upgrade(it.model))
        return [each for each in listed if model in (None, each.model)]

    def _is_trusted(self, record: Deployed) -> bool:
        return record.key in self.fleet.trust.deploy_keys or record.version in self.needs.versions

    def _in_blob_store(self, model: str | None) -> list[Stored]:
        """Leave out a version whose catalog has gone, as the store's own expiry rule may cause."""
        if (index := self.blob_index) is None:
            return []

        def is_there(stored: Stored) -> bool:
            catalogs = {it.catalog for it in stored.deployed if model in (None, it.model)}
            sizes = (it and index.writer.size(it.sha256) == it.size for it in catalogs)
            return bool(catalogs) and all(sizes)

        with self.asking_blob_store(), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            listed = self.stored_of(index.read().fleets.get(self.fleet.id, Holdings()))
            return [it for it, ok in zip(listed, pool.map(is_there, listed), strict=True) if ok]
        return []


@contextmanager
def open_inventory(fleet: Fleet, progress: Progress) -> Iterator[Inventory]:
    """Read what the broker retains of every device. It waits for no device."""
    progress("connecting")
    is_current = refresh(fleet)
    remote = [each for each in all_devices(fleet) if is_current and uses_fleet_broker(each)]
    with ExitStack() as stack:
        hub = stack.enter_context(seek_hub(fleet)) if is_current and fleet.can_sign else None
        session = stack.enter_context(connect(fleet, remote, progress, greet=False, may_watch=True))
        inventory = Inventory(session, hub)
        if not (is_current and all(map(session.is_caught_up, session.peers.values()))):
            inventory.problems[DEVICES] = (
                "The broker cannot be reached, so what devices need now is not known."
            )
        elif not fleet.can_sign:
            inventory.problems[HUB] = "Only a key that may deploy can ask or prune a hub."
        yield inventory
