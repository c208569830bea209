"""Runs a model's rollout: reads each canary's health, and rolls a stopped rollout back."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from dataclasses import replace as changed

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import DeviceOutcome, follow, is_working, outcome_of
from host_tools.deployment.rollout.driver import Driver
from host_tools.deployment.rollout.live_answers import LiveAnswers, compared_on, summarise
from host_tools.deployment.rollout.membership import Membership
from host_tools.deployment.rollout.waves import (
    GiveToAll,
    Phase,
    Policy,
    Position,
    Stop,
)
from host_tools.deployment.upload import Uploader
from sdk.base.progress import Progress
from sdk.base.states import EntryState, Health
from sdk.bundle.release import full_name
from sdk.metrics import Figures
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, ReportedModel, Undone, Wave
from sdk.store.policy import RacePolicy

# The canaries' rollback is waited for even after --timeout.
_ROLLBACK_SECONDS = 120.0


@dataclass(frozen=True)
class Rollout:
    # One of "passed", "stopped" (and rolled back) or "unfinished" (the same command resumes it).
    state: str
    reason: str | None
    # The number of devices in each wave so far.
    waves: tuple[int, ...]
    resumed: bool
    # How the canaries' live answers compare with those of the version that they ran before.
    live_answers: LiveAnswers | None = None


class RolloutController(Driver):
    def __init__(
        self,
        session: Session,
        uploader: Uploader,
        wanted: Entry,
        selection: object,
        policy: Policy,
        progress: Progress,
        peers: Mapping[str, Peer],
    ) -> None:
        membership = Membership(peers, wanted, selection)
        super().__init__(session, uploader, membership, policy, progress)
        self._max_change = policy.max_change
        self._had_apps: set[str] = set()

    def run(
        self, needed: int, deadline: float, on_pass: Callable[[], None], *, insist: bool
    ) -> tuple[Rollout, list[DeviceOutcome]]:
        """Run the waves, and after the last one wait until `needed` devices are active."""
        resumed = bool(self._members)
        step = self._run_waves(deadline)
        outcomes: dict[str, DeviceOutcome] = {}
        canaries = [(self._session.peers[name], it.entry) for name, it in self._members.items()]
        answers = summarise(canaries, self._max_change)
        if isinstance(step, GiveToAll):
            rest = self._unreached()
            self._give(rest, step.number, len(rest), last=True)
            self._mark_passed()
            self._renew_pending(self._membership.holders)
            on_pass()
            given = self._membership.holders | self._members
            follow(self._session, given, needed, deadline, self._progress, insist=insist)
            state, reason = "passed", None
        elif isinstance(step, Stop):
            outcomes = self._roll_back(step.reason)
            state, reason = "stopped", step.reason
        else:
            state, reason = "unfinished", step.reason
        rollout = Rollout(state, reason, self._membership.wave_sizes(), resumed, answers)
        return rollout, [
            outcomes.get(name) or self._outcome(name) for name in self._membership.peers
        ]

    def _canary_position(self, peer: Peer, assigned: VerifiedEntry, state: str) -> Position:
        name, wave = peer.device.name, assigned.entry.wave
        report = peer.model(self._wanted.model)
        if state != EntryState.ACTIVE or report is None:
            working = state == EntryState.PENDING and is_working(self._session, peer, assigned)
            return Position(name, Phase.WORKING if working else Phase.STUCK, wave)
        # A device stays on a failing version only if it has none to roll back to.
        if report.figures and report.figures.health == Health.FAILING:
            return Position(name, Phase.FAILED, wave, report.problem or "It fails in live use.")
        if demotion := _demotion(report, wave):
            return Position(name, Phase.FAILED, wave, demotion)
        compared = compared_on(peer, self._wanted)
        if not peer.hello or peer.present is False or self._session.silence(peer):
            return Position(name, Phase.SILENT, wave, compared=compared)
        live = peer.hello.figures.get(self._wanted.model)
        # If the hello is newer than our last report, the report on its way may tell of a failure.
        if live is None or live.version != self._wanted.version or not peer.online:
            return Position(name, Phase.SERVING, wave, compared=compared)
        calls = self._calls_to_changed_members(live, wave)
        seen = (live.calls, peer.hello_at, calls, compared, name in self._had_apps)
        return Position(name, Phase.SERVING, wave, None, *seen)

    def _calls_to_changed_members(self, live: Figures, wave: Wave | None) -> dict[str, int]:
        unchanged = _versions_before(wave)
        return {
            full_name(self._wanted.model, name): each.calls
            for name, each in live.members.items()
            if each.version not in unchanged
        }

    def _give(self, names: list[str], number: int, size: int, *, last: bool = False) -> None:
        for name in names:
            hello = self._session.peers[name].hello
            if hello and (live := hello.figures.get(self._wanted.model)) and live.calls:
                self._had_apps.add(name)
        super()._give(names, number, size, last=last)

    def _mark_passed(self) -> None:
        """Mark one entry as the last wave if none is, so that later commands see the pass.

        None is marked when every device was a canary.
        """
        waves = {
            name: assigned.entry.wave
            for name, assigned in self._members.items()
            if assigned.entry.wave
        }
        peers = self._session.peers
        serving = [name for name in waves if self._position(peers[name]).phase is Phase.SERVING]
        if serving and not any(wave.last for wave in waves.values()):
            name = max(serving, key=lambda name: waves[name].number)
            entry = replace(self._wanted, wave=replace(waves[name], last=True))
            self._members[name] = self._uploader.give(name, entry)

    def _roll_back(self, reason: str) -> dict[str, DeviceOutcome]:
        """Roll back every canary, even a failed one: that records that its failure was seen."""
        self._progress("rolling the canaries back")
        outcomes: dict[str, DeviceOutcome] = {}
        for name, assigned in self._members.items():
            peer, wave = self._session.peers[name], assigned.entry.wave
            if wave is None or self._membership.is_overtaken(name):
                continue
            outcome, position = outcome_of(self._session, peer, assigned), self._position(peer)
            own_reason = (
                position.reason if position.phase is Phase.FAILED and not wave.stopped else None
            )
            outcomes[name] = changed(
                outcome,
                state=EntryState.REJECTED
                if outcome.state == EntryState.REJECTED
                else EntryState.ROLLED_BACK,
                reason=own_reason or "The rollout was stopped.",
                selected=None,
                speedup=None,
            )
            if not wave.stopped:
                self._members[name] = self._uploader.give(name, self._rollback_entry(wave, reason))
        sent = {name: self._members[name] for name in outcomes}
        follow(self._session, sent, 0, time.monotonic() + _ROLLBACK_SECONDS, self._progress)
        for name, assigned in sent.items():
            back = outcome_of(self._session, self._session.peers[name], assigned)
            if back.state not in EntryState.DONE:
                why = f"It has not rolled back. {back.reason}"
                outcomes[name] = changed(outcomes[name], state=back.state, reason=why)
        return outcomes

    def _rollback_entry(self, wave: Wave, reason: str) -> Entry:
        wave, undone = replace(wave, stopped=reason), Undone(self._wanted.version)
        entry = Entry(self._wanted.model, 0, None, wave=wave, undoes=undone)
        if wave.before is None:
            return entry
        return replace(
            RacePolicy.of(wave.before).applied_to(entry),
            version=wave.before.version,
            allow_interface_change=self._wanted.allow_interface_change,
        )


def _versions_before(wave: Wave | None) -> set[str]:
    before = wave.before.each_member().values() if wave and wave.before else ()
    return {each.version for each in before}


def _demotion(report: ReportedModel, wave: Wave | None) -> str | None:
    """Say what the audit found in a changed member. Later waves would serve the same variant."""
    unchanged = _versions_before(wave)
    members = report.active.each_member() if report.active else {}
    parts = report.figures.members if report.figures else {}
    for name, member in members.items():
        if member.version in unchanged:
            continue
        for variant, reason in (member.race.demoted if member.race else {}).items():
            return f"The audit demoted {variant}: {reason}."
        figures = parts.get(name, report.figures)
        if figures and (audit := figures.findings.audit) and audit.undemoted:
            return f"{audit.variant} gives wrong answers: {audit.undemoted}."
    return None
