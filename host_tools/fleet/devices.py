"""The enrolled devices, and which of them a command means."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from host_tools.fleet.home import Fleet
from host_tools.targets import find_target
from sdk.bundle.signing import Signed, SigningKey
from sdk.device_config import DeviceConfig
from sdk.errors import InputError
from sdk.files import write_atomically
from sdk.formats import check_name, decode_versioned, is_name
from sdk.places import LOCAL_DEVICE
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.records import DeviceRecord
from sdk.text import suggest

DEVICE_FORMAT = 1


class SshAccess(msgspec.Struct, frozen=True):
    destination: str
    # The port on the device's loopback where its agent expects a tunnel; None with a stock broker.
    tunnel_port: int | None = None


class _DeviceFile(msgspec.Struct, frozen=True, kw_only=True):
    format: int = DEVICE_FORMAT
    record: Signed
    ssh: SshAccess | None = None


@dataclass(frozen=True)
class Device:
    name: str
    key: str
    target: str
    tags: Mapping[str, str]
    ssh: SshAccess | None = None

    @property
    def is_local(self) -> bool:
        return self.name == LOCAL_DEVICE

    @property
    def tunnel_port(self) -> int | None:
        return self.ssh.tunnel_port if self.ssh else None


def new_config(fleet: Fleet, name: str, broker: Broker | None) -> DeviceConfig:
    """The config of a new device, with a key of its own. `register` makes the fleet accept it."""
    return DeviceConfig(
        name=check_name(name, "device"),
        fleet=fleet.id,
        root_key=fleet.settings.root,
        device_key=SigningKey().reveal(),
        broker=broker,
    )


def register(fleet: Fleet, device: Device) -> None:
    find_target(device.target)
    number = time.time_ns() // 1_000_000
    record = DeviceRecord(device.name, device.key, device.target, number, dict(device.tags))
    signed = wire.sign(record, fleet.root_key(), fleet.id, device.name)
    path = _path(fleet, device.name)
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, msgspec.json.encode(_DeviceFile(record=signed, ssh=device.ssh)))


def unregister(fleet: Fleet, name: str) -> None:
    _path(fleet, name).unlink()


def read_device(fleet: Fleet, name: str) -> Device | None:
    if not is_name(name) or not (path := _path(fleet, name)).exists():
        return None
    stored = decode_versioned(path.read_bytes(), _DeviceFile, DEVICE_FORMAT, str(path))
    record = wire.verify(stored.record, DeviceRecord, fleet.trust.roots, fleet.id, name)
    return Device(record.name, record.key, record.target, record.tags, stored.ssh)


def all_devices(fleet: Fleet) -> list[Device]:
    found = (read_device(fleet, path.stem) for path in (fleet.folder / "devices").glob("*.json"))
    return sorted((device for device in found if device), key=lambda device: device.name)


def find_device(fleet: Fleet, name: str) -> Device:
    device = read_device(fleet, name)
    if device is None:
        known = {LOCAL_DEVICE, *(device.name for device in all_devices(fleet))}
        raise InputError(
            f"No device {name!r} is enrolled. {suggest(name, sorted(known))} "
            "Enrol one with `edge device add`."
        )
    return device


def _path(fleet: Fleet, name: str) -> Path:
    return fleet.folder / "devices" / f"{name}.json"
