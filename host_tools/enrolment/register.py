"""`device list` and `device remove`."""

from collections.abc import Mapping
from dataclasses import dataclass

from host_tools.fleet.devices import Device, all_devices, find_device, unregister
from host_tools.fleet.home import Fleet
from sdk.bundle.signing import fingerprint
from sdk.errors import InputError
from sdk.places import LOCAL_DEVICE


@dataclass(frozen=True)
class EnrolledDevice:
    name: str
    target: str
    tags: Mapping[str, str]
    # "tunnel", "broker", or "none" while the fleet has no broker.
    link: str
    ssh: str | None
    fingerprint: str


@dataclass(frozen=True)
class DeviceList:
    devices: tuple[EnrolledDevice, ...]


def list_devices() -> DeviceList:
    """The enrolled devices. It contacts none of them."""
    fleet = Fleet.open()
    return DeviceList(
        tuple(summary(fleet, each) for each in all_devices(fleet) if not each.is_local)
    )


def remove_device(name: str) -> EnrolledDevice:
    """Stop accepting a device's key. The device is not contacted, and its models go on serving."""
    if name == LOCAL_DEVICE:
        raise InputError("'local' is this computer. Remove its models with `edge remove NAME`.")
    fleet = Fleet.open()
    device = find_device(fleet, name)
    unregister(fleet, name)
    return summary(fleet, device)


def summary(fleet: Fleet, device: Device) -> EnrolledDevice:
    return EnrolledDevice(
        name=device.name,
        target=device.target,
        tags=device.tags,
        link="tunnel" if device.tunnel_port else "broker" if fleet.settings.broker else "none",
        ssh=device.ssh.destination if device.ssh else None,
        fingerprint=fingerprint(device.key),
    )
