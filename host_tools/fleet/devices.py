"""The enrolled devices, as the roster has them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import msgspec

from host_tools.base.times import now_ms
from host_tools.fleet.home import Fleet
from host_tools.fleet.roster import RosterRow, open_roster
from sdk.base.formats import check_name, is_name
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.text import suggest
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.hardware.targets import find_target
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.records import DeviceRecord
from sdk.setup.device_config import DeviceConfig


class SshAccess(msgspec.Struct, frozen=True):
    destination: str
    # The port on the device's loopback where its agent expects a tunnel; None if it has no tunnel.
    tunnel_port: int | None = None
    # The password that the agent logs in with, through that tunnel.
    password: str | None = None

    def __repr__(self) -> str:
        return f"SshAccess({self.destination!r}, {self.tunnel_port})"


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
    """Return a new device's config, with a new key. `register` makes the fleet accept it."""
    return DeviceConfig(
        name=check_name(name, "device"),
        fleet=fleet.id,
        root_key=fleet.trust.roots[0],
        device_key=SigningKey().reveal(),
        broker=broker,
    )


def register(fleet: Fleet, device: Device) -> None:
    register_all(fleet, [device])


def register_all(fleet: Fleet, devices: Iterable[Device]) -> None:
    """Add the devices to the roster. Other hosts learn of them at the next `sync`."""
    _sign_records(fleet, devices, removed=False)


def unregister(fleet: Fleet, name: str) -> None:
    _sign_records(fleet, [replace(find_device(fleet, name), tags={}, ssh=None)], removed=True)


def sign_roster_again(fleet: Fleet) -> None:
    """Re-sign every record, including those of removed devices, with the newest root key."""
    root = fleet.root_key()
    with open_roster(fleet) as roster, roster.writing():
        for record, signed, ssh in roster.rows():
            if signed.key != root.public and record.name != LOCAL_DEVICE:
                updated = msgspec.structs.replace(record, number=record.number + 1)
                roster.put(RosterRow(updated, wire.sign(updated, root, fleet.id, record.name), ssh))


def read_device(fleet: Fleet, name: str) -> Device | None:
    with open_roster(fleet) as roster:
        row = roster.row(name) if is_name(name) else None
    return _device(row) if row and _is_ours(row) else None


def all_devices(fleet: Fleet) -> list[Device]:
    """Return the devices in name order, except those that only another host's tunnels reach."""
    with open_roster(fleet) as roster:
        return [_device(row) for row in roster.rows() if _is_ours(row)]


def removed_devices(fleet: Fleet) -> list[Device]:
    with open_roster(fleet) as roster:
        return [_device(row) for row in roster.rows() if row.record.removed]


def find_device(fleet: Fleet, name: str) -> Device:
    device = read_device(fleet, name)
    if device is None:
        known = {LOCAL_DEVICE, *(device.name for device in all_devices(fleet))}
        raise InputError(
            f"No device {name!r} is enrolled. {suggest(name, sorted(known))} "
            "Enrol one with `edge device add`."
        )
    return device


def _sign_records(fleet: Fleet, devices: Iterable[Device], *, removed: bool) -> None:
    root = cache(fleet.root_key)
    with open_roster(fleet) as roster, roster.writing():
        for device in devices:
            find_target(device.target)
            current = roster.row(device.name)
            number = max(now_ms(), current.record.number + 1 if current else 1)
            tags, tunnelled = dict(device.tags), device.tunnel_port is not None
            record = DeviceRecord(
                device.name, device.key, device.target, number, tags, removed, tunnelled
            )
            # Every home has a local device of its own, whose record never leaves it.
            key = SigningKey() if device.is_local else root()
            ssh = msgspec.json.encode(device.ssh).decode() if device.ssh else None
            roster.put(RosterRow(record, wire.sign(record, key, fleet.id, device.name), ssh))


def _is_ours(row: RosterRow) -> bool:
    return not row.record.removed and (row.ssh is not None or not row.record.tunnelled)


def _device(row: RosterRow) -> Device:
    ssh = msgspec.json.decode(row.ssh, type=SshAccess) if row.ssh else None
    return Device(row.record.name, row.record.key, row.record.target, row.record.tags, ssh)
