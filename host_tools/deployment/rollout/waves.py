"""What a staged rollout does next. Pure: the devices' positions and the time are arguments.

All that must outlast the command is in the devices' entries. A planner remembers only how long
it has watched, so a new one watches the current wave afresh and repeats nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from host_tools.deployment.rollout.shares import Share
from sdk.base.text import one_line
from sdk.errors import InputError
from sdk.protocol.messages import Wave

# Each wave is this many times all those before it.
_GROWTH = 3
# A canary that cannot go on for this long is not waited for.
STUCK_SECONDS = 60.0


@dataclass(frozen=True)
class Policy:
    canary: Share
    soak: float = 120.0
    min_calls: int = 100
    max_failures: int = 0

    def __post_init__(self) -> None:
        if not self.canary.amount:
            raise InputError("--canary is 0. Give at least one device, or leave it out.")
        for option in ("soak", "min_calls", "max_failures"):
            if not 0 <= (value := getattr(self, option)) < float("inf"):
                raise InputError(f"--{option.replace('_', '-')} is {value:g}. Give 0 or more.")


class Phase(Enum):
    # Without the entry.
    SPARE = auto()
    OFFLINE = auto()
    # With it. One that is stuck has not switched; one that is silent has.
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
    # Live calls to the new version, and when the device last told.
    calls: int = 0
    told_at: float = 0.0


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
        """`devices` come in the order in which they are to be picked."""
        waves = [each.wave for each in devices if each.wave]
        if stopped := next((wave.stopped for wave in waves if wave.stopped), None):
            return Stop(stopped)
        latest = max(waves, key=lambda wave: wave.number, default=None)
        if latest is not None and any(wave.last for wave in waves):
            return GiveToAll(latest.number)
        failed = [each for each in devices if each.phase is Phase.FAILED]
        if len(failed) > self._policy.max_failures:
            who = failed[0].name + f" and {len(failed) - 1} more" * (len(failed) > 1)
            return Stop(one_line(f"It failed on {who}: {failed[0].reason}"))

        spare = [each.name for each in devices if each.phase is Phase.SPARE]
        if latest is None:
            if size := min(self._policy.canary.of(len(spare)), len(spare)):
                return Give(spare[:size], 1, size)
            return Wait("no device is online to be a canary") if devices else GiveToAll(1)
        wave = [each for each in devices if each.wave and each.wave.number == latest.number]
        able = [each for each in wave if not self._is_lost(each, now)]
        # Stand-ins are limited, for it may be this very version that stops the devices.
        room = min(latest.size - len(able), 2 * latest.size - len(wave))
        if room > 0 and spare:
            return Give(spare[:room], latest.number, latest.size)
        if doubt := self._doubt(able, latest.number, now):
            return Wait(f"wave {latest.number}: {doubt}")
        size = _GROWTH * len(waves)
        if size >= len(spare):
            return GiveToAll(latest.number + 1)
        return Give(spare[:size], latest.number + 1, size)

    def _is_lost(self, device: Position, now: float) -> bool:
        if device.phase is not Phase.STUCK:
            self._stuck_since.pop(device.name, None)
            return device.phase is Phase.FAILED
        return now - self._stuck_since.setdefault(device.name, now) >= STUCK_SECONDS

    def _doubt(self, wave: Sequence[Position], number: int, now: float) -> str | None:
        """Why the wave has not passed yet."""
        serving = [each for each in wave if each.phase is Phase.SERVING]
        if lack := self._lack(wave, serving):
            self._soak = None
            return lack
        if self._soak is None or self._soak[0] != number:
            self._soak = (number, now + self._policy.soak)
        if any(each.told_at < self._soak[1] for each in serving):
            return f"watching the health of {len(serving)} for {self._policy.soak:g} s"
        return None

    def _lack(self, wave: Sequence[Position], serving: Sequence[Position]) -> str | None:
        silent = sum(each.phase is Phase.SILENT for each in wave)
        calls, needed = sum(each.calls for each in serving), self._policy.min_calls
        if not wave:
            return "none of its devices can install the version"
        if len(wave) - len(serving) - silent > len(wave) // 10:  # The slowest hold no one up.
            return f"{len(serving) + silent} of {len(wave)} have switched"
        if silent >= len(serving):
            return f"{silent} of {len(wave)} went silent after switching"
        if calls < needed:
            return f"apps have made {calls} of the {needed} calls that --min-calls asks for"
        return None
