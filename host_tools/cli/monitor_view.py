"""How status, logs and the doctor's findings are shown."""

from datetime import UTC, datetime

from host_tools.cli.deploy_view import describe_latency, describe_placement
from host_tools.cli.output import PlainConsole, table
from host_tools.fleet.checkup import Checkup
from host_tools.fleet.monitoring import DeviceStatus, Logs, ModelStatus, Status
from sdk.diagnosis import format_findings


def render_status(console: PlainConsole, status: Status) -> None:
    if not status.devices:
        console.print("Nothing is deployed yet. Start with `edge deploy MODEL.onnx`.")
        return
    rows = table("device", "link", "model", "version", "variant", "runs on", "latency>", "state")
    remarks = []
    for device in status.devices:
        if not device.models:
            rows.add_row(device.name, _link(device), "no models")
        if device.unreachable:
            remarks.append(f"{device.name}: {device.unreachable}")
        if device.sensors and device.sensors.throttled:
            remarks.append(f"{device.name}: heat or a weak supply is holding its clocks down.")
        for model in device.models:
            rows.add_row(device.name, _link(device), model.model, *_serving(model), model.state)
            unused = model.accelerator_unused
            about = (
                model.reason,
                model.problem,
                unused and f"The accelerator is not used: {unused}",
            )
            remarks += [f"{device.name}, {model.model}: {text}" for text in about if text]
    console.print(rows)
    _render_figures(console, status)
    for remark in remarks:
        console.print(remark, style="yellow")


def render_logs(console: PlainConsole, logs: Logs) -> None:
    for line in logs.lines:
        console.line_of(line)


def render_checkup(console: PlainConsole, checkup: Checkup) -> None:
    sections = {"This computer, as a host": checkup.host}
    sections |= {f"Device '{name}'": each.findings for name, each in checkup.devices.items()}
    for title, findings in sections.items():
        if findings:
            console.print(title, style="bold")
            for line in format_findings(findings):
                console.line_of(f"  {line}", style="red" if line.startswith("problem") else None)


def _render_figures(console: PlainConsole, status: Status) -> None:
    rows = table("device", "model", "health", "calls>", "errors>", "NaN>", "p50>", "p95>", "p99>")
    remarks = []
    for device in status.devices:
        for model in device.models:
            live = model.figures
            if live is None or not (live.calls or live.refused or live.crashes):
                continue
            counts = (f"{live.calls:,}", f"{live.errors:,}", f"{live.nans}/{live.checked}")
            latencies = map(describe_latency, (live.p50_ms, live.p95_ms, live.p99_ms))
            rows.add_row(device.name, model.model, live.health, *counts, *latencies)
            others = {"crashes": live.crashes, "calls refused for their inputs": live.refused}
            if text := "; ".join(f"{what}: {count:,}" for what, count in others.items() if count):
                remarks.append(f"{device.name}, {model.model}: {text}")
    if rows.row_count:
        console.print()
        console.print(rows)
    for remark in remarks:
        console.print(remark)


def _serving(model: ModelStatus) -> tuple[str, ...]:
    if model.version is None or model.selected is None:
        return (model.version or "none", "", "", "")
    winner = model.selected
    return (
        model.version,
        winner.variant,
        describe_placement(winner),
        describe_latency(winner.p50_ms),
    )


def _link(device: DeviceStatus) -> str:
    if device.online:
        return "online"
    if device.last_seen is None:
        return "never seen"
    seconds = max(0, (datetime.now(UTC) - device.last_seen).total_seconds())
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next((each for each in units if seconds >= each[0]), (1, "s"))
    # No agent runs on the local device between commands, and apps need none.
    return (
        f"{'idle' if device.name == 'local' else 'offline'}, seen {seconds // size:.0f} {unit} ago"
    )
