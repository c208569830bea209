"""`rollback` and `remove`: new entries that take a deployment back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from host_tools.fleet.delivery import DeviceOutcome, check_timeout, deliver
from host_tools.fleet.deployment import catalogs_for
from host_tools.fleet.home import Fleet
from host_tools.fleet.peer import Peer
from host_tools.fleet.routes import connect
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.fleet.session import Session
from sdk.bundle.manifest import short
from sdk.children import Progress, ignore_progress
from sdk.errors import InputError, ModelNotFoundError
from sdk.protocol.messages import Entry, Installed
from sdk.text import suggest

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Withdrawal:
    model: str
    devices: tuple[DeviceOutcome, ...]
    # For each device, the version that it was sent back to. Empty for a removal.
    versions: dict[str, str]

    @property
    def succeeded(self) -> bool:
        return all(device.state in ("active", "removed") for device in self.devices)


def rollback(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    allow_interface_change: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Withdrawal:
    """Send devices back to the version that they had before; by default all that have `name`."""
    check_timeout(timeout)
    with _holders(name, target, devices, tags or {}, progress) as (session, peers):
        earlier = {peer.device.name: _version_before(peer, name) for peer in peers}
        if stuck := [device for device, installed in earlier.items() if installed is None]:
            raise InputError(
                f"'{name}' has no earlier version on {', '.join(stuck[:5])}. Deploy the one that "
                "you want, or name the other devices with --device."
            )
        confirm_many(f"Roll '{name}' back on", [p.device for p in peers], bool(devices) or confirm)
        wanted = {device: installed for device, installed in earlier.items() if installed}
        versions = {device: installed.version for device, installed in wanted.items()}
        catalogs = catalogs_for(session, name, versions, progress)
        entries = {
            device: Entry(
                name,
                0,
                to.version,
                catalogs[device],
                to.require,
                allow_interface_change,
                max_threads=to.max_threads,
            )
            for device, to in wanted.items()
        }
        outcomes = deliver(session, entries, timeout, progress)
    return Withdrawal(name, tuple(outcomes), {each: short(to) for each, to in versions.items()})


def remove(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Withdrawal:
    """Delete a model from devices; by default from all that have it."""
    check_timeout(timeout)
    with _holders(name, target, devices, tags or {}, progress) as (session, peers):
        confirm_many(f"Remove '{name}' from", [p.device for p in peers], bool(devices) or confirm)
        entries = {peer.device.name: Entry(name, 0, None) for peer in peers}
        return Withdrawal(name, tuple(deliver(session, entries, timeout, progress)), {})


@contextmanager
def _holders(
    name: str,
    target: str | None,
    devices: Sequence[str],
    tags: Mapping[str, str],
    progress: Progress,
) -> Iterator[tuple[Session, list[Peer]]]:
    fleet = Fleet.open()
    with connect(fleet, select_devices(fleet, devices, target, tags), progress) as session:
        models = {device: _models_of(peer) for device, peer in session.peers.items()}
        lacking = [device for device in models if name not in models[device]]
        if len(lacking) == len(models) or (devices and lacking):
            known = sorted({model for each in models.values() for model in each})
            where = f"on {', '.join(lacking[:5])}" if devices else "on any device"
            raise ModelNotFoundError(f"No model {name!r} is {where}. {suggest(name, known)}")
        yield session, [peer for device, peer in session.peers.items() if name in models[device]]


def _models_of(peer: Peer) -> set[str]:
    reported = peer.report.models.items() if peer.report else ()
    assigned = {model for model, known in peer.entries.items() if known.entry.version}
    return assigned | {model for model, report in reported if report.active}


def _version_before(peer: Peer, name: str) -> Installed | None:
    """Before the last deployment: if that is still pending, the version that serves now."""
    report, last = peer.model(name), peer.entries.get(name)
    if report is None or report.active is None:
        return None
    unsettled = last is not None and (last.signed != report.entry or report.state == "pending")
    held = {each.version for each in (report.active, report.previous) if each}
    # A pending entry for the previous version is this very rollback, being asked for again.
    if last is not None and unsettled and last.entry.version not in held:
        return report.active
    return report.previous
