"""`device upgrade`: sends this computer's agent to devices, over the broker."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from host_tools.base.paths import PathLike
from host_tools.connection.hub.client import HubClient
from host_tools.connection.routes import connect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import DEFAULT_TIMEOUT, DeviceOutcome, wait_until_published
from host_tools.deployment.rollout.controller import Rollout
from host_tools.deployment.rollout.shares import Share
from host_tools.deployment.rollout.waves import Policy
from host_tools.deployment.upload import Uploader, hub_for
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.monitoring.agents import upgrade_status
from host_tools.retention.needs import tidy_host
from host_tools.upgrade.packing import Packer
from host_tools.upgrade.resolution import NeedsEnrolmentError
from host_tools.upgrade.waves import UpgradeController, UpgradeMembership
from sdk.base.formats import AGENT
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, InputError
from sdk.protocol.features import UPGRADES
from sdk.protocol.messages import Entry
from sdk.protocol.records import UPGRADE
from sdk.protocol.upgrades import is_lower
from sdk.setup.options import check_timeout

# The states of devices that are sent nothing. The last one fails the command.
CURRENT: Final = "current"
NEWER: Final = "newer"
REFUSED: Final = "refused"


@dataclass(frozen=True)
class UpgradedDevice:
    name: str
    # "active" once the new agent has passed its trial. A device that was sent nothing is "current",
    # "newer" or "refused". Any other is "pending", "rejected", "rolled_back", "held_back" or
    # "superseded", as in a deployment.
    state: str
    reason: str | None
    # The version of the agent that it last reported.
    agent: str | None
    bytes_received: int = 0


@dataclass(frozen=True)
class AgentUpgrade:
    # The version of the agent that was offered, and the first digits of its wheel's hash.
    agent: str
    build: str
    devices: tuple[UpgradedDevice, ...]
    # This is None if no device was sent anything.
    rollout: Rollout | None
    # True if a blob store or a hub will serve the devices that are still pending.
    served_later: bool
    notes: tuple[str, ...]

    @property
    def succeeded(self) -> bool:
        """Whether every device runs this agent or a newer one."""
        if self.rollout is not None and self.rollout.state != "passed":
            return False
        return all(each.state in (EntryState.ACTIVE, CURRENT, NEWER) for each in self.devices)


def upgrade_devices(
    names: Sequence[str] = (),
    *,
    target: str | None = None,
    tags: Mapping[str, str] | None = None,
    wheels: Sequence[PathLike] = (),
    canary: int | str = 1,
    soak: float = Policy.soak,
    max_failures: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> AgentUpgrade:
    """Upgrade the agents of the named devices, or of all that match, to this computer's edgeship.

    The devices go in waves, of which the first has `canary` of them. Each wave is watched for
    `soak` seconds, and more than `max_failures` failures stop the rest. A device whose new agent
    fails returns to its old one and raises no error, so check `succeeded`. It is safe to repeat.

    The wheels that a device lacks come from pip's index, or only from the files and folders in
    `wheels`. If one of those files is a wheel of edgeship, that agent is sent instead.
    """
    check_timeout(timeout)
    policy = Policy(Share.parse(canary, "--canary"), soak, min_calls=0, max_failures=max_failures)
    fleet, tags = Fleet.open(), dict(tags or {})
    chosen = choose_devices(fleet, names, target, tags)
    fleet.require_right(UPGRADE)
    with tempfile.TemporaryDirectory(prefix="edgeship-") as scratch:
        packer = Packer(fleet, wheels, Path(scratch))
        confirm_many("Upgrade", chosen, bool(names) or confirm, naming="name them")
        with hub_for(fleet, chosen) as hub:
            _refuse_old_hub(hub)
            with connect(fleet, chosen, progress) as session:
                progress("choosing the wheels that each device lacks")
                plans = {name: _plan(peer, packer) for name, peer in session.peers.items()}
                entries = {name: it for name, it in plans.items() if isinstance(it, Entry)}
                outcomes = {name: it for name, it in plans.items() if not isinstance(it, Entry)}
                _forget_failures(session, outcomes, timeout)
                versions = {name: it.version for name, it in entries.items() if it.version}
                uploader = Uploader(session, hub, AGENT, versions, progress, deltas=False)
                rollout = None
                if entries:
                    uploader.upload()
                    selection = (target, tags, sorted(set(names)))
                    members = UpgradeMembership(session.peers, packer.build, entries, selection)
                    controller = UpgradeController(session, uploader, members, policy, progress)
                    rollout, reached = controller.run(time.monotonic() + timeout)
                    outcomes |= reached
                tidy_host(session)
                devices = tuple(_result(it, outcomes[name]) for name, it in session.peers.items())
    notes = tuple(uploader.notes)
    return AgentUpgrade(
        packer.agent, short(packer.build), devices, rollout, uploader.served_later, notes
    )


def choose_devices(
    fleet: Fleet, names: Sequence[str], target: str | None, tags: Mapping[str, str]
) -> list[Device]:
    if names and (tags or target):
        raise InputError("Give the devices' names, or --tag and --target, but not both.")
    if LOCAL_DEVICE in tuple(names):
        raise InputError("'local' is this computer. Upgrade its edgeship with pip.")
    chosen = [it for it in select_devices(fleet, names, target, tags) if not it.is_local]
    if not chosen:
        raise InputError("No such device is enrolled. `edge device list` shows those that are.")
    return chosen


def _refuse_old_hub(hub: HubClient | None) -> None:
    """Such a hub would erase the upgrade's entries from the broker, whoever served the files."""
    if hub is not None and not (hub.answer and hub.answer.serves_upgrades):
        raise EdgeError(
            "The hub is too old for agent upgrades, so nothing was sent. Upgrade edgeship on its "
            "server, restart `edge hub`, and repeat this command."
        )


def _plan(peer: Peer, packer: Packer) -> Entry | DeviceOutcome:
    """Return the device's entry, or why it gets none."""
    name, report, last = peer.device.name, peer.report, upgrade_status(peer)
    over_ssh = f"Run `edge device add {name}`"
    if report is None:
        why = peer.unreachable or "Repeat this command once it is online."
        return DeviceOutcome(name, REFUSED, f"It has never reported what it needs. {why}")
    is_pending = last is not None and last.state == EntryState.PENDING
    for number in (report.agent, last.agent if last and is_pending else None):
        if number and is_lower(packer.agent, number):
            why = f"It runs or awaits agent {number}. Upgrade edgeship on this computer."
            return DeviceOutcome(name, NEWER, why)
    if not peer.has(UPGRADES) or report.platform is None:
        why = f"Its agent cannot upgrade itself. {over_ssh} once more, which needs ssh or a file."
        return DeviceOutcome(name, REFUSED, why)
    # An agent on trial reports its own build already.
    held = peer.model(AGENT)
    if report.build == packer.build and not (is_pending or (held and held.problem)):
        return DeviceOutcome(name, CURRENT, None)
    try:
        version = packer.pack(report)
    except NeedsEnrolmentError as error:
        return DeviceOutcome(name, REFUSED, f"{error} {over_ssh} instead.")
    except EdgeError as error:
        return DeviceOutcome(name, REFUSED, str(error))
    return Entry(AGENT, 0, version, installation=report.platform.installation, agent=packer.agent)


def _forget_failures(
    session: Session, outcomes: Mapping[str, DeviceOutcome], timeout: float
) -> None:
    """A device that runs the wanted agent need no longer show that another one failed."""
    sent = {}
    for name in (name for name, each in outcomes.items() if each.state == CURRENT):
        peer = session.peers[name]
        if upgrade_status(peer) and peer.report and (base := peer.report.platform):
            sent[name] = session.assign(peer, Entry(AGENT, 0, None, installation=base.installation))
    wait_until_published(session, sent, timeout)


def _result(peer: Peer, outcome: DeviceOutcome) -> UpgradedDevice:
    agent = peer.report.agent if peer.report else None
    return UpgradedDevice(
        outcome.name, outcome.state, outcome.reason, agent, outcome.bytes_received
    )
