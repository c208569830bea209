"""Publishes entries, and follows each until its device has settled it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from host_tools.fleet.peer import Peer
from host_tools.fleet.session import Session
from sdk.children import Progress
from sdk.errors import InputError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry
from sdk.race_results import Candidate, Race

# A TensorRT engine may take half an hour to build.
DEFAULT_TIMEOUT = 3600.0


@dataclass(frozen=True)
class DeviceOutcome:
    name: str
    # "active", "pending", "rejected", "rolled_back", "superseded" or "removed".
    state: str
    reason: str | None
    bytes_received: int
    selected: Candidate | None
    candidates: tuple[Candidate, ...]
    # The winner's speed over that of fp32 on ONNX Runtime's CPU provider, where that raced.
    speedup: float | None
    under_load: bool
    accelerator_unused: str | None


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < float("inf"):
        raise InputError(f"--timeout is {timeout:g}. Give seconds, above 0.")


def deliver(
    session: Session, entries: Mapping[str, Entry], timeout: float, progress: Progress
) -> list[DeviceOutcome]:
    """Give each named device its entry. What has not settled by `timeout` is `pending`."""
    sent = {name: session.assign(session.peers[name], entry) for name, entry in entries.items()}
    waiting = dict(sent)

    def settled() -> bool:
        for name in list(waiting):
            peer = session.peers[name]
            if _state(peer, waiting[name])[0] == "pending" and not peer.unreachable:
                return False
            del waiting[name]
        return True

    def show() -> None:
        doing = {name: _doing(session, session.peers[name], sent[name]) for name in waiting}
        if len(doing) <= 3:
            progress("; ".join(f"{name}: {text}" for name, text in doing.items()))
        else:
            states = Counter(_state(session.peers[name], sent[name])[0] for name in sent)
            progress(", ".join(f"{count} {state}" for state, count in states.most_common()))

    session.wait(settled, timeout, show)
    return [_outcome(session, session.peers[name], mine) for name, mine in sent.items()]


def _state(peer: Peer, mine: VerifiedEntry) -> tuple[str, str | None]:
    report = peer.model(mine.entry.model)
    if report is not None and report.entry == mine.signed:
        if report.loaded_by_hand:
            return "superseded", "A bundle was loaded on the device with `edge-agent load`."
        return report.state, report.reason
    if peer.entries[mine.entry.model] != mine:
        return "superseded", "Another host has since deployed under this name."
    return "pending", None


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
    return _state(peer, mine)[1] or "waiting for it to start"


def _outcome(session: Session, peer: Peer, mine: VerifiedEntry) -> DeviceOutcome:
    state, reason = _state(peer, mine)
    report, race, received = peer.model(mine.entry.model), None, 0
    if report is not None and report.entry == mine.signed:
        received = report.bytes_received
        race = report.active.race if state == "active" and report.active else report.race
    if state == "pending":
        reason = reason or f"Not finished: {_doing(session, peer, mine)}"
        if peer.activity and peer.activity.sequence == mine.entry.sequence:
            received = max(received, peer.activity.bytes_received)
    race = race or Race()
    return DeviceOutcome(
        name=peer.device.name,
        state=state,
        reason=reason,
        bytes_received=received,
        selected=race.selected if state == "active" else None,
        candidates=race.candidates,
        speedup=_speedup(race),
        under_load=race.under_load,
        accelerator_unused=race.accelerator_unused,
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
