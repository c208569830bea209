"""Sums up each model's newest deployment. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.protocol.messages import Entry


@dataclass(frozen=True)
class WaveProgress:
    number: int
    last: bool
    states: Mapping[str, int]


@dataclass(frozen=True)
class RolloutRow:
    model: str
    # None for a removal, and for a stopped rollout, whose devices each return to their own version.
    version: str | None
    # Milliseconds, by the clock of the host that deployed.
    given_at: int
    states: Mapping[str, int]
    # Empty unless the deployment is a rollout.
    waves: tuple[WaveProgress, ...]
    stopped: str | None


def rollouts(devices: Iterable[tuple[Mapping[str, str], Mapping[str, Entry]]]) -> list[RolloutRow]:
    """Return each model's newest deployment, the most recent first.

    Each device is given as the states and the entries of its models.
    """
    given: dict[str, list[tuple[Entry, str]]] = defaultdict(list)
    for states, entries in devices:
        for model, entry in entries.items():
            if model in states or (entry.wave and entry.wave.stopped):
                given[model].append((entry, states.get(model, EntryState.REMOVED)))
    return sorted(map(_newest_rollout, given.values()), key=lambda each: -each.given_at)


def _newest_rollout(given: Sequence[tuple[Entry, str]]) -> RolloutRow:
    newest = max((entry for entry, _ in given), key=lambda entry: (entry.epoch, entry.sequence))
    members = [(entry, state) for entry, state in given if _are_one_rollout(entry, newest)]
    waves: dict[tuple[int, bool], Counter[str]] = defaultdict(Counter)
    for entry, state in members:
        if entry.wave:
            waves[entry.wave.number, entry.wave.last][state] += 1
    stopped = newest.wave.stopped if newest.wave else None
    return RolloutRow(
        model=newest.model,
        version=short(newest.version) if newest.version and not stopped else None,
        given_at=newest.sequence,
        states=Counter(state for _, state in members),
        waves=tuple(WaveProgress(*wave, states) for wave, states in sorted(waves.items())),
        stopped=stopped,
    )


def _are_one_rollout(entry: Entry, newest: Entry) -> bool:
    if entry.wave is None or newest.wave is None:
        # A stopped rollout names the old version, which devices outside it have too.
        return entry.version == newest.version and not (newest.wave and newest.wave.stopped)
    return (entry.wave.rollout, entry.wave.attempt) == (newest.wave.rollout, newest.wave.attempt)
