"""Plans a rollout's next step from the devices' positions and the time. No I/O.

All lasting state is in the devices' entries. A planner remembers only how long it has watched, so a
resumed rollout restarts the current wave's soak time and repeats nothing else.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from host_tools.deployment.comparing.verdict import DEFAULT_MAX_CHANGE
from host_tools.deployment.rollout.evidence import Compared, Evidence
from host_tools.deployment.rollout.shares import Share
from sdk.base.text import one_line
from sdk.errors import InputError
from sdk.protocol.messages import Wave

# Each wave has this many times the devices of all earlier waves together.
_GROWTH = 3
# A canary that cannot go on for this long is not waited for.
STUCK_SECONDS = 60.0
# After its soak time, a wave waits this long at most for enough calls to be compared.
EVIDENCE_SECONDS = 180.0
# Apps that called the earlier version get this long to switch, and for their first calls to count.
FIRST_CALL_SECONDS = 30.0


@dataclass(frozen=True)
class Policy:
    canary: Share
    soak: float = 120.0
    min_calls: int = 100
    max_failures: int = 0
    max_change: float = DEFAULT_MAX_CHANGE
    evidence_seconds: float = EVIDENCE_SECONDS

    def __post_init__(self) -> None:
        if not self.canary.amount:
            raise InputError("--canary is 0. Give at least one device, or leave it out.")
        for option in ("soak", "min_calls", "max_failures"):
            if not 0 <= (value := getattr(self, option)) < float("inf"):
                raise InputError(f"--{option.replace('_', '-')} is {value:g}. Give 0 or more.")


class Phase(Enum):
    # Devices that have not been given the entry.
    SPARE = auto()
    OFFLINE = auto()
    # Devices that have it. A stuck device has not switched to the new version, and a silent one
    # has.
    WORKING = auto()
    STUCK = auto()
    SERVING = auto()
    SILENT = auto()
    FAILED = auto()


class Position(NamedTuple):
    name: str
    phase: Phase
    wave: Wave | None = None
    reason: str | None = None
    # The calls that apps made to the new version, and when the device last reported that count.
    calls: int = 0
    reported_at: float = 0.0
    # The members of a release that the update changed there, each with its own calls.
    changed: Mapping[str, int] = {}
    # How its live answers compare with those of the version that it ran before.
    compared: tuple[Compared, ...] = ()
    # Whether any app had called that version.
    had_apps: bool = False


class Give(NamedTuple):
    names: list[str]
    number: int
    size: int


class GiveToAll(NamedTuple):
    """The canaries have passed: everybody else gets the version, as wave `number`."""

    number: int


class Wait(NamedTuple):
    reason: str


class Stop(NamedTuple):
    reason: str


Step = Give | GiveToAll | Wait | Stop


class Planner:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._stuck_since: dict[str, float] = {}
        # The wave that is being soaked, and until when.
        self._soak: tuple[int, float] | None = None

    def step(self, devices: Sequence[Position], now: float) -> Step:
        """Return the next step. `devices` come in the order in which they are to be picked."""
        waves = [each.wave for each in devices if each.wave]
        if stopped := next((wave.stopped for wave in waves if wave.stopped), None):
            return Stop(stopped)
        latest = max(waves, key=lambda wave: wave.number, default=None)
        if latest is not None and any(wave.last for wave in waves):
            return GiveToAll(latest.number)
        if stop := self.stop_for_failures(devices):
            return stop

        if reason := self._evidence(devices).reason_to_stop(is_final=False):
            return Stop(one_line(reason))

        spare = [each.name for each in devices if each.phase is Phase.SPARE]
        if latest is None:
            if size := min(self._policy.canary.of(len(spare)), len(spare)):
                return Give(spare[:size], 1, size)
            return Wait("no device is online to be a canary") if devices else GiveToAll(1)
        wave = [each for each in devices if each.wave and each.wave.number == latest.number]
        able = [each for each in wave if not self._is_lost(each, now)]
        # Replacements for lost canaries are limited, because this version may be what stops them.
        vacancies = min(latest.size - len(able), 2 * latest.size - len(wave))
        if vacancies > 0 and spare:
            return Give(spare[:vacancies], latest.number, latest.size)
        if reason := self._reason_to_wait(able, latest.number, now):
            return Wait(f"wave {latest.number}: {reason}")
        if step := self._judge_answers(able, latest.number, now):
            return step
        size = _GROWTH * len(waves)
        if size >= len(spare):
            return GiveToAll(latest.number + 1)
        return Give(spare[:size], latest.number + 1, size)

    def stop_for_failures(self, devices: Iterable[Position]) -> Stop | None:
        failed = [each for each in devices if each.phase is Phase.FAILED]
        if len(failed) <= self._policy.max_failures:
            return None
        who = failed[0].name + f" and {len(failed) - 1} more" * (len(failed) > 1)
        return Stop(one_line(f"It failed on {who}: {failed[0].reason}"))

    def _evidence(self, devices: Sequence[Position]) -> Evidence:
        return Evidence((it for each in devices for it in each.compared), self._policy.max_change)

    def _judge_answers(self, wave: Sequence[Position], number: int, now: float) -> Step | None:
        """Once the wave has soaked, return what keeps it from passing."""
        assert self._soak is not None
        evidence, left = self._evidence(wave), self._soak[1] + self._policy.evidence_seconds - now
        # Only --min-calls 0 lets a wave come this far without any calls.
        is_early = now - (self._soak[1] - self._policy.soak) < FIRST_CALL_SECONDS
        has_apps = any(each.calls or (each.had_apps and is_early) for each in wave)
        if left > 0 and has_apps and evidence.is_awaited():
            return Wait(
                f"wave {number}: comparing live answers with the previous version's, "
                f"{evidence.calls:,} calls so far"
            )
        reason = evidence.reason_to_stop(is_final=True)
        return Stop(one_line(reason)) if reason else None

    def _is_lost(self, device: Position, now: float) -> bool:
        if device.phase is not Phase.STUCK:
            self._stuck_since.pop(device.name, None)
            return device.phase is Phase.FAILED
        return now - self._stuck_since.setdefault(device.name, now) >= STUCK_SECONDS

    def _reason_to_wait(self, wave: Sequence[Position], number: int, now: float) -> str | None:
        """Why the wave has not passed yet."""
        serving = [each for each in wave if each.phase is Phase.SERVING]
        if reason := self._reason_not_to_soak(wave, serving):
            self._soak = None
            return reason
        if self._soak is None or self._soak[0] != number:
            self._soak = (number, now + self._policy.soak)
        if any(each.reported_at < self._soak[1] for each in serving):
            return f"watching the health of {len(serving)} for {self._policy.soak:g} s"
        return None

    def _reason_not_to_soak(
        self, wave: Sequence[Position], serving: Sequence[Position]
    ) -> str | None:
        silent = sum(each.phase is Phase.SILENT for each in wave)
        calls, needed = sum(each.calls for each in serving), self._policy.min_calls
        if not wave:
            return "none of its devices can install the version"
        if len(wave) - len(serving) - silent > len(wave) // 10:  # Ignore the slowest tenth.
            return f"{len(serving) + silent} of {len(wave)} have switched"
        if silent >= len(serving):
            return f"{silent} of {len(wave)} went silent after switching"
        if calls < needed:
            return f"apps have made {calls} of the {needed} calls that --min-calls asks for"
        # Calls to the other members of a release say nothing of this one.
        of_members: Counter[str] = Counter()
        for each in serving:
            of_members.update(each.changed)
        if needed and (idle := [name for name, count in of_members.items() if not count]):
            return (
                f"no app has called {', '.join(idle)}, which changed; "
                "--min-calls 0 goes on without that"
            )
        return None
