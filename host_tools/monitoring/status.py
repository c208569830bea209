"""`status`: how the devices are doing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from host_tools.connection.local_agent import running_agent_link
from host_tools.connection.routes import connect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.saved_entries import recall
from host_tools.fleet.devices import Device
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import select_devices
from host_tools.monitoring.agents import UpgradeStatus, is_behind, is_other_build, upgrade_status
from host_tools.monitoring.model_status import ModelStatus, current_hello, model_statuses
from sdk.base.locks import is_locked
from sdk.base.paths import local_folder, local_store
from sdk.base.progress import Progress, ignore_progress
from sdk.captures.folder import CaptureFolder
from sdk.captures.record import Waiting
from sdk.errors import LinkError
from sdk.hardware.board import Board
from sdk.hardware.sensors import Sensors
from sdk.store.reader import Store


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    target: str
    tags: Mapping[str, str]
    online: bool
    # Why the device could not be asked, if that is known.
    unreachable: str | None
    # A warning that the device has a key list which this computer lacks.
    home_behind: str | None
    # True if another device has recently connected with this device's key.
    duplicate_identity: bool
    last_seen: datetime | None
    agent: str | None
    board: Board | None
    sensors: Sensors | None
    models: tuple[ModelStatus, ...]
    # The inputs that wait for `edge collect`.
    captures: tuple[Waiting, ...] = ()
    # Why the last input could not be written, if it could not.
    capture_fault: str | None = None
    # True if its agent is older than this computer's edgeship.
    agent_behind: bool = False
    # True if its agent has the same version as this computer's edgeship, but other code.
    other_build: bool = False
    upgrade: UpgradeStatus | None = None
    # The free bytes on the disk of its store. For an offline device, those of its last report.
    free_disk: int | None = None


@dataclass(frozen=True)
class Status:
    devices: tuple[DeviceStatus, ...]


def status(
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    progress: Progress = ignore_progress,
) -> Status:
    """Report each device's models, with their state and metrics.

    A device that is online is asked now. For one that is offline, the result holds its last report.
    """
    fleet = Fleet.open()
    chosen = select_devices(fleet, devices, target, tags or {})
    peers = {device.name: Peer(device) for device in chosen}
    asked = [device for device in chosen if worth_asking(device)]
    try:
        if asked:
            with connect(fleet, asked, progress, may_watch=True) as session:
                peers.update(session.peers)
    except LinkError as error:
        peers.update((device.name, Peer(device, unreachable=str(error))) for device in asked)
    with open_history(fleet) as history:
        found, seen = [], history.last_seen()
        for peer in peers.values():
            if peer.report is None:
                recall(peer, fleet, history)
            found.append(device_status(peer, seen.get((peer.device.name, peer.device.key))))
    return Status(tuple(found))


def worth_asking(device: Device) -> bool:
    """Whether to connect to the device, rather than read its last report from the history.

    The local device changes only while its agent runs. If another command runs that agent, the
    command keeps the history up to date.
    """
    if not device.is_local:
        return True
    return running_agent_link() is not None and not is_locked(local_folder() / "lock")


def device_status(peer: Peer, seen: float | None) -> DeviceStatus:
    report = peer.report
    captures = report.captures if report else ()
    latest = current_hello(peer) or report
    free_disk = latest.free_disk if latest else None
    if peer.device.is_local and peer.hello is None:
        captures = CaptureFolder(local_store()).waiting()
        free_disk = Store(local_store()).free_bytes()
    return DeviceStatus(
        name=peer.device.name,
        target=peer.device.target,
        tags=peer.device.tags,
        online=peer.online,
        unreachable=peer.unreachable,
        home_behind=peer.home_behind,
        duplicate_identity=bool(report and report.twin),
        last_seen=datetime.fromtimestamp(int(seen), UTC) if seen else None,
        agent=report.agent if report else None,
        agent_behind=is_behind(peer),
        other_build=is_other_build(peer),
        upgrade=upgrade_status(peer),
        board=report.board if report else None,
        sensors=peer.hello.sensors if peer.hello else None,
        models=model_statuses(peer),
        captures=captures,
        capture_fault=report.capture_fault if report else None,
        free_disk=free_disk,
    )
