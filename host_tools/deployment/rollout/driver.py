"""Carries out the planner's steps, for a model or for an agent."""

import time
from abc import ABC, abstractmethod

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import DeviceOutcome, outcome_of, state_of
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
from sdk.base.states import EntryState
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry

_STEP_SECONDS = 0.5
# A canary is asked for its metrics every eighth of the soak time, within these bounds.
_POLL_SECONDS = (1.0, 15.0)


class Driver(ABC):
    def __init__(
        self,
        session: Session,
        uploader: Uploader,
        membership: Membership,
        policy: Policy,
        progress: Progress,
    ) -> None:
        self._session = session
        self._uploader = uploader
        self._membership = membership
        self._wanted, self._members = membership.wanted, membership.members
        self._planner = Planner(policy)
        self._poll = min(max(policy.soak / 8, _POLL_SECONDS[0]), _POLL_SECONDS[1])
        self._progress = progress

    @abstractmethod
    def _canary_position(self, peer: Peer, assigned: VerifiedEntry, state: str) -> Position:
        """Return the position of a device that has the entry, and has not refused it."""

    def _position(self, peer: Peer) -> Position:
        name, assigned = peer.device.name, self._members.get(peer.device.name)
        if assigned is None:
            return Position(name, Phase.SPARE if peer.online else Phase.OFFLINE)
        return self._position_with(peer, assigned)

    def _position_with(self, peer: Peer, assigned: VerifiedEntry) -> Position:
        wave, (state, reason) = assigned.entry.wave, state_of(peer, assigned)
        if state in (EntryState.REJECTED, EntryState.ROLLED_BACK):
            return Position(peer.device.name, Phase.FAILED, wave, reason)
        return self._canary_position(peer, assigned, state)

    def _entry_for(self, name: str) -> Entry:
        return self._wanted

    def _run_waves(self, deadline: float) -> GiveToAll | Stop | Wait:
        """Run every wave but the last, and return the step that ended them."""
        try:
            return self._watch(deadline)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                f"The rollout stays at {len(self._members):,} of {len(self._membership.peers):,} "
                "devices until the same command resumes it."
            )
            raise

    def _watch(self, deadline: float) -> GiveToAll | Stop | Wait:
        # Handle the messages that came during the upload.
        self._session.wait(lambda: False, _STEP_SECONDS)
        step = self._decide()
        if not isinstance(step, Stop):
            self._renew_pending(self._members)
        while not isinstance(step, Stop):
            if taken := self._overtaken_device():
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
                self._ask_for_metrics()
                self._session.wait(lambda: False, min(_STEP_SECONDS, left))
            step = self._decide()
        return step

    def _decide(self) -> Step:
        self._membership.update()
        peers = (self._session.peers[name] for name in self._membership.concerned())
        return self._planner.step(list(map(self._position, peers)), time.monotonic())

    def _overtaken_device(self) -> str | None:
        """Return a canary (before wave 1, any device) that another command has deployed to."""
        return next(
            filter(self._membership.is_overtaken, self._members or self._membership.peers), None
        )

    def _ask_for_metrics(self) -> None:
        now = time.monotonic()
        for name, assigned in self._members.items():
            peer = self._session.peers[name]
            due = peer.present is not False and now - peer.greeted_at >= self._poll
            if due and state_of(peer, assigned)[0] == EntryState.ACTIVE:
                self._session.refresh(peer)

    def _unreached(self) -> list[str]:
        return [name for name in self._membership.concerned() if name not in self._members]

    def _give(self, names: list[str], number: int, size: int, *, last: bool = False) -> None:
        for name in names:
            wave = self._membership.wave_for(name, number, size, last=last)
            self._members[name] = self._uploader.give(
                name, replace(self._entry_for(name), wave=wave)
            )

    def _renew_pending(self, entries: dict[str, VerifiedEntry]) -> None:
        """Renew pending entries, which may name a catalog that only the interrupted host had."""
        for name, known in entries.items():
            if state_of(self._session.peers[name], known)[0] == EntryState.PENDING:
                entries[name] = self._uploader.renew(name, known)

    def _outcome(self, name: str) -> DeviceOutcome:
        if assigned := self._members.get(name) or self._membership.holders.get(name):
            return outcome_of(self._session, self._session.peers[name], assigned)
        if self._membership.is_overtaken(name):
            return DeviceOutcome(
                name, EntryState.SUPERSEDED, "Another host has since deployed to it."
            )
        return DeviceOutcome(name, EntryState.HELD_BACK, "The rollout did not reach it.")
