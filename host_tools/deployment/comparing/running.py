"""Finds the versions that devices run, and gets at their files."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from host_tools.artifacts import blob_store
from host_tools.artifacts.restore import Download, PackedVersion
from host_tools.artifacts.version_store import VersionStore
from host_tools.connection.hub.client import HubClient
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from sdk.base.formats import is_digest
from sdk.base.progress import Progress
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.bundle.release import Release
from sdk.errors import EdgeError
from sdk.protocol.messages import Installed


class RunningVersion(NamedTuple):
    version: str
    devices: tuple[str, ...]
    catalog: Blob | None
    # Each of the devices ran the new version before this one.
    is_rollback: bool


class HeldVersion(NamedTuple):
    release: Release
    # Returns the file of a hash, and downloads it first if need be.
    file: Callable[[str], Path]


def running_versions(peers: Iterable[Peer], name: str, version: str) -> list[RunningVersion]:
    """Return the versions other than `version` that the devices run, the most widespread first."""
    holders: dict[str, list[tuple[Peer, Installed]]] = defaultdict(list)
    for peer in peers:
        active = _active(peer, name)
        if active and active.version != version and is_digest(active.version):
            holders[active.version].append((peer, active))

    def goes_back(peer: Peer) -> bool:
        report = peer.model(name)
        return bool(report and report.previous and report.previous.version == version)

    return [
        RunningVersion(
            running,
            tuple(peer.device.name for peer, _ in held),
            next((active.catalog for _, active in held if active.catalog), None),
            all(goes_back(peer) for peer, _ in held),
        )
        for running, held in sorted(holders.items(), key=lambda item: -len(item[1]))
    ]


def _active(peer: Peer, name: str) -> Installed | None:
    """What the device last reported. If no report is at hand, what it was last told to run."""
    if peer.report is not None:
        report = peer.model(name)
        return report.active if report else None
    entry = known.entry if (known := peer.entries.get(name)) else None
    return Installed(entry.version, catalog=entry.catalog) if entry and entry.version else None


def stored_version(store: VersionStore, version: str) -> HeldVersion:
    return HeldVersion(store.release(version), store.folder(version).joinpath)


def open_version(
    session: Session, hub: HubClient | None, running: RunningVersion, folder: Path, tell: Progress
) -> HeldVersion:
    """Open a version here, or else at the blob store or the hub. Raises `EdgeError`."""
    version, store = running.version, session.fleet.settings.blobs
    if session.version_store.has(version):
        return stored_version(session.version_store, version)
    sources: dict[str, Download] = {}
    if store is not None:
        sources["the blob store"] = partial(blob_store.download, store)
    if hub is not None:
        sources["the hub"] = partial(hub.download, version)
    if not sources:
        raise EdgeError(
            "this computer does not have that version, and there is no hub or blob store to fetch "
            "it from."
        )
    if running.catalog is None:
        raise EdgeError(
            "this computer does not have that version, and its devices do not say where it is kept."
        )
    failures = []
    for where, download in sources.items():
        tell(f"fetching {short(version)} from {where}, to compare with it")
        try:
            packed = PackedVersion(download, version, running.catalog, session.fleet.trust, folder)
            return HeldVersion(packed.release(), packed.unpack)
        except EdgeError as error:
            failures.append(f"{str(error).rstrip('.')}.")
    raise EdgeError(f"this computer does not have that version. {' '.join(failures)}")
