"""Follows published entries until each device has an outcome."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from host_tools.artifacts.blob_store import uses_fleet_broker
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from sdk.base.formats import is_upgrade, model_of
from sdk.base.progress import Progress
from sdk.base.states import EntryState
from sdk.bundle.release import ONLY, full_name
from sdk.errors import LinkError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import ReportedModel
from sdk.store.race_results import Candidate, Race

# A TensorRT engine may take half an hour to build.
DEFAULT_TIMEOUT = 3600.0
# Up to this many devices, progress shows each one's activity. Above it, progress shows counts.
_SHOWN_DEVICES, _COUNT_SECONDS = 3, 2.0
_BROKER_SECONDS = 300.0
# The longest that a device waits before it reconnects.
_RECONNECT_SECONDS = 60.0

_Pair = tuple[Peer, VerifiedEntry]


@dataclass(frozen=True)
class MemberOutcome:
    """The race of one model of a release. The fields are those of `DeviceOutcome`."""

    # As in "ocr/rec".
    model: str
    selected: Candidate | None
    candidates: tuple[Candidate, ...]
    speedup: float | None
    under_load: bool
    accelerator_unused: str | None
    # True if the device's previous version had this very model.
    unchanged: bool = False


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
    # The races of a release's models. Of a rejected release, only the one that failed.
    members: tuple[MemberOutcome, ...] = ()


def follow(
    session: Session,
    sent: Mapping[str, VerifiedEntry],
    needed: int,
    deadline: float,
    progress: Progress,
    *,
    insist: bool = False,
    since: float | None = None,
) -> list[DeviceOutcome]:
    """Wait for the devices that are working, and for others only while `needed` depends on them.

    An offline device gets only the time to reconnect, unless `insist` is set. That time counts
    from now, or from `since` if the entries were published earlier.
    """
    pairs = [(session.peers[name], assigned) for name, assigned in sent.items()]
    began, count_at = time.monotonic() if since is None else since, 0.0
    ring = deque(pairs)

    def pending() -> Iterator[_Pair]:
        return (pair for pair in pairs if _is_pending(*pair))

    def is_busy(peer: Peer, assigned: VerifiedEntry) -> bool:
        if not _is_pending(peer, assigned):
            # It may be an entry that an old agent never took, and would take once it is upgraded.
            return bool(peer.cannot_take(assigned)) and _is_unpublished(peer, assigned)
        return _is_unpublished(peer, assigned) or is_working(session, peer, assigned)

    def settled() -> bool:
        if _any_in(ring, is_busy):
            return False
        done = sum(state_of(*pair)[0] in EntryState.DONE for pair in pairs)
        awaited = sum(insist or not _is_gone(session, *pair, began) for pair in pending())
        return done >= needed or done + awaited < needed

    def show() -> None:
        nonlocal count_at
        if time.monotonic() < count_at:
            return
        doing = {
            peer.device.name: _progress_text(session, peer, assigned)
            for peer, assigned in pending()
        }
        if len(pairs) <= _SHOWN_DEVICES:
            progress("; ".join(f"{name}: {text}" for name, text in doing.items()))
            return
        count_at = time.monotonic() + _COUNT_SECONDS
        states = Counter(
            state_of(peer, assigned)[0]
            if peer.online or peer.device.name not in doing
            else "offline"
            for peer, assigned in pairs
        )
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        progress(f"{counts}; waiting for {needed}" if needed else counts)

    session.wait(settled, deadline - time.monotonic(), show)
    return [outcome_of(session, *pair) for pair in pairs]


def wait_until_published(
    session: Session, sent: Mapping[str, VerifiedEntry], timeout: float
) -> list[DeviceOutcome]:
    """Wait only until the broker holds the entries, as --detach does."""
    pairs = [(session.peers[name], assigned) for name, assigned in sent.items()]
    ring, seconds = deque(pairs), min(timeout, _BROKER_SECONDS)
    if not session.wait(lambda: not _any_in(ring, _is_unpublished), seconds):
        lost = sum(_is_unpublished(*pair) for pair in pairs)
        raise LinkError(
            f"The broker has not taken the entries of {lost} of {len(pairs)} devices. Run "
            "`edge doctor`, and then this command again."
        )
    return [outcome_of(session, *pair) for pair in pairs]


def _any_in(ring: deque[_Pair], holds: Callable[[Peer, VerifiedEntry], bool]) -> bool:
    """Whether any pair satisfies `holds`.

    The search resumes at the last match, so a call after each message does not scan all devices.
    """
    for _ in range(len(ring)):
        if holds(*ring[0]):
            return True
        ring.rotate(-1)
    return False


def _is_pending(peer: Peer, assigned: VerifiedEntry) -> bool:
    blocked = peer.unreachable or peer.refuses(assigned)
    return state_of(peer, assigned)[0] == EntryState.PENDING and not blocked


def _is_unpublished(peer: Peer, assigned: VerifiedEntry) -> bool:
    """Whether the broker has yet to get the entry, and no later entry has replaced it."""
    if peer.entries.get(assigned.entry.model) != assigned or peer.has_removed(assigned):
        return False
    return peer.retained is None or assigned.signed not in peer.retained.entries


def is_working(session: Session, peer: Peer, assigned: VerifiedEntry) -> bool:
    """Whether a device with a pending entry is online and not blocked by a fault."""
    if not (peer.online or (peer.present and peer.hello)) or session.silence(peer):
        return False
    return peer.activity is not None or state_of(peer, assigned)[1] is None


def _is_gone(session: Session, peer: Peer, assigned: VerifiedEntry, since: float) -> bool:
    """Whether the device has been offline for too long to wait for.

    A device that was downloading from this command and has no other source is always waited for,
    because poor links come back.
    """
    if not (uses_fleet_broker(peer.device) and session.is_caught_up(peer)):
        return False
    if peer.heard_at and assigned.entry.version in peer.offered and assigned.entry.source is None:
        return False
    return time.monotonic() - max(peer.heard_at, since) > _RECONNECT_SECONDS


def state_of(peer: Peer, assigned: VerifiedEntry) -> tuple[str, str | None]:
    report = peer.model(assigned.entry.model)
    if report is not None and report.entry == assigned.signed:
        if report.loaded_by_hand:
            return (
                EntryState.SUPERSEDED,
                "A bundle was loaded on the device with `edge-agent load`.",
            )
        return report.state, report.reason
    known = peer.entries.get(assigned.entry.model)
    if (known, report, assigned.entry.version) == (
        None,
        None,
        None,
    ):  # The removal has been forgotten.
        return EntryState.REMOVED, None
    if known != assigned:
        return EntryState.SUPERSEDED, "Another host has since deployed under this name."
    if refusal := peer.cannot_take(assigned):
        return (
            (EntryState.REJECTED, refusal) if assigned.entry.version else (EntryState.REMOVED, None)
        )
    return EntryState.PENDING, peer.obstacle(assigned)


def _progress_text(session: Session, peer: Peer, assigned: VerifiedEntry) -> str:
    if fault := session.link_fault(peer):
        return f"cannot be reached: {fault}"
    if silence := session.silence(peer):
        return f"no answer for {silence // 10 * 10:.0f} s; waiting for it to come back"
    if not peer.online:
        return "offline; waiting for it to connect"
    activity = peer.activity
    if activity and (activity.model, activity.sequence) == (
        assigned.entry.model,
        assigned.entry.sequence,
    ):
        return activity.text
    if activity:
        work = "its agent's upgrade" if is_upgrade(activity.model) else f"'{activity.model}'"
        return f"first working on {work}: {activity.text}"
    return state_of(peer, assigned)[1] or "waiting for it to start"


def outcome_of(session: Session, peer: Peer, assigned: VerifiedEntry) -> DeviceOutcome:
    state, reason = state_of(peer, assigned)
    report, received, store_unused, members = peer.model(assigned.entry.model), 0, None, {}
    if report is not None and report.entry == assigned.signed:
        received, store_unused = report.bytes_received, report.detour
        members = _member_outcomes(model_of(assigned.entry.model), report, state)
    if state == EntryState.PENDING:
        reason = reason or f"Not finished: {_progress_text(session, peer, assigned)}"
        if peer.activity and peer.activity.sequence == assigned.entry.sequence:
            received = max(received, peer.activity.bytes_received)
    only = members.pop(ONLY, None) or _member_outcome("", Race(), state)
    raced = (only, *members.values())
    unused = (f"{it.model}: {why}" for it in members.values() if (why := it.accelerator_unused))
    return DeviceOutcome(
        name=peer.device.name,
        state=state,
        reason=reason,
        bytes_received=received,
        selected=only.selected,
        candidates=only.candidates,
        speedup=only.speedup,
        under_load=any(each.under_load for each in raced),
        accelerator_unused=only.accelerator_unused or " ".join(unused) or None,
        blob_store_unused=store_unused,
        members=tuple(members.values()),
    )


def _member_outcomes(model: str, report: ReportedModel, state: str) -> dict[str, MemberOutcome]:
    if state not in EntryState.INSTALLED or report.active is None:
        name = full_name(model, report.member)
        return {report.member: _member_outcome(name, report.race, state)} if report.race else {}
    before = {each.version for each in report.previous.members.values()} if report.previous else ()
    return {
        member: _member_outcome(
            full_name(model, member), each.race or Race(), state, unchanged=each.version in before
        )
        for member, each in report.active.each_member().items()
    }


def _member_outcome(name: str, race: Race, state: str, *, unchanged: bool = False) -> MemberOutcome:
    return MemberOutcome(
        model=name,
        selected=race.selected if state in EntryState.INSTALLED else None,
        candidates=race.candidates,
        speedup=_speedup(race),
        under_load=race.under_load,
        accelerator_unused=race.accelerator_unused,
        unchanged=unchanged,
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
