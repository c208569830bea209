"""`history`: what was asked of the devices, what they did, and what they ran at some moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from host_tools.base.times import milliseconds, now_ms, parse_time
from host_tools.connection.routes import connect
from host_tools.connection.timeline import Timeline, open_timeline
from host_tools.fleet.devices import all_devices
from host_tools.fleet.events.types import (
    Action,
    Event,
    EventsQuery,
    Found,
    NamesQuery,
    Running,
    RunningQuery,
)
from host_tools.fleet.home import Fleet
from host_tools.fleet.sync import refresh
from host_tools.monitoring.status import worth_asking
from sdk.base.formats import check_name
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import suggest
from sdk.bundle.release import split_name
from sdk.errors import InputError, LinkError
from sdk.limits import DEFAULT_EVENTS, HISTORY_DAYS, MAX_LISTED_EVENTS


@dataclass(frozen=True)
class FleetHistory:
    # Newest first. With `at`, they are the events up to that moment.
    events: tuple[Event, ...]
    # True if the limit has left older events out.
    more: bool
    at: datetime | None
    # With `at`: what each device ran then.
    running: tuple[Running, ...]
    # True if this is the hub's history, and false if it is this computer's copy.
    from_hub: bool
    # What may be missing, and why.
    notes: tuple[str, ...]


def history(
    name: str | None = None,
    *,
    devices: Sequence[str] = (),
    at: str | datetime | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    limit: int = DEFAULT_EVENTS,
    progress: Progress = ignore_progress,
) -> FleetHistory:
    """List what was asked of the devices and what they did, for the model `name` or for all.

    With `at`, also say what each device ran at that moment. A time is ISO 8601, or a span such as
    "2h" before now. One without a zone is in this computer's. Devices need not be online.
    """
    moment, start, end = (
        None if when is None else parse_time(when, option)
        for when, option in ((at, "--at"), (since, "--since"), (until, "--until"))
    )
    _check(devices, moment, start, end, limit)
    model = None if name is None else check_name(split_name(name)[0], "model")
    names, fleet = tuple(dict.fromkeys(devices)), Fleet.open()
    with open_timeline(fleet, progress) as timeline:
        _listen(fleet, timeline, names, progress)
        if isinstance(at, str):  # "now" is after what the devices have just said.
            moment = parse_time(at, "--at")
        first, last = (milliseconds(each) if each else None for each in (start, moment or end))
        found = timeline.answer(EventsQuery(model, names, first, last, limit + 1))
        running: tuple[Running, ...] = ()
        if moment is not None:
            running = timeline.answer(RunningQuery(milliseconds(moment), model, names)).running
        if not found.events or not set(names) <= {each.device for each in found.events}:
            _refuse_unknown(fleet, timeline, model, names)
        notes = (*timeline.notes, *_what_is_missing(found, moment or start))
        more = len(found.events) > limit
        return FleetHistory(found.events[:limit], more, moment, running, timeline.from_hub, notes)


def _check(
    devices: Sequence[str],
    at: datetime | None,
    since: datetime | None,
    until: datetime | None,
    limit: int,
) -> None:
    if isinstance(devices, str):
        raise InputError(f"Give the devices as a list, such as [{devices!r}].")
    for device in devices:
        check_name(device, "device")
    if not 1 <= limit <= MAX_LISTED_EVENTS:
        raise InputError(f"--limit must be from 1 to {MAX_LISTED_EVENTS:,}, not {limit}.")
    if at and until:
        raise InputError("--at ends the list at its own time, so --until would be ignored.")
    if at and (at - datetime.now(UTC)).total_seconds() > 5:
        raise InputError(
            f"--at {at.astimezone():%Y-%m-%d %H:%M %Z} is in the future. Check its date and zone."
        )
    if since and (end := at or until) and since > end:
        raise InputError(f"--since is later than {'--at' if at else '--until'}. Swap the two.")


def _listen(fleet: Fleet, timeline: Timeline, names: Sequence[str], progress: Progress) -> None:
    """Record the news of the devices that no hub has followed."""
    needs_broker = timeline.has_broker and not timeline.from_hub
    try:
        if needs_broker:
            refresh(fleet)
        chosen = [
            device
            for device in all_devices(fleet)
            if (not names or device.name in names)
            and (needs_broker or device.is_local or device.tunnel_port)
            and worth_asking(device)
        ]
        if chosen:
            with connect(fleet, chosen, progress, may_watch=True) as session:
                # A watch key gets no hellos, and learns only this.
                present = (name for name, peer in session.peers.items() if peer.present)
                with session.history.batch():
                    session.history.events.note_connected(present, now_ms())
                if failed := [it for it in session.peers.values() if it.unreachable]:
                    which = _some([each.device.name for each in failed])
                    timeline.notes.append(f"{which} could not be asked. {failed[0].unreachable}")
    except LinkError as error:
        timeline.notes.append(f"The devices could not be asked for their news. {error}")


def _refuse_unknown(
    fleet: Fleet, timeline: Timeline, model: str | None, names: Sequence[str]
) -> None:
    """Tell a misspelt name from an empty history."""
    known = timeline.answer(NamesQuery())
    if set(names) - set(known.devices) and timeline.from_hub:
        refresh(fleet)
    devices = {LOCAL_DEVICE, *known.devices, *(each.name for each in all_devices(fleet))}
    unknown = [("device", it, sorted(devices)) for it in names if it not in devices]
    if model is not None and model not in known.models:
        unknown.append(("model", model, list(known.models)))
    for kind, name, others in unknown:
        said = f"The history has no {kind} '{name}'. {suggest(name, others)}"
        raise InputError(" ".join((said, *timeline.notes)))


def _what_is_missing(found: Found, since: datetime | None) -> list[str]:
    notes = []
    if found.old_agents:
        notes.append(
            f"The agent of {_some(found.old_agents)} is too old to record its own changes. Their "
            "times are less exact, and one that was undone while nothing listened is missing. "
            "Upgrade it with `edge device add`."
        )
    answers = (each for each in found.events if each.action == Action.ACTIVATED)
    if any(each.key is None for each in answers):
        notes.append(
            "Where a version became active with no key shown, the request is not on record: it "
            "was replaced before it was seen here, or is older than the history."
        )
    if since and (datetime.now(UTC) - since).days >= HISTORY_DAYS:
        notes.append(f"The history is whole only for the last {HISTORY_DAYS} days.")
    return notes


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
