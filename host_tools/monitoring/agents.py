"""What a device's agent is: whether it is behind this computer, and how its upgrade fares."""

from dataclasses import dataclass
from datetime import datetime
from functools import cache

from host_tools.connection.session.peer import Peer
from host_tools.monitoring.model_status import given_at
from sdk.base.formats import AGENT
from sdk.base.states import EntryState
from sdk.bundle.blob import Blob
from sdk.errors import EdgeError
from sdk.protocol.features import FEATURES
from sdk.protocol.upgrades import is_lower
from sdk.setup.wheel import own_wheel
from sdk.version import VERSION


@dataclass(frozen=True)
class UpgradeStatus:
    """An upgrade of the agent that has not taken effect."""

    # The version of the new agent.
    agent: str | None
    # "pending", "rejected" before it ran, "rolled_back" after, "held_back" if its rollout was
    # stopped, or "damaged" if it was confirmed and has had a problem since.
    state: str
    reason: str | None
    # When it was asked for, and whether it is pending because of a fault.
    given_at: datetime | None = None
    blocked: bool = False

    @property
    def has_failed(self) -> bool:
        return self.state != EntryState.PENDING

    def __str__(self) -> str:
        subject = f"The upgrade to agent {self.agent}" if self.agent else "The agent's upgrade"
        return f"{subject} is {self.state.replace('_', ' ')}. {self.reason or ''}".strip()


def is_behind(peer: Peer) -> bool:
    """Whether the agent is older than this computer's edgeship, by number or by its features."""
    report = peer.report
    if report is None or peer.device.is_local or is_lower(VERSION, report.agent):
        return False
    return is_lower(report.agent, VERSION) or not set(FEATURES).issubset(report.features)


def is_other_build(peer: Peer) -> bool:
    """Whether the agent has this computer's number but other code. Either may be the newer."""
    report = peer.report
    if report is None or report.build is None or report.agent != VERSION or is_behind(peer):
        return False
    return _own_build() not in (None, report.build)


@cache
def _own_build() -> str | None:
    try:
        return Blob.of_bytes(own_wheel()).sha256
    except EdgeError:  # edgeship runs from a folder, and could not send itself either.
        return None


def upgrade_status(peer: Peer) -> UpgradeStatus | None:
    known, report = peer.entries.get(AGENT), peer.model(AGENT)
    agent = known.entry.agent if known else None
    if known is not None and known.entry.version is not None:
        state, reason = EntryState.PENDING, peer.obstacle(known)
        if report is not None and report.entry == known.signed:
            state, reason = report.state, report.reason
        blocked = state == EntryState.PENDING and bool(reason)
        if state == EntryState.PENDING and peer.activity and peer.activity.model == AGENT:
            reason, blocked = peer.activity.text, False
        if state not in EntryState.DONE:
            return UpgradeStatus(agent, state, reason, given_at(known), blocked)
    elif known is not None and known.entry.wave and not peer.has_removed(known):
        return UpgradeStatus(agent, EntryState.HELD_BACK, known.entry.wave.stopped)
    if report is not None and report.problem:
        return UpgradeStatus(agent, EntryState.DAMAGED, report.problem)
    return None
