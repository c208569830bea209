"""Carries out a staged rollout: reads the devices' positions, and does what the planner says."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as changed

from msgspec.structs import replace

from host_tools.connection.peer import Peer
from host_tools.connection.session import Session
from host_tools.deployment.delivery import DeviceOutcome, follow, is_working, outcome_of, state_of
from host_tools.deployment.rollout.membership import Membership
from host_tools.deployment.rollout.waves import (
    Give,
    GiveToAll,
    Phase,
    Planner,
    Policy,
    Position,
    Step,
    Stop,
    Wait,
)
from host_tools.deployment.upload import Uploader
from sdk.base.progress import Progress
from sdk.base.states import EntryState, Health
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, Undone, Wave
from sdk.store.policy import RacePolicy

_STEP_SECONDS = 0.5
# How often a canary is asked for its figures: an eighth of the soak, within these.
_POLL_SECONDS = (1.0, 15.0)
# Going back is waited for even after --timeout.
_RETREAT_SECONDS = 120.0


@dataclass(frozen=True)
class Rollout:
    # One of "passed", "stopped" (and rolled back) or "unfinished" (the same command resumes it).
    state: str
    reason: str | None
    # The number of devices in each wave so far.
    waves: tuple[int, ...]
    resumed: bool


class RolloutController:
    def __init__(
        self,
        session: Session,
        supply: Uploader,
        wanted: Entry,
        selection: object,
        policy: Policy,
        progress: Progress,
    ) -> None:
        self._session = session
        self._supply = supply
        self._wanted = wanted
        self._membership = Membership(session.peers, wanted, selection)
        self._members = self._membership.members
        self._planner = Planner(policy)
        self._poll = min(max(policy.soak / 8, _POLL_SECONDS[0]), _POLL_SECONDS[1])
        self._progress = progress

    def run(
        self, needed: int, deadline: float, on_pass: Callable[[], None], *, insist: bool
    ) -> tuple[Rollout, list[DeviceOutcome]]:
        """`needed` devices are waited for after the last wave is out."""
        resumed = bool(self._members)
        try:
            step = self._watch(deadline)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                f"The rollout stays at {len(self._members):,} of {len(self._session.peers):,} "
                "devices until the same command resumes it."
            )
            raise
        outcomes: dict[str, DeviceOutcome] = {}
        if isinstance(step, GiveToAll):
            rest = [name for name in self._membership.concerned() if name not in self._members]
            self._give(rest, step.number, len(rest), last=True)
            self._show_that_it_passed()
            self._offer_again(self._membership.holders)
            on_pass()
            given = self._membership.holders | self._members
            follow(self._session, given, needed, deadline, self._progress, insist=insist)
            state, reason = "passed", None
        elif isinstance(step, Stop):
            outcomes = self._retreat(step.reason)
            state, reason = "stopped", step.reason
        else:
            state, reason = "unfinished", step.reason
        rollout = Rollout(state, reason, self._membership.wave_sizes(), resumed)
        return rollout, [outcomes.get(name) or self._outcome(name) for name in self._session.peers]

    def _watch(self, deadline: float) -> GiveToAll | Stop | Wait:
        self._session.wait(lambda: False, _STEP_SECONDS)  # For what came during the upload.
        step = self._decide()
        if not isinstance(step, Stop):
            self._offer_again(self._members)
        while not isinstance(step, Stop):
            if taken := self._taken_from_us():
                return Wait(f"another command has since deployed to {taken}")
            if isinstance(step, GiveToAll):
                break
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
        self._membership.update()
        peers = (self._session.peers[name] for name in self._membership.concerned())
        return self._planner.step(list(map(self._position, peers)), time.monotonic())

    def _taken_from_us(self) -> str | None:
        """A canary that was overtaken; or, before there is any, a device that might have been."""
        return next(
            filter(self._membership.is_overtaken, self._members or self._session.peers), None
        )

    def _position(self, peer: Peer) -> Position:
        name, mine = peer.device.name, self._members.get(peer.device.name)
        if mine is None:
            return Position(name, Phase.SPARE if peer.online else Phase.OFFLINE)
        wave, (state, reason) = mine.entry.wave, state_of(peer, mine)
        if state in (EntryState.REJECTED, EntryState.ROLLED_BACK):
            return Position(name, Phase.FAILED, wave, reason)
        report = peer.model(self._wanted.model)
        if state != EntryState.ACTIVE or report is None:
            working = state == EntryState.PENDING and is_working(self._session, peer, mine)
            return Position(name, Phase.WORKING if working else Phase.STUCK, wave)
        if (
            report.figures and report.figures.health == Health.FAILING
        ):  # With no way back of its own.
            return Position(name, Phase.FAILED, wave, report.problem or "It fails in live use.")
        if not peer.hello or peer.present is False or self._session.silence(peer):
            return Position(name, Phase.SILENT, wave)
        live = peer.hello.figures.get(self._wanted.model)
        # A hello that is ahead of our report may come just after a failure.
        if live is None or live.version != self._wanted.version or not peer.online:
            return Position(name, Phase.SERVING, wave)
        return Position(name, Phase.SERVING, wave, None, live.calls, peer.hello_at)

    def _ask_for_figures(self) -> None:
        now = time.monotonic()
        for name, mine in self._members.items():
            peer = self._session.peers[name]
            due = peer.present is not False and now - peer.greeted_at >= self._poll
            if due and state_of(peer, mine)[0] == EntryState.ACTIVE:
                self._session.refresh(peer)

    def _give(self, names: list[str], number: int, size: int, *, last: bool = False) -> None:
        for name in names:
            wave = self._membership.wave_for(name, number, size, last=last)
            self._members[name] = self._supply.give(name, replace(self._wanted, wave=wave))

    def _show_that_it_passed(self) -> None:
        """Where the canaries were all the devices, no entry would say so to a later command."""
        waves = {name: mine.entry.wave for name, mine in self._members.items() if mine.entry.wave}
        peers = self._session.peers
        serving = [name for name in waves if self._position(peers[name]).phase is Phase.SERVING]
        if serving and not any(wave.last for wave in waves.values()):
            name = max(serving, key=lambda name: waves[name].number)
            entry = replace(self._wanted, wave=replace(waves[name], last=True))
            self._members[name] = self._supply.give(name, entry)

    def _offer_again(self, entries: dict[str, VerifiedEntry]) -> None:
        """An unfinished entry may name a catalog that only the interrupted host had."""
        for name, known in entries.items():
            if state_of(self._session.peers[name], known)[0] == EntryState.PENDING:
                entries[name] = self._supply.renew(name, known)

    def _retreat(self, reason: str) -> dict[str, DeviceOutcome]:
        """Send each canary back, the failed ones too: that records that the failure was seen."""
        self._progress("rolling the canaries back")
        outcomes: dict[str, DeviceOutcome] = {}
        for name, mine in self._members.items():
            peer, wave = self._session.peers[name], mine.entry.wave
            if wave is None or self._membership.is_overtaken(name):
                continue
            outcome, position = outcome_of(self._session, peer, mine), self._position(peer)
            own = position.reason if position.phase is Phase.FAILED and not wave.stopped else None
            outcomes[name] = changed(
                outcome,
                state=EntryState.REJECTED
                if outcome.state == EntryState.REJECTED
                else EntryState.ROLLED_BACK,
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
            if back.state not in EntryState.DONE:
                why = f"It has not gone back. {back.reason}"
                outcomes[name] = changed(outcomes[name], state=back.state, reason=why)
        return outcomes

    def _way_back(self, wave: Wave, reason: str) -> Entry:
        wave, undone = replace(wave, stopped=reason), Undone(self._wanted.version)
        entry = Entry(self._wanted.model, 0, None, wave=wave, undoes=undone)
        if wave.before is None:
            return entry
        return replace(
            RacePolicy.of(wave.before).applied_to(entry),
            version=wave.before.version,
            allow_interface_change=self._wanted.allow_interface_change,
        )

    def _outcome(self, name: str) -> DeviceOutcome:
        if mine := self._members.get(name) or self._membership.holders.get(name):
            return outcome_of(self._session, self._session.peers[name], mine)
        if self._membership.is_overtaken(name):
            return DeviceOutcome(
                name, EntryState.SUPERSEDED, "Another host has since deployed to it."
            )
        return DeviceOutcome(name, EntryState.HELD_BACK, "The rollout did not reach it.")
