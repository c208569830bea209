"""A model's recent events, with those of one deployment to many devices folded into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from host_tools.connection.timeline import open_timeline
from host_tools.dashboard.fleet_view import DataSource
from host_tools.fleet.events.grouping import EventGroup, group_events
from host_tools.fleet.events.types import Event, EventsQuery
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.limits import DEFAULT_EVENTS

_MOST_STEPS = 50
_MOST_NAMED = 3


@dataclass(frozen=True)
class Step:
    newest: Event
    # For events whose time is not exact: the earliest that is possible, if that is known.
    earliest: datetime | None
    devices: int
    named: list[str]


@dataclass(frozen=True)
class ModelTimeline:
    # Newest first.
    steps: list[Step]
    has_more: bool
    notes: Sequence[str]


def read_timeline(
    fleet: Fleet, source: DataSource, model: str, device: str | None
) -> ModelTimeline:
    devices = (device,) if device else ()
    if source.fault or source.hub_fault:  # Waiting for the hub would only hold the page up.
        with open_history(fleet) as history:
            events = history.events.answer(EventsQuery(model, devices)).events
        return summarise(events, ["This is only what this computer has recorded."])
    with open_timeline(fleet) as timeline:
        return summarise(timeline.events(model, devices), timeline.notes)


def summarise(events: Sequence[Event], notes: Sequence[str]) -> ModelTimeline:
    groups = group_events(events)
    if is_cut := len(events) >= DEFAULT_EVENTS:
        groups = groups[:-1] or groups  # The limit may have cut the oldest group short.
    steps = [_step(group) for group in groups[:_MOST_STEPS]]
    return ModelTimeline(steps, is_cut or len(groups) > len(steps), notes)


def _step(group: EventGroup) -> Step:
    return Step(group.newest, group.earliest, len(group.devices), group.devices[:_MOST_NAMED])
