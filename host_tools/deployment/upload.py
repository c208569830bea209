"""Puts a version's data where its devices will fetch it: a blob store, a hub, or this command."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from host_tools.artifacts import blob_store
from host_tools.artifacts.restore import restore_version
from host_tools.artifacts.retention import Deployed
from host_tools.connection.hub.client import HubClient, find_hub
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.comparing.verdict import VersionComparison
from host_tools.deployment.replacement import Replaced
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from sdk.base.formats import is_shadow, is_upgrade, model_of, shadow_of
from sdk.base.progress import Progress
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, LinkError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry

# At most this many versions that devices run and this host lacks are fetched as bases for deltas.
MAX_RESTORED_BASES = 3


@dataclass(frozen=True)
class Shipment:
    devices: int
    online: int
    # The least and the most data for all devices together. Each device takes only the variants that
    # it can run, and delta updates where it can.
    least_bytes: int
    most_bytes: int
    # Where the devices get the data: "blobs", "hub" or "host".
    source: str
    # The other versions that the devices have under the model's name.
    replaces: tuple[Replaced, ...] = ()
    # How each changed model's answers differ from those of each version that devices run.
    comparisons: tuple[VersionComparison, ...] = ()


@contextmanager
def hub_for(
    fleet: Fleet, devices: Sequence[Device], *, strict: bool = False
) -> Iterator[HubClient | None]:
    """Yield the hub's client, or None. A broker that is down raises only with `strict`."""
    with ExitStack() as stack:
        hub = None
        if any(map(blob_store.uses_fleet_broker, devices)):
            with nullcontext() if strict else suppress(LinkError):
                hub = stack.enter_context(find_hub(fleet))
        yield hub


class Uploader:
    """Serves each device its version. The constructor packs the data, but sends nothing."""

    def __init__(
        self,
        session: Session,
        hub: HubClient | None,
        model: str,
        versions: Mapping[str, str],
        progress: Progress,
        *,
        deltas: bool = True,
    ) -> None:
        self.notes: list[str] = []
        # The devices whose earlier entries are known to be good, so that `renew` signs none.
        self.kept: set[str] = set()
        self._session = session
        self._model = model_of(model)
        self._versions = versions
        self._progress = progress
        remote = (
            name for name in versions if blob_store.uses_fleet_broker(session.peers[name].device)
        )
        self._remote = dict.fromkeys(remote)
        self._store = session.fleet.settings.blobs if self._remote else None
        self._hub = hub
        if is_shadow(model) and hub and not (hub.answer and hub.answer.serves_shadows):
            self._hub = None
            self.notes.append("The hub is too old to serve a shadow. Upgrade its edgeship.")
        self._hub_serves = False
        self._given: dict[str, str] = {}
        self._blob_upload: blob_store.BlobUpload | None = None
        self._noted: set[tuple[str, str]] = set()
        self._bases = {name: self._running(name) if deltas else None for name in versions}
        self._restore_bases()
        pairs = [(version, self._bases[name]) for name, version in versions.items()]
        # Also pack each version without deltas, for devices that join later.
        pairs += [(versions[name], None) for name in self._remote]
        self._catalogs = {
            (version, base): session.version_store.catalog(version, base, progress)
            for version, base in dict.fromkeys(pairs)
            if session.version_store.has(version)
        }

    @property
    def served_later(self) -> bool:
        """Whether the data is still served after this command has ended."""
        return self._store is not None or self._hub_serves

    def whole_catalog(self, version: str) -> Blob | None:
        return self._catalogs.get((version, None))

    def catalog_for(self, name: str) -> Blob:
        """Return the catalog that the device would be given, of a version that this host has."""
        return self._catalogs[self._versions[name], self._bases[name]]

    def shipment(self) -> Shipment:
        peers = [self._session.peers[name] for name in self._versions]
        lacking = Counter(
            (self._versions[peer.device.name], self._bases[peer.device.name])
            for peer in peers
            if not self._has_version(peer)
        )
        least = most = 0
        for pair, count in lacking.items():
            if pair in self._catalogs:
                low, high = self._session.version_store.bounds(*pair, self._catalogs[pair])
                least, most = least + count * low, most + count * high
        source = "blobs" if self._store else "hub" if self._hub else "host"
        return Shipment(len(peers), sum(peer.online for peer in peers), least, most, source)

    def upload(self) -> int:
        """Fill the blob store and the hub, and return the bytes sent to the blob store.

        Call this before any entry names the data.
        """
        uploaded = 0
        if self._store is not None and self._catalogs:
            files: dict[str, dict[Blob, Path]] = defaultdict(dict)
            for (version, _), catalog in self._catalogs.items():
                files[version] |= self._session.version_store.files(version, catalog)
            fleet = self._session.fleet.id
            self._blob_upload = blob_store.BlobUpload(self._store, fleet, self.notes.append)
            uploaded = self._blob_upload.upload(files, self._progress)
        if self._hub is not None:
            self._hand_over(self._hub)
        return uploaded

    def give(self, name: str, entry: Entry) -> VerifiedEntry:
        """Publish `entry` to a device, with the catalog and the source of its data."""
        peer = self._session.peers[name]
        if entry.version is not None:
            source = blob_store.source_for(self._store, peer.device)
            entry = replace(entry, catalog=self._catalog(name, entry), source=source)
        assigned = self._session.assign(peer, entry)
        self._offer(name, entry)
        self._note(peer.device.target, assigned)
        return assigned

    def renew(self, name: str, known: VerifiedEntry) -> VerifiedEntry:
        """Serve an earlier command's entry, and republish it if its catalog or source is stale."""
        entry = known.entry
        may_be_stale = entry.catalog != self._catalog(name, entry) or entry.source or self._store
        if may_be_stale and name not in self.kept:
            return self.give(name, entry)
        self._offer(name, entry)
        return known

    def _note(self, target: str, assigned: VerifiedEntry) -> None:
        """Record beside a version's files that it was deployed, which keeps it for rollbacks."""
        entry, version = assigned.entry, assigned.entry.version
        if version is None or is_upgrade(entry.model) or (version, target) in self._noted:
            return
        self._noted.add((version, target))
        record = Deployed.of(entry, target, assigned.signed.key, entry.sequence / 1000)
        self._session.version_store.folders.note(replace(record, catalog=None))
        if self._blob_upload and (whole := self.whole_catalog(version)):
            self._blob_upload.note(replace(record, catalog=whole))

    def _catalog(self, name: str, entry: Entry) -> Blob | None:
        """Return this host's catalog, or the entry's own if this host lacks the version."""
        return self._catalogs.get((entry.version or "", self._bases[name]), entry.catalog)

    def _offer(self, name: str, entry: Entry) -> None:
        if entry.version is not None:
            self._given[name] = entry.version
            self._choose_server(name)

    def _choose_server(self, name: str) -> None:
        """Let either the hub or this command serve a device, or it would get each piece twice."""
        offered = self._session.peers[name].offered
        hub_serves_it = self._hub_serves and name in self._remote
        (offered.discard if hub_serves_it else offered.add)(self._given[name])

    def _hand_over(self, hub: HubClient) -> None:
        try:
            for (version, _), catalog in self._catalogs.items():
                hub.hand_over(version, catalog, self._progress)
        except EdgeError as error:
            self.notes.append(f"The hub will not serve this version. {error}")
            return

        def follow_the_hub() -> None:
            if hub.alive != self._hub_serves:
                self._hub_serves = hub.alive
                for name in self._given:
                    self._choose_server(name)

        follow_the_hub()
        self._session.watchdogs.append(follow_the_hub)

    def _restore_bases(self) -> None:
        """Fetch the versions that devices run from the blob store, to make deltas from.

        A CI job starts with an empty version store, and would otherwise send whole files every
        time.
        """
        version_store, peers = self._session.version_store, self._session.peers
        if self._store is None:
            return
        reports = (
            peers[name].model(self._model)
            for name in self._remote
            if self._bases[name] and not self._has_version(peers[name])
        )
        running = [report.active for report in reports if report and report.active]
        catalogs = {each.version: each.catalog for each in running if each.catalog}
        for base, _ in Counter(each.version for each in running).most_common(MAX_RESTORED_BASES):
            if base in catalogs and not version_store.has(base):
                self._progress(f"fetching {short(base)} from the blob store, to send only changes")
                try:
                    restore_version(
                        version_store, self._store, base, catalogs[base], self._session.fleet.trust
                    )
                except EdgeError as error:
                    self.notes.append(f"Devices on {short(base)} get whole files. {error}")

    def _running(self, name: str) -> str | None:
        report = self._session.peers[name].model(self._model)
        return report.active.version if report and report.active else None

    def _has_version(self, peer: Peer) -> bool:
        reports = filter(None, map(peer.model, (self._model, shadow_of(self._model))))
        held = (each for report in reports for each in (report.active, report.previous))
        return any(each and each.version == self._versions[peer.device.name] for each in held)
