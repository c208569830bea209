"""Folds the events of one deployment to many devices into one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from host_tools.fleet.events.types import Action, Event

# After a longer pause, the next wave or a latecomer starts a new group.
_PAUSE = timedelta(minutes=5)


@dataclass
class EventGroup:
    """The same event on several devices, at about the same time. `events` are newest first."""

    events: list[Event] = field(default_factory=list)

    @property
    def newest(self) -> Event:
        return self.events[0]

    @property
    def devices(self) -> list[str]:
        return sorted(each.device for each in self.events)

    @property
    def earliest(self) -> datetime | None:
        """The earliest time at which one of them can have happened, or None if unknown."""
        times = [each.time if each.exact else each.earliest for each in self.events]
        return None if None in times else min(filter(None, times))


def group_events(events: Iterable[Event]) -> list[EventGroup]:
    """Group events that are newest first. Each device's events stay in their order."""
    groups: list[EventGroup] = []
    open_groups: dict[tuple[object, ...], int] = {}
    asked: dict[object, str | None] = {}
    last_of: dict[object, int] = {}
    for event in events:
        model = event.model, event.shadow
        if event.action in Action.ASKED and asked.get(model) != event.version:
            # What came before a request for another version is part of another deployment.
            asked[model] = event.version
            open_groups = {
                kind: number
                for kind, number in open_groups.items()
                if kind[:2] != model or kind[2] == event.version or kind[3] in Action.ASKED
            }
        kind = event.model, event.shadow, event.version, event.action, event.key, event.exact
        subject, number = (event.device, event.model), open_groups.get(kind, -1)
        is_behind = number <= last_of.get(subject, -1)
        if is_behind or groups[number].events[-1].time - event.time > _PAUSE:
            number = open_groups[kind] = len(groups)
            groups.append(EventGroup())
        groups[number].events.append(event)
        last_of[subject] = number
    return groups
