"""Builds the page's rows: each device, and each model's newest deployment. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from host_tools.monitoring.model_status import ModelStatus
from host_tools.monitoring.status import DeviceStatus
from host_tools.monitoring.troubles import Kind, troubles
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.protocol.messages import Entry
from sdk.store.race_results import Candidate


@dataclass(frozen=True)
class ModelRow:
    model: str
    state: str
    reason: str | None
    # The version that serves, and the one that it was last given.
    version: str | None
    wanted: str | None
    winner: Candidate | None
    health: str | None
    live_p50_ms: float | None
    calls: int
    members: tuple["ModelRow", ...] = ()


@dataclass(frozen=True)
class DeviceRow:
    name: str
    target: str
    tags: Mapping[str, str]
    # One of "online", "offline", "idle" (connected only while a command runs) or "unknown" (the
    # broker cannot be reached).
    link: str
    last_seen: datetime | None
    board: str | None
    # What someone should look into.
    alerts: tuple[str, ...]
    models: tuple[ModelRow, ...]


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


def device_row(status: DeviceStatus, link: str, entries: Mapping[str, Entry]) -> DeviceRow:
    return DeviceRow(
        name=status.name,
        target=status.target,
        tags=status.tags,
        link=link,
        last_seen=status.last_seen,
        board=status.board.model if status.board else None,
        alerts=_alerts(status),
        models=tuple(_model_row(model, entries.get(model.model)) for model in status.models),
    )


def rollouts(devices: Iterable[tuple[DeviceRow, Mapping[str, Entry]]]) -> list[RolloutRow]:
    """Return each model's newest deployment, the most recent first."""
    given: dict[str, list[tuple[Entry, str]]] = defaultdict(list)
    for row, entries in devices:
        states = {model.model: model.state for model in row.models}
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
        return entry.version == newest.version
    return (entry.wave.rollout, entry.wave.attempt) == (newest.wave.rollout, newest.wave.attempt)


def _model_row(status: ModelStatus, entry: Entry | None) -> ModelRow:
    live = status.figures
    return ModelRow(
        model=status.model,
        state=status.state,
        reason=status.reason,
        version=status.version,
        wanted=short(entry.version) if entry and entry.version else None,
        winner=status.selected,
        health=live.health if live else None,
        live_p50_ms=live.p50_ms if live and not status.members else None,
        calls=live.calls if live else 0,
        members=tuple(_model_row(each, entry) for each in status.members),
    )


def _alerts(status: DeviceStatus) -> tuple[str, ...]:
    """Return the device's warnings, except work under way and broker faults (shown once)."""
    return tuple(
        f"{model}: {text}" if model else text
        for kind, model, text in troubles(status)
        if kind not in (Kind.PENDING, Kind.UNREACHABLE, Kind.OFFLINE)
    )
