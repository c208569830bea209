"""`device upgrade --cancel`: takes back the upgrades that devices have not finished."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from host_tools.connection.routes import connect
from host_tools.deployment.delivery import state_of
from host_tools.fleet.home import Fleet
from host_tools.upgrade.upgrading import choose_devices
from host_tools.upgrade.waves import withdraw
from sdk.base.formats import AGENT
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.protocol.records import UPGRADE


@dataclass(frozen=True)
class CancelledUpgrade:
    name: str
    # False if the device has not answered. It learns of the cancellation when it next connects.
    confirmed: bool
    # The version of the agent that it last reported.
    agent: str | None


@dataclass(frozen=True)
class CancelledUpgrades:
    # Only the devices that had a pending upgrade.
    devices: tuple[CancelledUpgrade, ...]


def cancel_upgrades(
    names: Sequence[str] = (),
    *,
    target: str | None = None,
    tags: Mapping[str, str] | None = None,
    progress: Progress = ignore_progress,
) -> CancelledUpgrades:
    """Cancel the pending upgrades of the named devices, or of all that match.

    A device that has passed its trial keeps the new agent. It is safe to repeat.
    """
    fleet = Fleet.open()
    chosen = choose_devices(fleet, names, target, tags or {})
    fleet.require_right(UPGRADE)
    with connect(fleet, chosen, progress) as session:
        pending = {
            name: replace(known.entry, wave=None)
            for name, peer in session.peers.items()
            if (known := peer.entries.get(AGENT))
            and known.entry.version
            and state_of(peer, known)[0] == EntryState.PENDING
        }
        confirmed = withdraw(session, pending, progress)
        reports = {name: session.peers[name].report for name in pending}
    devices = (
        CancelledUpgrade(name, name in confirmed, report.agent if report else None)
        for name, report in reports.items()
    )
    return CancelledUpgrades(tuple(devices))
