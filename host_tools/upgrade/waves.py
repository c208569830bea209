"""Sends an upgrade in waves. Each device undoes a failed one by itself."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace as changed

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import (
    DEFAULT_TIMEOUT,
    DeviceOutcome,
    follow,
    is_working,
    outcome_of,
    state_of,
    wait_until_published,
)
from host_tools.deployment.rollout.controller import Rollout
from host_tools.deployment.rollout.driver import Driver
from host_tools.deployment.rollout.membership import Membership
from host_tools.deployment.rollout.waves import GiveToAll, Phase, Policy, Position, Step, Stop, Wait
from host_tools.deployment.upload import Uploader
from sdk.base.formats import AGENT
from sdk.base.progress import Progress
from sdk.base.states import EntryState
from sdk.limits import MAX_UPGRADE_SILENCE_SECONDS
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry

# The cancellations of a stopped rollout are waited for even after --timeout.
_CANCEL_SECONDS = 30.0
# The last wave's failures are counted this often.
_LOOK_SECONDS = 2.0
_LOST = "It has not come back since it was given the upgrade. Check its power and its link."
_NO_CANARY = "no device is online to be a canary. To go without one, add --canary 100%"


class UpgradeMembership(Membership):
    """`entries` has the entry of each device that does not run `build` yet."""

    def __init__(
        self, peers: Mapping[str, Peer], build: str, entries: Mapping[str, Entry], selection: object
    ) -> None:
        self.entries = entries
        super().__init__(peers, Entry(AGENT, 0, build), selection)
        # The kinds of device take turns, so that each is tried in an early wave.
        seen: Counter[object] = Counter()
        turns = {}
        for name in filter(entries.__contains__, self._order):
            turns[name] = seen[kind := _kind(peers[name])]
            seen[kind] += 1
        self._order.sort(key=lambda name: turns.get(name, 0))

    def concerned(self) -> list[str]:
        return [it for it in super().concerned() if it in self.entries or it in self.members]

    def _current_attempt(self) -> int:
        """Only a rollout that was merely interrupted goes on. Any other needs a new canary."""
        ours = [
            (self.peers[name], known, wave)
            for name, known in self._at_start.items()
            if known and (wave := known.entry.wave) and wave.rollout == self.id
        ]
        latest = max((wave.attempt for _, _, wave in ours), default=0)
        is_over = (
            wave.last
            or wave.stopped
            or (peer.device.name in self.entries and not self._is_under_way(peer, known))
            for peer, known, wave in ours
            if wave.attempt == latest
        )
        return latest + (not ours or any(is_over))

    def _is_wanted(self, peer: Peer, known: VerifiedEntry) -> bool:
        """A device that an earlier rollout's last wave reached waits for no canary again."""
        wave = known.entry.wave
        return bool(wave and wave.last) and self._is_under_way(peer, known)

    def _is_under_way(self, peer: Peer, known: VerifiedEntry) -> bool:
        wanted, held = self.entries.get(peer.device.name), known.entry
        if not wanted or (held.version, held.installation) != (wanted.version, wanted.installation):
            return False
        return state_of(peer, known)[0] == EntryState.PENDING


class UpgradeController(Driver):
    def __init__(
        self,
        session: Session,
        uploader: Uploader,
        membership: UpgradeMembership,
        policy: Policy,
        progress: Progress,
    ) -> None:
        super().__init__(session, uploader, membership, policy, progress)
        self._entries, self._canary = membership.entries, policy.canary
        self._began = time.monotonic()

    def run(self, deadline: float) -> tuple[Rollout, dict[str, DeviceOutcome]]:
        resumed, reason = bool(self._members), None
        step = self._run_waves(deadline) if self._can_begin() else Wait(_NO_CANARY)
        if isinstance(step, GiveToAll):
            self._give(rest := self._unreached(), step.number, len(rest), last=True)
            self._renew_pending(self._membership.holders)
            step = self._watch_last_wave(deadline) or step
        if isinstance(step, GiveToAll):
            state = "passed"
        else:
            state, reason = "stopped" if isinstance(step, Stop) else "unfinished", step.reason
        outcomes = {name: self._outcome(name) for name in self._entries}
        if isinstance(step, Stop):
            outcomes |= self._cancel(step.reason)
        return Rollout(state, reason, self._membership.wave_sizes(), resumed), outcomes

    def _entry_for(self, name: str) -> Entry:
        return self._entries[name]

    def _can_begin(self) -> bool:
        return bool(self._members) or self._has_spare() or isinstance(self._decide(), GiveToAll)

    def _has_spare(self) -> bool:
        return any(self._session.peers[name].online for name in self._unreached())

    def _decide(self) -> Step:
        """A wave is watched only for the sake of those that follow it."""
        step, left = super()._decide(), len(self._unreached())
        waves = len(self._membership.wave_sizes())
        if not self._members and self._canary.of(left) >= left:
            return GiveToAll(1)
        if isinstance(step, Wait) and not left:
            return GiveToAll(waves)
        if isinstance(step, Wait) and self._has_no_canary_left() and self._is_proven():
            return GiveToAll(waves + 1)
        return step

    def _has_no_canary_left(self) -> bool:
        positions = (self._position(self._session.peers[name]) for name in self._members)
        return not self._has_spare() and all(each.phase is Phase.FAILED for each in positions)

    def _is_proven(self) -> bool:
        """Whether a device that needed no upgrade is online, and well, on this very build."""
        return any(
            name not in self._entries and peer.online and self._runs_build(peer)
            for name, peer in self._session.peers.items()
        )

    def _runs_build(self, peer: Peer) -> bool:
        return peer.report is not None and peer.report.build == self._wanted.version

    def _canary_position(self, peer: Peer, assigned: VerifiedEntry, state: str) -> Position:
        name, wave = peer.device.name, assigned.entry.wave
        if self._is_lost(peer, assigned):
            return Position(name, Phase.FAILED, wave, _LOST)
        if state != EntryState.ACTIVE:
            return Position(
                name, Phase.WORKING if self._is_busy(peer, assigned) else Phase.STUCK, wave
            )
        if (report := peer.model(AGENT)) and report.problem:
            return Position(name, Phase.FAILED, wave, report.problem)
        if not peer.online or self._session.silence(peer):
            return Position(name, Phase.SILENT, wave)
        return Position(name, Phase.SERVING, wave, reported_at=peer.hello_at)

    def _is_busy(self, peer: Peer, assigned: VerifiedEntry) -> bool:
        """A device that has the entry may be offline because its new agent cannot connect."""
        if state_of(peer, assigned)[0] != EntryState.PENDING:
            return False
        return is_working(self._session, peer, assigned) or _has_begun(peer, assigned)

    def _is_lost(self, peer: Peer, assigned: VerifiedEntry) -> bool:
        if state_of(peer, assigned)[0] != EntryState.PENDING or not _has_begun(peer, assigned):
            return False
        self._session.silence(peer)  # It greets a quiet device.
        return time.monotonic() - max(peer.heard_at, self._began) > MAX_UPGRADE_SILENCE_SECONDS

    def _watch_last_wave(self, deadline: float) -> Stop | None:
        """Wait for each device that this command has heard from, even while it is offline."""
        session, given = self._session, self._membership.holders | self._members
        pairs = [(session.peers[name], assigned) for name, assigned in given.items()]
        while True:
            look_at = min(deadline, time.monotonic() + _LOOK_SECONDS)
            follow(session, given, 0, look_at, self._progress)
            heard = [(peer, known) for peer, known in pairs if peer.heard_at]
            if stop := self._planner.stop_for_failures(self._position_with(*it) for it in heard):
                return stop
            if time.monotonic() >= deadline:
                return None
            if time.monotonic() < look_at:  # No device that is online is working.
                away = [
                    peer.device.name
                    for peer, known in heard
                    if self._is_busy(peer, known) and not self._is_lost(peer, known)
                ]
                if not away:
                    return None
                self._progress(f"waiting for {away[0]} to finish")
                session.wait(lambda: False, 1)

    def _cancel(self, reason: str) -> dict[str, DeviceOutcome]:
        """Cancel the unconfirmed upgrades. A failed one stays, so that status can say why."""
        outcomes, entries = {}, {}
        for name, assigned in (self._membership.holders | self._members).items():
            peer, wave = self._session.peers[name], assigned.entry.wave
            is_pending = state_of(peer, assigned)[0] == EntryState.PENDING
            if wave is None or not is_pending or self._membership.is_overtaken(name):
                continue
            outcomes[name] = changed(
                outcome_of(self._session, peer, assigned),
                state=EntryState.HELD_BACK,
                reason=_LOST if self._is_lost(peer, assigned) else "The rollout was stopped.",
            )
            entries[name] = replace(assigned.entry, wave=replace(wave, stopped=reason))
        for name in withdraw(self._session, entries, self._progress):
            if self._runs_build(self._session.peers[name]):  # It had just passed its trial.
                outcomes[name] = changed(outcomes[name], state=EntryState.ACTIVE, reason=None)
        return outcomes


def withdraw(session: Session, entries: Mapping[str, Entry], progress: Progress) -> list[str]:
    """Cancel each device's upgrade, and return the devices that have confirmed that."""
    sent = {
        name: session.assign(
            session.peers[name], replace(entry, version=None, catalog=None, source=None)
        )
        for name, entry in entries.items()
    }
    reachable = {name: it for name, it in sent.items() if not session.peers[name].unreachable}
    wait_until_published(session, reachable, DEFAULT_TIMEOUT)
    outcomes = follow(session, sent, 0, time.monotonic() + _CANCEL_SECONDS, progress)
    return [each.name for each in outcomes if each.state == EntryState.REMOVED]


def _has_begun(peer: Peer, assigned: VerifiedEntry) -> bool:
    report = peer.model(AGENT)
    return report is not None and report.entry == assigned.signed


def _kind(peer: Peer) -> object:
    board = peer.report.board if peer.report else None
    return peer.online, peer.device.target, board and (board.machine, board.python, board.os)
