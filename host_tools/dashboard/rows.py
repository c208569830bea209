"""Builds a device's row, which is all that the front page knows of it. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Literal

from host_tools.fleet.history import LastMetrics
from host_tools.monitoring.model_status import STOPPED, ModelStatus
from host_tools.monitoring.shadows import ShadowStatus
from host_tools.monitoring.status import DeviceStatus
from host_tools.monitoring.troubles import Kind, Trouble, troubles
from sdk.protocol.messages import Entry
from sdk.store.race_results import describe_placement

# A "silent" device is connected and does not answer. An "idle" one is connected only while a
# command runs. The link is "unknown" while the broker cannot be reached.
Link = Literal["online", "silent", "offline", "idle", "unknown"]


@dataclass(frozen=True)
class TroubleRow:
    heading: str
    rank: int
    is_failure: bool
    model: str | None
    # The version that was rejected, which the device's reason does not name.
    version: str | None
    text: str
    # Equal troubles have the same group.
    group: str


@dataclass(frozen=True)
class ShadowRow:
    version: str
    state: str
    agreement: float | None
    calls: int
    faults: int


@dataclass(frozen=True)
class AuditRow:
    calls: int
    loss: float | None
    limit: float | None


@dataclass(frozen=True)
class ModelRow:
    model: str
    state: str
    reason: str | None
    # The version that serves, the one that it was last given, and those that apps have loaded.
    version: str | None
    given_version: str | None
    given_at: datetime | None
    app_versions: tuple[str, ...]
    # The winner of its race.
    variant: str | None
    place: str | None
    race_ms: float | None
    # When the figures below were measured. None if they come from a report, which does not say.
    measured_at: float | None
    p50_ms: float | None
    calls: int
    drift: str | None
    audit: AuditRow | None
    shadow: ShadowRow | None
    members: tuple["ModelRow", ...]


@dataclass(frozen=True)
class DeviceRow:
    name: str
    target: str
    tags: Mapping[str, str]
    link: Link
    last_seen: datetime | None
    # When it gave its sensors and its free disk. None if there is only its report.
    answered_at: float | None
    board: str | None
    agent: str | None
    agent_behind: bool
    # An upgrade of the agent that is under way, in words.
    upgrading: str | None
    free_disk: int | None
    # The gravest first.
    troubles: tuple[TroubleRow, ...]
    models: tuple[ModelRow, ...]


def device_row(
    status: DeviceStatus, link: Link, entries: Mapping[str, Entry], last: LastMetrics
) -> DeviceRow:
    return DeviceRow(
        name=status.name,
        target=status.target,
        tags=status.tags,
        link=link,
        last_seen=status.last_seen,
        answered_at=last.at if status.sensors and last.at else None,
        board=status.board.model if status.board else None,
        agent=status.agent,
        agent_behind=status.agent_behind,
        upgrading=str(upgrade) if (upgrade := status.upgrade) and not upgrade.has_failed else None,
        free_disk=status.free_disk,
        troubles=_trouble_rows(status, link, entries),
        models=tuple(
            _model_row(each, last.at if each.model in last.figures else None)
            for each in status.models
        ),
    )


def _model_row(status: ModelStatus, measured_at: float | None) -> ModelRow:
    figures, winner = status.figures, status.selected
    audit = figures.findings.audit if figures else None
    return ModelRow(
        model=status.model,
        state=status.state,
        reason=status.reason,
        version=status.version,
        given_version=status.given_version,
        given_at=status.given_at,
        app_versions=status.app_versions,
        variant=winner.variant if winner else None,
        place=describe_placement(winner) if winner else None,
        race_ms=winner.p50_ms if winner else None,
        measured_at=measured_at,
        p50_ms=figures.p50_ms if figures and not status.members else None,
        calls=figures.calls if figures else 0,
        drift=status.drift.state if status.drift else None,
        audit=AuditRow(audit.calls, audit.loss, audit.limit) if audit else None,
        shadow=_shadow_row(status.shadow) if status.shadow else None,
        members=tuple(_model_row(each, measured_at) for each in status.members),
    )


def _shadow_row(shadow: ShadowStatus) -> ShadowRow:
    return ShadowRow(shadow.version, shadow.state, shadow.agreement, shadow.calls, shadow.faults)


def _trouble_rows(
    status: DeviceStatus, link: Link, entries: Mapping[str, Entry]
) -> tuple[TroubleRow, ...]:
    # A stopped rollout of a new model removes it, so the status has nothing left to say it of.
    stopped = (
        Trouble(Kind.STOPPED, model, f"{STOPPED} {entry.wave.stopped}")
        for model, entry in entries.items()
        if entry.wave and entry.wave.stopped
    )
    normal = (Kind.PENDING,) if link == "offline" else (Kind.PENDING, Kind.OFFLINE)
    found = (each for each in (*troubles(status), *stopped) if each.kind not in normal)
    given = {each.model: each.given_version for each in status.models}
    rows = []
    for each in sorted(dict.fromkeys(found), key=lambda each: each.kind.rank):
        kind, model, text = each
        version = given.get(model or "") if kind is Kind.REJECTED else None
        group = sha256(repr((each.group, version)).encode()).hexdigest()[:12]
        rows.append(TroubleRow(kind.value, kind.rank, kind.is_failure, model, version, text, group))
    return tuple(rows)
