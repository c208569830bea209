"""`device list` and `device remove`."""

from collections.abc import Mapping
from dataclasses import dataclass

from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.saved_entries import recall
from host_tools.enrolment.grants import share_revocation
from host_tools.fleet.devices import Device, all_devices, find_device, unregister
from host_tools.fleet.history import History, open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.sync import refresh
from host_tools.hub.broker.authority import revoke_certificate
from host_tools.monitoring.agents import UpgradeStatus, is_behind, is_other_build, upgrade_status
from sdk.base.paths import LOCAL_DEVICE
from sdk.bundle.signing import fingerprint
from sdk.errors import InputError, LinkError
from sdk.protocol.channels import RETAINED
from sdk.protocol.topics import Topics


@dataclass(frozen=True)
class EnrolledDevice:
    name: str
    target: str
    tags: Mapping[str, str]
    # One of "tunnel" or "broker", or "none" while the fleet has no broker.
    link: str
    ssh: str | None
    fingerprint: str
    # As in `status`, from the last report that this computer saw.
    agent: str | None
    agent_behind: bool
    other_build: bool
    upgrade: UpgradeStatus | None


@dataclass(frozen=True)
class RemovedDevice(EnrolledDevice):
    # Why the broker has not yet been told of the removal.
    unpublished: str | None


@dataclass(frozen=True)
class DeviceList:
    devices: tuple[EnrolledDevice, ...]


def list_devices() -> DeviceList:
    """List the enrolled devices, without contacting any of them."""
    fleet = Fleet.open()
    if not fleet.is_owner:
        refresh(fleet)
    with open_history(fleet) as history:
        remote = (each for each in all_devices(fleet) if not each.is_local)
        return DeviceList(tuple(_summary(fleet, each, history) for each in remote))


def remove_device(name: str) -> RemovedDevice:
    """Remove the device `name` from the fleet, so that its key is no longer accepted.

    The device is not contacted, and its models keep serving.
    """
    if name == LOCAL_DEVICE:
        raise InputError("'local' is this computer. Remove its models with `edge remove NAME`.")
    fleet = Fleet.open()
    fleet.require_owner("Removing a device")
    device = find_device(fleet, name)
    revoke_certificate(fleet, "device", device.key)
    unregister(fleet, name)
    unpublished = None if device.tunnel_port else share_revocation(fleet) or _clear(fleet, name)
    return RemovedDevice(**vars(summary(fleet, device)), unpublished=unpublished)


def _clear(fleet: Fleet, name: str) -> str | None:
    """Clear the device's retained messages, which a later device of that name would find."""
    if (broker := fleet.settings.broker) is None:
        return None
    try:
        with BlockingLink(broker, fleet.id) as link:
            for channel in RETAINED:
                link.publish(Topics(broker.prefix, fleet.id).of(name, channel), b"", retain=True)
    except LinkError as error:
        return str(error)
    return None


def summary(fleet: Fleet, device: Device) -> EnrolledDevice:
    with open_history(fleet) as history:
        return _summary(fleet, device, history)


def _summary(fleet: Fleet, device: Device, history: History) -> EnrolledDevice:
    recall(peer := Peer(device), fleet, history)
    return EnrolledDevice(
        name=device.name,
        target=device.target,
        tags=device.tags,
        link="tunnel" if device.tunnel_port else "broker" if fleet.settings.broker else "none",
        ssh=device.ssh.destination if device.ssh else None,
        fingerprint=fingerprint(device.key),
        agent=peer.report.agent if peer.report else None,
        agent_behind=is_behind(peer),
        other_build=is_other_build(peer),
        upgrade=upgrade_status(peer),
    )
