"""Reads the fleet's history: from the hub if one answers, and else from this computer's copy."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime

from msgspec.structs import replace

from host_tools.base.times import milliseconds
from host_tools.connection.hub.history_client import HubHistory, NoHistoryError, reach_history
from host_tools.fleet.events.log import EventLog
from host_tools.fleet.events.types import (
    Event,
    EventsQuery,
    Found,
    NamesQuery,
    Query,
    Running,
    RunningQuery,
    VersionsQuery,
    VersionUse,
)
from host_tools.fleet.history import History, open_history
from host_tools.fleet.home import Fleet
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.errors import LinkError, TrustError
from sdk.limits import DEFAULT_EVENTS

_OWN_COPY = "This is this computer's copy of the history, which may lack what others have done."


class Timeline:
    def __init__(self, fleet: Fleet, history: History, progress: Progress) -> None:
        self._fleet, self._history, self._progress = fleet, history, progress
        self._hub: HubHistory | None = None
        self._is_prepared = False
        # False if the fleet has no broker, or it is down.
        self.has_broker = fleet.settings.broker is not None
        # Why the answers may lack something, in sentences for the user.
        self.notes: list[str] = []

    @property
    def from_hub(self) -> bool:
        return self._hub is not None

    def seek_hub(self, stack: ExitStack) -> None:
        try:
            self._hub = stack.enter_context(reach_history(self._fleet))
        except (LinkError, NoHistoryError) as error:
            self.has_broker = not isinstance(error, LinkError)
            self._do_without_hub(error)
        if self.has_broker and not (self.from_hub or self.notes) and self._fleet.secret:
            self.notes.append(f"{_OWN_COPY} A hub would keep one for all operators.")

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
        start, end = (milliseconds(each) if each else None for each in (since, until))
        return self.answer(EventsQuery(model, tuple(devices), start, end, limit)).events

    def running(
        self, at: datetime, model: str | None = None, devices: Sequence[str] = ()
    ) -> tuple[Running, ...]:
        return self.answer(RunningQuery(milliseconds(at), model, tuple(devices))).running

    def versions(self, model: str | None = None) -> tuple[VersionUse, ...]:
        """Return the versions of one model or of all, the last to come into use first."""
        return self.answer(VersionsQuery(model)).versions

    def answer(self, query: Query) -> Found:
        own, is_first, self._is_prepared = self._history.events, not self._is_prepared, True
        if is_first:
            self._history.tidy_events(self._fleet)
        if self._hub is not None:
            try:
                if is_first:
                    self._hub.hand_over(own, self._progress)
                return _with_local_device(self._hub.answer(query), own, query)
            except (NoHistoryError, TrustError) as error:
                self._do_without_hub(error)
        return own.answer(query)

    def _do_without_hub(self, why: Exception) -> None:
        self._hub = None
        self.notes.append(f"{_OWN_COPY} {why}")


@contextmanager
def open_timeline(fleet: Fleet, progress: Progress = ignore_progress) -> Iterator[Timeline]:
    """Open the history as it is recorded. It asks no device, and works without the broker."""
    with open_history(fleet) as history, ExitStack() as stack:
        timeline = Timeline(fleet, history, progress)
        timeline.seek_hub(stack)
        yield timeline


def _with_local_device(shared: Found, own: EventLog, query: Query) -> Found:
    """Add this computer's own device, of which the hub knows nothing."""
    if isinstance(query, NamesQuery):
        models = {*shared.models, *own.answer(query).models}
        return replace(shared, models=tuple(sorted(models)))
    if isinstance(query, VersionsQuery):
        known = {(each.model, each.version) for each in shared.versions}
        more = [it for it in own.answer(query).versions if (it.model, it.version) not in known]
        versions = sorted((*shared.versions, *more), key=lambda it: it.first_used, reverse=True)
        return replace(shared, versions=tuple(versions))
    if query.devices and LOCAL_DEVICE not in query.devices:
        return shared
    local = own.answer(replace(query, devices=(LOCAL_DEVICE,)))
    if isinstance(query, RunningQuery):
        return replace(shared, running=(*shared.running, *local.running))
    events = sorted((*shared.events, *local.events), key=lambda each: each.time, reverse=True)
    return replace(shared, events=tuple(events[: query.limit]))
