"""Prints what `edge history` found."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from host_tools.cli.output import PlainConsole, counted, render_notes, some_of, table
from host_tools.fleet.events.grouping import EventGroup, group_events
from host_tools.fleet.events.types import Action, Running
from host_tools.monitoring.history import FleetHistory
from sdk.base.text import one_line
from sdk.bundle.manifest import short

_MOST_LINES = 50
_TROUBLES = (Action.REJECTED, Action.ROLLED_BACK, Action.DEMOTED, Action.MISSED)


def render_history(console: PlainConsole, history: FleetHistory, *, whole: bool = False) -> None:
    """Unless `whole`, a long table is cut short."""
    if history.at is not None:
        _render_running(console, history.at, history.running, None if whole else _MOST_LINES)
    elif history.events:
        _render_events(console, history, whole)
    else:
        console.say("The history has no such events. `edge deploy` records them.")
    render_notes(console, history.notes)


def _render_events(console: PlainConsole, history: FleetHistory, whole: bool) -> None:
    groups = group_events(history.events)
    shown = groups
    if not whole:
        # The oldest group may lack devices that the limit has cut off.
        shown = groups[: min(_MOST_LINES, max(1, len(groups) - history.more))]
    rows = table(
        f"Time ({_zones(shown)})", "Action", "Model", "Version", "Devices", "Key", "Details"
    )
    for group in shown:
        event = group.newest
        agent = event.meta.get("agent") if event.model is None else None
        rows.add_row(
            _when(group),
            event.action.replace("_", " "),
            _model(event.model, event.shadow and "shadow" not in event.action),
            one_line(agent) if agent else _version(event.version),
            _devices(group.devices),
            event.key or "-",
            _details(group),
            style="yellow" if event.action in _TROUBLES else None,
        )
    console.print(rows)
    if history.more or len(shown) < len(groups):
        last = groups[min(len(shown), len(groups) - 1)].newest.time + timedelta(seconds=1)
        console.say(f"There is more. Add --until '{_time(last)}', or a higher --limit.", "dim")


def _render_running(
    console: PlainConsole, at: datetime, running: Sequence[Running], most: int | None
) -> None:
    moment = f"{_time(at)} {at.astimezone():%Z}"
    if not running:
        console.say(f"The history knows of no such model on a device at {moment}.")
        return
    groups: dict[object, list[Running]] = defaultdict(list)
    for each in running:
        doubts = each.maybe, each.certain, each.silent_since is None
        groups[each.model, each.shadow, each.version, each.key, each.asked, doubts].append(each)
    rows = table("Model", "Version", "Devices", "Since", "Key", "Details")
    for group in list(groups.values())[:most]:
        first, times = group[0], [each.since for each in group if each.since]
        remarks = _remarks(first, [each.silent_since for each in group if each.silent_since])
        rows.add_row(
            _model(first.model, first.shadow),
            " or ".join(short(it) if it else "none known" for it in (first.version, *first.maybe)),
            _devices([each.device for each in group]),
            _time(max(times)) if times else "-",
            first.key or "-",
            " ".join((*remarks, _pairs(first.meta))).strip(),
            style="yellow" if remarks else None,
        )
    console.say(f"At {moment}:")
    console.print(rows)
    if most is not None and len(groups) > most:
        console.say("There is more. Name a model, or add --device or --json.", "dim")


def _remarks(running: Running, silences: list[datetime]) -> list[str]:
    remarks = []
    if running.maybe:
        remarks.append("It is not known whether it had switched by then.")
    elif not (running.certain or silences):
        remarks.append("Some of its changes around then are not on record.")
    elif running.asked != running.version:
        wanted = f"run {short(running.asked)}" if running.asked else "remove it"
        remarks += [f"It had been asked to {wanted}."] * bool(running.asked or running.key)
    if silences:
        remarks.append(f"Not heard from since {_time(min(silences))}.")
    return remarks


def _when(group: EventGroup) -> str:
    earliest, latest = group.earliest, group.newest.time
    if earliest is None:
        return f"before {_time(latest)}"
    if group.newest.exact and latest - earliest < timedelta(minutes=1):
        return _time(latest)
    word = ("from", "to") if group.newest.exact else ("between", "and")
    return f"{word[0]} {_time(earliest)}\n{word[1]} {_time(latest)}"


def _details(group: EventGroup) -> str:
    event = group.newest
    reasons = list(dict.fromkeys(each.reason for each in group.events if each.reason))
    others = f"({counted(len(reasons) - 1, 'other reason')})" if len(reasons) > 1 else ""
    has_meta = event.model is not None and event.action in (*Action.ASKED, Action.LOADED)
    return " ".join(filter(None, (*reasons[:1], others, _pairs(event.meta) if has_meta else "")))


def _devices(names: Sequence[str]) -> str:
    return some_of(names) if len(names) <= 3 else counted(len(names), "device")


def _model(model: str | None, shadow: bool) -> str:
    return "(agent)" if model is None else f"{model} (shadow)" if shadow else model


def _version(version: str | None) -> str:
    return short(version) if version else "-"


def _pairs(meta: Mapping[str, str]) -> str:
    return " ".join(one_line(f"{key}={value}") for key, value in meta.items())


def _time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _zones(groups: Sequence[EventGroup]) -> str:
    """Each time is shown as the clock had it then, which may be summer time."""
    return ", ".join(dict.fromkeys(f"{each.newest.time.astimezone():%Z}" for each in groups))
