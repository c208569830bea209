"""Prints what `edge status`, `logs` and `doctor` found."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from host_tools.cli.output import PlainConsole, counted, remark, some_of, table
from host_tools.cli.views.parts.agents import render_agents
from host_tools.cli.views.parts.race import describe_threads
from host_tools.cli.views.parts.shadows import render_shadow_summary, render_shadows
from host_tools.cli.views.parts.units import Format, latency_column, time_since
from host_tools.monitoring.doctor import Checkup
from host_tools.monitoring.logs import Logs
from host_tools.monitoring.model_status import ModelStatus
from host_tools.monitoring.status import DeviceStatus, Status
from host_tools.monitoring.troubles import Kind, Trouble, troubles
from sdk.base.states import EntryState
from sdk.base.text import format_size
from sdk.setup.diagnosis import Finding, format_findings
from sdk.store.race_results import describe_placement, place_of

MOST_LISTED = 20
_MOST_TROUBLES = 10


def render_status(console: PlainConsole, status: Status) -> None:
    if not status.devices:
        console.print("Nothing is deployed yet. Start with `edge deploy MODEL.onnx`.")
        return
    if len(status.devices) > MOST_LISTED:
        _render_summary(console, status.devices)
        return
    models = [model for device in status.devices for model in _served(device)]
    time = latency_column(model.selected.p50_ms for model in models if model.selected)
    serving = ("version", "variant", "runs on", "threads>", "latency>")
    rows = table("device", "link", "model", *serving, "state")
    for device in status.devices:
        if not device.models:
            rows.add_row(device.name, _link(device), "no models")
        for model in _served(device):
            cells = _serving(model, time)
            rows.add_row(device.name, _link(device), model.model, *cells, _state(model))
    console.print(rows)
    _render_sizes(console, status.devices)
    _render_free_disk(console, status.devices)
    render_agents(console, status.devices)
    _render_metrics(console, status)
    for device in status.devices:
        for each in device.captures:
            waiting = f"{each.words} ({format_size(each.size)})"
            console.say(f"{device.name}, {each.model}: inputs wait for `edge collect`: {waiting}.")
    render_shadows(console, status.devices)
    for device in status.devices:
        for _, model_name, text in _warnings(device):
            subject = f"{device.name}, {model_name}" if model_name else device.name
            console.print(f"{subject}: {text}", style="yellow")


def render_logs(console: PlainConsole, logs: Logs) -> None:
    if logs.note:
        remark(logs.note)
    for line in logs.lines:
        console.line_of(line)


def render_checkup(console: PlainConsole, checkup: Checkup) -> None:
    sections = {"This computer, as a host": checkup.host}
    sections |= {f"Device '{name}'": each.findings for name, each in checkup.devices.items()}
    for title, findings in sections.items():
        if findings:
            console.print(title, style="bold")
            render_findings(console, findings)
    problems = sum(each.level == "problem" for found in sections.values() for each in found or ())
    console.say(f"\nThe doctor found {counted(problems, 'problem') if problems else 'no problem'}.")
    if checkup.report is not None:
        console.say(f"The report is {checkup.report}. You can attach it to a bug report.")


def render_findings(console: PlainConsole, findings: tuple[Finding, ...]) -> None:
    for line in format_findings(findings):
        console.line_of(f"  {line}", style="red" if line.startswith("problem") else None)


def _render_summary(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    outcomes: dict[tuple[str, ...], list[tuple[DeviceStatus, ModelStatus]]] = defaultdict(list)
    for device in devices:
        for model in _served(device):
            variant, provider = (
                (model.selected.variant, place_of(model.selected)) if model.selected else ("", "")
            )
            key = (model.model, _state(model), model.version or "none", variant, provider)
            outcomes[key].append((device, model))
    offline = [device.name for device in devices if not device.online]
    console.print(f"{len(devices):,} devices, {len(devices) - len(offline):,} online", style="bold")
    about = ("model", "state", "version", "variant", "runs on")
    rows = table(*about, "devices>", "online>", "latency>", "real p50>", "calls>", "errors>")
    models = (model for device in devices for model in _served(device))
    time = latency_column(model.selected.p50_ms for model in models if model.selected)
    for outcome, group in sorted(outcomes.items(), key=lambda each: (each[0][0], -len(each[1]))):
        live = [model.figures for _, model in group if model.figures]
        rows.add_row(
            *outcome,
            f"{len(group):,}",
            f"{sum(device.online for device, _ in group):,}",
            time(_median(model.selected.p50_ms for _, model in group if model.selected)),
            time(_median(each.p50_ms for each in live)),
            f"{sum(each.calls for each in live):,}",
            f"{sum(each.errors + each.crashes + each.nans for each in live):,}",
        )
    if outcomes:
        console.print(rows)
        _render_sizes(console, devices)
        render_shadow_summary(console, devices)
    _render_free_disk(console, devices)
    empty = [device.name for device in devices if not device.models]
    for what, names in (("Offline", offline), ("Without models", empty)):
        if names:
            console.print(f"{what}: {some_of(names)}")
    render_agents(console, devices)
    if holders := [device.name for device in devices if device.captures]:
        count = sum(each.count for device in devices for each in device.captures)
        console.print(
            f"Waiting for `edge collect`: {counted(count, 'input')}, on {some_of(holders)}"
        )
    _render_troubles_by_kind(console, devices)
    console.print(
        "To see single devices, add --device, --tag or --json, or run `edge dashboard`.",
        style="dim",
    )


def _render_sizes(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    winners = ((each.model, each.selected) for device in devices for each in _served(device))
    sizes = {(name, each.timed_on) for name, each in winners if each and each.timed_on}
    for name, size in sorted(sizes)[:MOST_LISTED]:
        line = f"The latency of '{name}' is the median time of a call in the race, for {size}."
        console.say(line, style="dim")


def _render_free_disk(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    known = sorted((it.free_disk, it.name) for it in devices if it.free_disk is not None)
    if known:
        sizes = some_of([f"{name} {format_size(free)}" for free, name in known])
        console.say(f"Free disk{', the least first' if known[1:] else ''}: {sizes}", style="dim")


def _render_troubles_by_kind(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    """Group the troubles that differ only in their numbers, and print the first of each group."""
    groups: dict[object, tuple[Trouble, list[str]]] = {}
    for device in devices:
        for trouble in _warnings(device):
            groups.setdefault(trouble.group, (trouble, []))[1].append(device.name)
    # Failures come first, or the updates that wait for offline devices would crowd them out.
    in_order = sorted(groups.values(), key=lambda it: (not it[0].kind.is_failure, -len(it[1])))
    for (_, model, text), names in in_order[:_MOST_TROUBLES]:
        subject = f"{model} on {some_of(names)}" if model else some_of(names)
        console.print(f"{subject}: {text}", style="yellow")
    if rest := in_order[_MOST_TROUBLES:]:
        names = sorted({name for _, names in rest for name in names})
        console.print(f"These devices have other troubles: {some_of(names)}", style="yellow")


def _warnings(device: DeviceStatus) -> list[Trouble]:
    """The table or the summary has already said which devices are offline."""
    return [each for each in troubles(device) if each.kind is not Kind.OFFLINE]


def _median(latencies: Iterable[float | None]) -> float | None:
    known = [each for each in latencies if each is not None]
    return median(known) if known else None


def _render_metrics(console: PlainConsole, status: Status) -> None:
    counts = ("calls>", "errors>", "NaN/checked>")
    rows = table("device", "model", "health", *counts, "p50>", "p95>", "p99>")
    models = (model for device in status.devices for model in _served(device))
    time = latency_column(model.figures.p50_ms for model in models if model.figures)
    remarks = []
    for device in status.devices:
        for model in _served(device):
            live = model.figures
            if live is None or not (live.calls or live.refused or live.crashes):
                continue
            counts = (f"{live.calls:,}", f"{live.errors:,}", f"{live.nans}/{live.checked}")
            latencies = map(time, (live.p50_ms, live.p95_ms, live.p99_ms))
            rows.add_row(device.name, model.model, live.health, *counts, *latencies)
            others = {
                "crashes": live.crashes,
                "calls refused for their inputs": live.refused,
                "calls outside the checked range": live.unchecked_calls,
            }
            if text := "; ".join(f"{what}: {count:,}" for what, count in others.items() if count):
                remarks.append(f"{device.name}, {model.model}: {text}")
            if live.findings.audit is not None:
                remarks.append(f"{device.name}, {model.model}: {live.findings.audit.words}")
    if rows.row_count:
        console.print("\nThe metrics of real calls from apps:\n")
        console.print(rows)
    for line in remarks:
        console.print(line)


def _served(device: DeviceStatus) -> list[ModelStatus]:
    return [each for model in device.models for each in model.served]


def _state(model: ModelStatus) -> str:
    """The row shows the version that serves, but a pending or rejected state is the update's."""
    is_unsettled = model.state in (EntryState.PENDING, EntryState.REJECTED)
    is_about_another = model.version is not None and is_unsettled
    state = f"update {model.state}" if is_about_another else model.state
    return f"{state}, app behind" if model.left_behind else state


def _serving(model: ModelStatus, time: Format) -> tuple[str, ...]:
    if model.version is None or model.selected is None:
        return (model.version or "none", "", "", "", "")
    winner = model.selected
    return (
        model.version,
        winner.variant,
        describe_placement(winner),
        describe_threads(winner),
        time(winner.p50_ms),
    )


def _link(device: DeviceStatus) -> str:
    if device.online:
        return "online"
    if device.last_seen is None:
        return "never seen"
    # No agent runs on the local device between commands, and apps need none.
    state = "idle" if device.name == "local" else "offline"
    return f"{state}, seen {time_since(device.last_seen)} ago"
