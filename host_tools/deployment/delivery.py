"""Follows published entries until their devices have settled them."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from host_tools.artifacts.blob_store import is_afield
from host_tools.connection.peer import Peer
from host_tools.connection.session import Session
from sdk.base.progress import Progress
from sdk.base.states import EntryState
from sdk.errors import LinkError
from sdk.protocol.entries import VerifiedEntry
from sdk.store.race_results import Candidate, Race

# A TensorRT engine may take half an hour to build.
DEFAULT_TIMEOUT = 3600.0
# Up to so many devices, each one's doings are shown. More are counted, and less often.
_SHOWN_DEVICES, _COUNT_SECONDS = 3, 2.0
_BROKER_SECONDS = 300.0
# The longest that a device pauses before it connects again.
_AWAY_SECONDS = 60.0

_Pair = tuple[Peer, VerifiedEntry]


@dataclass(frozen=True)
class DeviceOutcome:
    name: str
    # An `EntryState`.
    state: str
    reason: str | None
    bytes_received: int = 0
    selected: Candidate | None = None
    candidates: tuple[Candidate, ...] = ()
    # The winner's speed relative to fp32 on ONNX Runtime's CPU provider, if that was timed.
    speedup: float | None = None
    # True if other work kept the processor busy, so that the timings are rough.
    under_load: bool = False
    # Why the device does not use its target's accelerator.
    accelerator_unused: str | None = None
    # Why the data came through the broker rather than from the blob store.
    blob_store_unused: str | None = None
    # What the device does differently until its agent is upgraded.
    old_agent: str | None = None


def follow(
    session: Session,
    sent: Mapping[str, VerifiedEntry],
    needed: int,
    deadline: float,
    progress: Progress,
    *,
    insist: bool = False,
) -> list[DeviceOutcome]:
    """Wait for the devices that are at work, and for others only while `needed` hangs on them.

    One that is offline gets only the time to reconnect, unless we `insist`.
    """
    pairs = [(session.peers[name], mine) for name, mine in sent.items()]
    began, count_at = time.monotonic(), 0.0
    ring = deque(pairs)

    def pending() -> Iterator[_Pair]:
        return (pair for pair in pairs if _is_pending(*pair))

    def is_busy(peer: Peer, mine: VerifiedEntry) -> bool:
        if not _is_pending(peer, mine):
            return False
        return _is_under_way(peer, mine) or is_working(session, peer, mine)

    def settled() -> bool:
        if _any_in(ring, is_busy):
            return False
        done = sum(state_of(*pair)[0] in EntryState.DONE for pair in pairs)
        awaited = sum(insist or not _is_away(session, *pair, began) for pair in pending())
        return done >= needed or done + awaited < needed

    def show() -> None:
        nonlocal count_at
        if time.monotonic() < count_at:
            return
        doing = {peer.device.name: _doing(session, peer, mine) for peer, mine in pending()}
        if len(pairs) <= _SHOWN_DEVICES:
            progress("; ".join(f"{name}: {text}" for name, text in doing.items()))
            return
        count_at = time.monotonic() + _COUNT_SECONDS
        states = Counter(
            state_of(peer, mine)[0] if peer.online or peer.device.name not in doing else "offline"
            for peer, mine in pairs
        )
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        progress(f"{counts}; waiting for {needed}" if needed else counts)

    session.wait(settled, deadline - time.monotonic(), show)
    return [outcome_of(session, *pair) for pair in pairs]


def leave(
    session: Session, sent: Mapping[str, VerifiedEntry], timeout: float
) -> list[DeviceOutcome]:
    """Wait only until the broker holds the entries."""
    pairs = [(session.peers[name], mine) for name, mine in sent.items()]
    ring, patience = deque(pairs), min(timeout, _BROKER_SECONDS)
    if not session.wait(lambda: not _any_in(ring, _is_under_way), patience):
        lost = sum(_is_under_way(*pair) for pair in pairs)
        raise LinkError(
            f"The broker has not taken the entries of {lost} of {len(pairs)} devices. Run "
            "`edge doctor`, and then this command again."
        )
    return [outcome_of(session, *pair) for pair in pairs]


def _any_in(ring: deque[_Pair], holds: Callable[[Peer, VerifiedEntry], bool]) -> bool:
    """It starts where it last stopped, so asking after each message does not pass all devices."""
    for _ in range(len(ring)):
        if holds(*ring[0]):
            return True
        ring.rotate(-1)
    return False


def _is_pending(peer: Peer, mine: VerifiedEntry) -> bool:
    hopeless = peer.unreachable or peer.refuses(mine)
    return state_of(peer, mine)[0] == EntryState.PENDING and not hopeless


def _is_under_way(peer: Peer, mine: VerifiedEntry) -> bool:
    """The broker does not hold the entry yet, and no higher one has made it needless."""
    if peer.entries.get(mine.entry.model) != mine or peer.has_removed(mine):
        return False
    return peer.retained is None or mine.signed not in peer.retained.entries


def is_working(session: Session, peer: Peer, mine: VerifiedEntry) -> bool:
    """Of a device whose entry is pending: it is neither away nor kept waiting by a fault."""
    if not (peer.online or (peer.present and peer.hello)) or session.silence(peer):
        return False
    return peer.activity is not None or state_of(peer, mine)[1] is None


def _is_away(session: Session, peer: Peer, mine: VerifiedEntry, since: float) -> bool:
    """Never one that we were serving, and that has no other source: poor links come back."""
    if not (is_afield(peer.device) and session.is_caught_up(peer)):
        return False
    if peer.heard_at and mine.entry.version in peer.offered and mine.entry.source is None:
        return False
    return time.monotonic() - max(peer.heard_at, since) > _AWAY_SECONDS


def state_of(peer: Peer, mine: VerifiedEntry) -> tuple[str, str | None]:
    report = peer.model(mine.entry.model)
    if report is not None and report.entry == mine.signed:
        if report.loaded_by_hand:
            return (
                EntryState.SUPERSEDED,
                "A bundle was loaded on the device with `edge-agent load`.",
            )
        return report.state, report.reason
    known = peer.entries.get(mine.entry.model)
    if (known, report, mine.entry.version) == (None, None, None):  # The name is forgotten by now.
        return EntryState.REMOVED, None
    if known != mine:
        return EntryState.SUPERSEDED, "Another host has since deployed under this name."
    return EntryState.PENDING, peer.obstacle(mine)


def _doing(session: Session, peer: Peer, mine: VerifiedEntry) -> str:
    if fault := session.link_fault(peer):
        return f"cannot be reached: {fault}"
    if silence := session.silence(peer):
        return f"no answer for {silence // 10 * 10:.0f} s; waiting for it to come back"
    if not peer.online:
        return "offline; waiting for it to connect"
    activity = peer.activity
    if activity and (activity.model, activity.sequence) == (mine.entry.model, mine.entry.sequence):
        return activity.text
    if activity:
        return f"first working on '{activity.model}': {activity.text}"
    return state_of(peer, mine)[1] or "waiting for it to start"


def outcome_of(session: Session, peer: Peer, mine: VerifiedEntry) -> DeviceOutcome:
    state, reason = state_of(peer, mine)
    report, race, received, detour = peer.model(mine.entry.model), None, 0, None
    if report is not None and report.entry == mine.signed:
        received, detour = report.bytes_received, report.detour
        race = report.active.race if state == EntryState.ACTIVE and report.active else report.race
    if state == EntryState.PENDING:
        reason = reason or f"Not finished: {_doing(session, peer, mine)}"
        if peer.activity and peer.activity.sequence == mine.entry.sequence:
            received = max(received, peer.activity.bytes_received)
    race = race or Race()
    return DeviceOutcome(
        name=peer.device.name,
        state=state,
        reason=reason,
        bytes_received=received,
        selected=race.selected if state == EntryState.ACTIVE else None,
        candidates=race.candidates,
        speedup=_speedup(race),
        under_load=race.under_load,
        accelerator_unused=race.accelerator_unused,
        blob_store_unused=detour,
    )


def _speedup(race: Race) -> float | None:
    plain = [
        each.p50_ms
        for each in race.passing
        if (each.variant, each.runtime, each.provider) == ("onnx-fp32", "onnxruntime", "cpu")
        and each.p50_ms
    ]
    if not plain or race.selected is None or not race.selected.p50_ms:
        return None
    return round(min(plain) / race.selected.p50_ms, 2)
