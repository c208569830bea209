"""Reads the fleet's history: from the hub if one answers, and else from this computer's copy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from host_tools.base.times import milliseconds
from host_tools.fleet.events.log import EventLog
from host_tools.fleet.events.types import (
    Event,
    EventsQuery,
    Found,
    Query,
    Running,
    RunningQuery,
    VersionsQuery,
    VersionUse,
)
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.progress import Progress, ignore_progress
from sdk.limits import DEFAULT_EVENTS


class Timeline:
    def __init__(self, own: EventLog) -> None:
        self._own = own
        # Why the answers may lack something, in sentences for the user.
        self.notes: list[str] = []

    @property
    def from_hub(self) -> bool:
        return False

    def events(
        self,
        model: str | None = None,
        devices: Sequence[str] = (),
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = DEFAULT_EVENTS,
    ) -> tuple[Event, ...]:
        """Return the newest events first."""
        start, end = (each and milliseconds(each) for each in (since, until))
        return self.answer(EventsQuery(model, tuple(devices), start, end, limit)).events

    def running(
        self, at: datetime, model: str | None = None, devices: Sequence[str] = ()
    ) -> tuple[Running, ...]:
        return self.answer(RunningQuery(milliseconds(at), model, tuple(devices))).running

    def versions(self, model: str | None = None) -> tuple[VersionUse, ...]:
        """Return the versions of one model or of all, the last to come into use first."""
        return self.answer(VersionsQuery(model)).versions

    def answer(self, query: Query) -> Found:
        return self._own.answer(query)


@contextmanager
def open_timeline(fleet: Fleet, progress: Progress = ignore_progress) -> Iterator[Timeline]:
    """Open the history as it is recorded. It asks no device, and works without the broker."""
    with open_history(fleet) as history:
        yield Timeline(history.events)
