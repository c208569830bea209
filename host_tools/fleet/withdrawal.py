"""`rollback` and `remove`: new entries that take a deployment back."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from host_tools.fleet.connection.peer import Peer
from host_tools.fleet.connection.routes import connect
from host_tools.fleet.connection.session import Session
from host_tools.fleet.delivery import DeviceOutcome, follow, state_of
from host_tools.fleet.home import Fleet
from host_tools.fleet.rollout.muster import unfinished_canaries
from host_tools.fleet.rollout.pacing import check_pacing
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.fleet.standing import record_rollback, record_standing
from host_tools.fleet.supply.supplier import Supply
from sdk.bundle.manifest import short
from sdk.children import Progress, ignore_progress
from sdk.errors import InputError, ModelNotFoundError
from sdk.protocol.messages import Entry, Installed
from sdk.text import suggest

DEFAULT_TIMEOUT = 300.0
_NO_WAY_BACK = "It has no earlier version, so it was left as it is. Deploy the one that you want."


@dataclass(frozen=True)
class Withdrawal:
    model: str
    devices: tuple[DeviceOutcome, ...]
    # For each device, the version that it was sent back to. Empty for a removal.
    versions: dict[str, str]
    # How many devices had to finish.
    min_active: int
    # Devices that were left alone, because the unfinished rollout that this undoes spared them.
    untouched: int = 0

    @property
    def succeeded(self) -> bool:
        return sum(each.state in ("active", "removed") for each in self.devices) >= self.min_active


def rollback(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    allow_interface_change: bool = False,
    min_active: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Withdrawal:
    """Send devices back to the version that they had before; by default all that have `name`."""
    pacing = check_pacing(timeout, min_active)
    with _holders(name, target, devices, tags or {}, progress) as (session, holders):
        canaries = [] if devices else unfinished_canaries(holders, name)
        peers = canaries or holders
        earlier = _versions_before(peers, name)
        wanted = {device: installed for device, installed in earlier.items() if installed}
        if not devices:
            wanted |= _for_the_empty_handed(peers, name, wanted)
        stuck = [device for device in earlier if device not in wanted]
        if stuck and (devices or not wanted):
            raise InputError(
                f"'{name}' has no earlier version on {', '.join(stuck[:5])}. Deploy the one that "
                "you want, or name the other devices with --device."
            )
        needed = pacing.needed(len(peers))
        going = [session.peers[device].device for device in wanted]
        confirm_many(f"Roll '{name}' back on", going, bool(devices) or confirm)
        versions = {device: installed.version for device, installed in wanted.items()}
        # The devices hold the files, so no upload or hub can delay this.
        supply = Supply(session, None, name, versions, progress, deltas=False)
        # Others may need them, from where the devices got theirs if this host lacks the version.
        catalogs = {to.version: to.catalog for to in earlier.values() if to and to.catalog}
        entries = {
            device: Entry(
                name,
                0,
                to.version,
                supply.whole_catalog(to.version) or catalogs.get(to.version),
                to.require,
                allow_interface_change,
                max_threads=to.max_threads,
            )
            for device, to in wanted.items()
        }
        sent = {device: supply.give(device, entry) for device, entry in entries.items()}
        deadline = time.monotonic() + timeout
        if not (devices or canaries):
            taken = [(device, entries[device.name]) for device in going]
            record_rollback(session.fleet, name, taken, tags or {})
        awaited = min(needed, len(sent))
        outcomes = follow(session, sent, awaited, deadline, progress, insist=pacing.insists)
    outcomes += [DeviceOutcome(each, "rejected", _NO_WAY_BACK) for each in stuck]
    shown = {device: short(version) for device, version in versions.items()}
    return Withdrawal(name, tuple(outcomes), shown, needed, len(holders) - len(peers))


def remove(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    min_active: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Withdrawal:
    """Delete a model from devices; by default from all that have it."""
    pacing = check_pacing(timeout, min_active)
    with _holders(name, target, devices, tags or {}, progress) as (session, peers):
        needed, entry = pacing.needed(len(peers)), Entry(name, 0, None)
        confirm_many(f"Remove '{name}' from", [p.device for p in peers], bool(devices) or confirm)
        sent = {peer.device.name: session.assign(peer, entry) for peer in peers}
        if not devices:
            record_standing(session.fleet, entry, target, tags or {})
        deadline = time.monotonic() + timeout
        outcomes = follow(session, sent, needed, deadline, progress, insist=pacing.insists)
    return Withdrawal(name, tuple(outcomes), {}, needed)


def _for_the_empty_handed(
    peers: Sequence[Peer], name: str, wanted: Mapping[str, Installed]
) -> dict[str, Installed]:
    """A device that has no version yet would otherwise go on to install the withdrawn one."""
    counts: dict[str, Counter[Installed]] = {}
    for peer in peers:
        if to := wanted.get(peer.device.name):
            counts.setdefault(peer.device.target, Counter())[
                replace(to, race=None, catalog=None)
            ] += 1
    usual = {target: each.most_common(1)[0][0] for target, each in counts.items()}
    return {
        peer.device.name: usual[peer.device.target]
        for peer in peers
        if peer.device.target in usual and not ((report := peer.model(name)) and report.active)
    }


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


def _versions_before(peers: Sequence[Peer], name: str) -> dict[str, Installed | None]:
    """A device that refused what the others are now taken off, or left it, is back already."""
    last = [(peer, known) for peer in peers if (known := peer.entries.get(name))]
    back = [pair for pair in last if state_of(*pair)[0] in ("rejected", "rolled_back")]
    spared = {peer.device.name for peer, _ in back}
    withdrawn = {known.entry.version for peer, known in last if peer.device.name not in spared}
    earlier = {peer.device.name: _version_before(peer, name) for peer in peers}
    for peer, known in back:
        active = report.active if (report := peer.model(name)) else None
        if active and active.version != known.entry.version and known.entry.version in withdrawn:
            earlier[peer.device.name] = active
    return earlier


def _version_before(peer: Peer, name: str) -> Installed | None:
    """Before the last deployment: if that is still pending, the version that serves now.

    Never the version of a stopped rollout, which its canaries hold as their previous one.
    """
    report, last = peer.model(name), peer.entries.get(name)
    if report is None or report.active is None:
        return None
    unsettled = last is not None and (last.signed != report.entry or report.state == "pending")
    held = {each.version for each in (report.active, report.previous) if each}
    # A pending entry for the previous version is this very rollback, being asked for again.
    if last is not None and unsettled and last.entry.version not in held:
        return report.active
    failed = last.entry.wave.failed_version if last and last.entry.wave else None
    return None if report.previous and report.previous.version == failed else report.previous
