"""Carries out a staged rollout: reads the devices' standing, and does what the planner says."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as changed

import msgspec
from msgspec.structs import replace

from host_tools.fleet.delivery import DeviceOutcome, follow, is_working, outcome_of, state_of
from host_tools.fleet.peer import Peer
from host_tools.fleet.session import Session
from host_tools.fleet.supply import Supply
from host_tools.fleet.waves import Give, Phase, Planner, Policy, Release, Standing, Step, Stop, Wait
from sdk.children import Progress
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, Wave

_STEP_SECONDS = 0.5
# How often a canary is asked for its figures: an eighth of the soak, within these.
_POLL_SECONDS = (1.0, 15.0)
# Going back is waited for even after --timeout.
_RETREAT_SECONDS = 120.0


@dataclass(frozen=True)
class Rollout:
    # "passed"; "stopped", and rolled back; or "unfinished", which the same command resumes.
    state: str
    reason: str | None
    # The number of devices in each wave so far.
    waves: tuple[int, ...]
    resumed: bool


class Conductor:
    """`selection` says how the devices were chosen. A canary vouches for that selection only."""

    def __init__(
        self,
        session: Session,
        supply: Supply,
        wanted: Entry,
        selection: object,
        policy: Policy,
        progress: Progress,
    ) -> None:
        self._session = session
        self._supply = supply
        self._wanted = wanted
        self._planner = Planner(policy)
        self._poll = min(max(policy.soak / 8, _POLL_SECONDS[0]), _POLL_SECONDS[1])
        self._progress = progress
        self._id = _digest(msgspec.json.encode([wanted, selection], order="sorted"))
        # The same for every host, but not the same devices for every version.
        names = sorted(session.peers, key=lambda name: _digest(f"{self._id} {name}".encode()))
        self._peers = [session.peers[name] for name in names]
        self._attempt = self._current_attempt()
        self._at_start = {peer.device.name: self._entry(peer) for peer in self._peers}
        # The last entry that each device had as part of this rollout.
        self._members: dict[str, VerifiedEntry] = {}
        self._have_it = {peer.device.name for peer in self._peers if self._has_it_already(peer)}

    def run(
        self, needed: int, deadline: float, on_pass: Callable[[], None]
    ) -> tuple[Rollout, list[DeviceOutcome]]:
        """`needed` devices are waited for after the last wave is out."""
        self._note_members()
        resumed = bool(self._members)
        step = self._watch(deadline)
        outcomes: dict[str, DeviceOutcome] = {}
        if isinstance(step, Release):
            self._release(step.number)
            on_pass()
            given = {name: each for name in self._have_it if (each := self._at_start[name])}
            follow(self._session, given | self._members, needed, deadline, self._progress)
            state, reason = "passed", None
        elif isinstance(step, Stop):
            outcomes = self._retreat(step.reason)
            state, reason = "stopped", step.reason
        else:
            state, reason = "unfinished", step.reason
        sizes = Counter(
            each.entry.wave.number for each in self._members.values() if each.entry.wave
        )
        rollout = Rollout(state, reason, tuple(sizes[number] for number in sorted(sizes)), resumed)
        peers = self._session.peers.items()
        return rollout, [outcomes.get(name) or self._outcome(peer) for name, peer in peers]

    def _watch(self, deadline: float) -> Release | Stop | Wait:
        step = self._decide()
        if not isinstance(step, Stop):
            self._offer_again()
        while not isinstance(step, (Release, Stop)):
            if taken := next((name for name in self._members if self._is_overtaken(name)), None):
                return Wait(f"another command has since deployed to {taken}, one of its canaries")
            left = deadline - time.monotonic()
            if left <= 0:
                where = step.reason if isinstance(step, Wait) else f"before wave {step.number}"
                return Wait(f"--timeout has passed ({where})")
            if isinstance(step, Give):
                self._give(step.names, step.number, step.size)
            else:
                self._progress(step.reason)
                self._ask_for_figures()
                self._session.wait(lambda: False, min(_STEP_SECONDS, left))
            step = self._decide()
        return step

    def _decide(self) -> Step:
        self._note_members()
        standings = [
            self._standing(peer)
            for peer in self._peers
            if peer.device.name not in self._have_it and not self._is_overtaken(peer.device.name)
        ]
        return self._planner.step(standings, time.monotonic())

    def _standing(self, peer: Peer) -> Standing:
        name, mine = peer.device.name, self._members.get(peer.device.name)
        if mine is None:
            return Standing(name, Phase.SPARE if peer.online else Phase.OFFLINE)
        wave, (state, reason) = mine.entry.wave, state_of(peer, mine)
        if state in ("rejected", "rolled_back"):
            return Standing(name, Phase.FAILED, wave, reason)
        report = peer.model(self._wanted.model)
        if state != "active" or report is None:
            working = state == "pending" and is_working(self._session, peer, mine)
            return Standing(name, Phase.WORKING if working else Phase.STUCK, wave)
        if report.figures and report.figures.health == "failing":  # With no way back of its own.
            return Standing(name, Phase.FAILED, wave, report.problem or "It fails in live use.")
        if not peer.hello or peer.present is False or self._session.silence(peer):
            return Standing(name, Phase.SILENT, wave)
        live = peer.hello.figures.get(self._wanted.model)
        # A hello that is ahead of our report may come just after a failure.
        if live is None or live.version != self._wanted.version or not peer.online:
            return Standing(name, Phase.SERVING, wave)
        return Standing(name, Phase.SERVING, wave, None, live.calls, peer.hello_at)

    def _ask_for_figures(self) -> None:
        now = time.monotonic()
        for name, mine in self._members.items():
            peer = self._session.peers[name]
            due = peer.present is not False and now - peer.greeted_at >= self._poll
            if due and state_of(peer, mine)[0] == "active":
                self._session.refresh(peer)

    def _give(self, names: list[str], number: int, size: int, last: bool = False) -> None:
        for name in names:
            report = self._session.peers[name].model(self._wanted.model)
            serving = report.active if report and not last else None
            wave = Wave(
                rollout=self._id,
                attempt=self._attempt,
                number=number,
                size=size,
                last=last,
                before=serving and replace(serving, race=None, catalog=None),
            )
            self._members[name] = self._supply.give(name, replace(self._wanted, wave=wave))

    def _offer_again(self) -> None:
        """An unfinished entry may name a catalog that only the interrupted host had."""
        for name, mine in self._members.items():
            if state_of(self._session.peers[name], mine)[0] == "pending":
                self._members[name] = self._supply.renew(name, mine)

    def _release(self, number: int) -> None:
        served = self._have_it | self._members.keys()
        rest = [name for name in self._session.peers if name not in served]
        rest = [name for name in rest if not self._is_overtaken(name)]
        self._give(rest, number, len(rest), last=True)
        for name in self._have_it:
            known = self._at_start[name]
            if known and state_of(self._session.peers[name], known)[0] == "pending":
                self._at_start[name] = self._supply.renew(name, known)

    def _retreat(self, reason: str) -> dict[str, DeviceOutcome]:
        """Send each canary back, the failed ones too: that records that the failure was seen."""
        self._progress("rolling the canaries back")
        outcomes: dict[str, DeviceOutcome] = {}
        for name, mine in self._members.items():
            peer, wave = self._session.peers[name], mine.entry.wave
            if wave is None or self._is_overtaken(name):
                continue
            outcome, standing = outcome_of(self._session, peer, mine), self._standing(peer)
            own = standing.reason if standing.phase is Phase.FAILED and not wave.stopped else None
            outcomes[name] = changed(
                outcome,
                state="rejected" if outcome.state == "rejected" else "rolled_back",
                reason=own or "The rollout was stopped.",
                selected=None,
                speedup=None,
            )
            if not wave.stopped:
                self._members[name] = self._supply.give(name, self._way_back(wave, reason))
        sent = {name: self._members[name] for name in outcomes}
        follow(self._session, sent, 0, time.monotonic() + _RETREAT_SECONDS, self._progress)
        for name, mine in sent.items():
            back = outcome_of(self._session, self._session.peers[name], mine)
            if back.state not in ("active", "removed"):
                why = f"It has not gone back. {back.reason}"
                outcomes[name] = changed(outcomes[name], state=back.state, reason=why)
        return outcomes

    def _way_back(self, wave: Wave, reason: str) -> Entry:
        entry = Entry(self._wanted.model, 0, None, wave=replace(wave, stopped=reason))
        if wave.before is None:
            return entry
        return replace(
            entry,
            version=wave.before.version,
            require=wave.before.require,
            max_threads=wave.before.max_threads,
            allow_interface_change=self._wanted.allow_interface_change,
        )

    def _outcome(self, peer: Peer) -> DeviceOutcome:
        name = peer.device.name
        mine = self._at_start[name] if name in self._have_it else self._members.get(name)
        if mine is not None:
            return outcome_of(self._session, peer, mine)
        if self._is_overtaken(name):
            return DeviceOutcome(name, "superseded", "Another host has since deployed to it.")
        return DeviceOutcome(name, "held_back", "The rollout did not reach it.")

    def _current_attempt(self) -> int:
        """The latest, unless that was stopped and wholly taken back."""
        entries = filter(None, map(self._entry, self._peers))
        marks = (each.entry.wave for each in entries)
        waves = [wave for wave in marks if wave and wave.rollout == self._id]
        latest = max((wave.attempt for wave in waves), default=0)
        return latest + all(wave.stopped for wave in waves if wave.attempt == latest)

    def _note_members(self) -> None:
        """Another run of the same command may be adding to them."""
        for peer in self._peers:
            if (known := self._entry(peer)) and self._is_ours(known):
                self._members[peer.device.name] = known
                self._have_it.discard(peer.device.name)

    def _is_ours(self, known: VerifiedEntry) -> bool:
        wave = known.entry.wave
        return wave is not None and (wave.rollout, wave.attempt) == (self._id, self._attempt)

    def _is_overtaken(self, name: str) -> bool:
        expected = self._members.get(name) or self._at_start[name]
        known = self._entry(self._session.peers[name])
        return known != expected and not (known and self._is_ours(known))

    def _has_it_already(self, peer: Peer) -> bool:
        known = self._entry(peer)
        if known is None or state_of(peer, known)[0] not in ("active", "pending"):
            return False
        plain = replace(known.entry, sequence=0, epoch=0, catalog=None, source=None, wave=None)
        return plain == self._wanted

    def _entry(self, peer: Peer) -> VerifiedEntry | None:
        return peer.entries.get(self._wanted.model)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
