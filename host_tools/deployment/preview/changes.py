"""What a plan says, and how one device stands against the entry that it should have. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from host_tools.connection.session.peer import Peer
from host_tools.deployment.comparing.verdict import VersionComparison
from host_tools.deployment.delivery import state_of
from host_tools.deployment.rollback_plan import asks_for
from sdk.base.formats import is_shadow, model_of
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.protocol.messages import Entry, Installed
from sdk.store.policy import RunPolicy


class Action:
    """What becomes of one model on one device."""

    INSTALL: Final = "install"
    UPDATE: Final = "update"
    # The version stays, and gets other options.
    OPTIONS: Final = "options"
    # A version that failed is tried again.
    RETRY: Final = "retry"
    # An earlier command's work is finished: a rollout goes on, or the files are served.
    RESUME: Final = "resume"
    REMOVE: Final = "remove"

    # The following change nothing.

    UNCHANGED: Final = "unchanged"
    # The device has been told, and has not finished.
    WAITING: Final = "waiting"
    # It rejected the version, or was rolled back from it.
    FAILED: Final = "failed"
    # It is spared a version that was rolled back elsewhere.
    HELD_BACK: Final = "held_back"

    SIGNING: Final = (INSTALL, UPDATE, OPTIONS, RETRY)
    CHANGING: Final = (*SIGNING, RESUME, REMOVE)


@dataclass(frozen=True, kw_only=True)
class DeviceChange:
    device: str
    model: str
    shadow: bool
    # One of "install", "update", "options", "retry", "resume" or "remove". For what stays as it
    # is, one of "waiting", "failed" or "held_back".
    action: str
    # The first eight digits of the version that it should have, and of the one that it has.
    version: str | None
    running: str | None
    online: bool
    # True if it gets the version only when its wave of a rollout comes.
    in_waves: bool = False
    # What the device would fetch before it switches.
    bytes_to_send: int = 0
    # True if its runtimes are not known, so that every variant is counted.
    at_most: bool = False
    reason: str | None = None


@dataclass(frozen=True)
class OrderChange:
    """A change in what the devices that join later get."""

    model: str
    shadow: bool
    # None takes the standing order away.
    version: str | None
    target: str | None
    tags: Mapping[str, str]


@dataclass(frozen=True)
class FleetPlan:
    changes: tuple[DeviceChange, ...]
    orders: tuple[OrderChange, ...]
    bytes_to_send: int
    # The models that are not as they should be, and about which nothing would be done.
    unsettled: tuple[DeviceChange, ...]
    # How many models are as they should be, summed over the devices.
    unchanged: int
    comparisons: tuple[VersionComparison, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def would_change(self) -> bool:
        """Whether there is anything to do."""
        return bool(self.changes or self.orders)


class Standing(NamedTuple):
    action: str
    reason: str | None = None


def standing_of(peer: Peer, wanted: Entry) -> Standing:
    known = peer.entries.get(wanted.model)
    if known and asks_for(known.entry, wanted):
        state, reason = state_of(peer, known)
        if state in EntryState.INSTALLED:
            return Standing(Action.UNCHANGED)
        if state == EntryState.PENDING:
            return Standing(Action.FAILED if peer.obstacle(known) else Action.WAITING, reason)
        if state in (EntryState.REJECTED, EntryState.ROLLED_BACK):
            did = "rejected it" if state == EntryState.REJECTED else "rolled back by itself"
            return Standing(Action.FAILED, f"The device {did}. {reason or ''}".strip())
        return Standing(Action.UPDATE, reason)
    if (active := active_on(peer, wanted.model)) is None:
        return Standing(Action.INSTALL)
    if active.version != wanted.version:
        return Standing(Action.UPDATE)
    if known is None:
        return Standing(Action.OPTIONS, "No trusted entry says which options it has.")
    if known.entry.version != wanted.version:
        return Standing(Action.UPDATE, "This cancels a change that it has not made.")
    return Standing(Action.OPTIONS, _changed_options(known.entry, wanted))


def active_on(peer: Peer, name: str) -> Installed | None:
    report = peer.model(name)
    return report.active if report else None


def change_on(peer: Peer, entry: Entry, standing: Standing) -> DeviceChange:
    active = active_on(peer, entry.model)
    return DeviceChange(
        device=peer.device.name,
        model=model_of(entry.model),
        shadow=is_shadow(entry.model),
        action=standing.action,
        version=entry.version and short(entry.version),
        running=short(active.version) if active else None,
        online=peer.online,
        reason=standing.reason,
    )


def order_change(entry: Entry, target: str | None, tags: Mapping[str, str]) -> OrderChange:
    version = entry.version and short(entry.version)
    return OrderChange(model_of(entry.model), is_shadow(entry.model), version, target, tags)


def _changed_options(old: Entry, new: Entry) -> str:
    def shown(value: object) -> str:
        return "none" if value is None else str(value).lower().removesuffix(".0")

    return " ".join(
        f"{name.removesuffix('_ms').replace('_', '-')} goes from {shown(was)} to {shown(now)}."
        for name in RunPolicy.__struct_fields__
        if (was := getattr(old, name)) != (now := getattr(new, name))
    )
