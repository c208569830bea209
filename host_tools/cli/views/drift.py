"""Prints what `edge drift` found."""

from collections import defaultdict

from host_tools.cli.output import PlainConsole, counted, some_of
from host_tools.cli.views.monitor import MOST_LISTED
from host_tools.cli.views.parts.units import time_since
from host_tools.monitoring.drift import DeviceDrift, FleetDrift, ModelDrift
from sdk.findings import DriftState

_Row = tuple[DeviceDrift, ModelDrift]


def render_drift(console: PlainConsole, fleet: FleetDrift) -> None:
    rows = [(device, model) for device in fleet.devices for model in device.models]
    rows.sort(key=lambda row: (not row[1].changes, row[1].state in DriftState.VERDICTS))
    is_large = len(fleet.devices) > MOST_LISTED
    groups = _alike(rows) if is_large else [[row] for row in rows]
    shown = groups[:MOST_LISTED] if is_large else groups
    for group in shown:
        _, model = group[0]
        names = some_of([device.name for device, _ in group])
        subject = names if model.model == fleet.model else f"{names}, {model.model}"
        text = "no drift." if is_large and model.state == DriftState.STEADY else model.text
        console.say(f"{subject}{_absence(group)}: {text}", "yellow" if model.changes else None)
    if rest := [device.name for group in groups[len(shown) :] for device, _ in group]:
        console.say(f"For {some_of(rest)}, add --device, --tag or --json.", "dim")
    for reason in dict.fromkeys(each.unreachable for each in fleet.devices if each.unreachable):
        names = some_of([each.name for each in fleet.devices if each.unreachable == reason])
        console.say(f"{names} could not be asked. {reason}", "yellow")

    drifted = sum(device.drifted for device in fleet.devices)
    if len(fleet.devices) > 1:
        judged = sum(map(_has_verdict, fleet.devices))
        total = counted(len(fleet.devices), "device")
        unknown = len(fleet.devices) - judged
        console.say(
            f"\nOf {total}: {drifted:,} drifted, {judged - drifted:,} steady, "
            f"{unknown:,} without a verdict."
        )
    if drifted:
        console.say(
            "\nCheck the sensor first. If the change is here to stay, add such inputs to "
            "--samples, and deploy again.",
            "dim",
        )


def _has_verdict(device: DeviceDrift) -> bool:
    return device.drifted or all(each.state == DriftState.STEADY for each in device.models)


def _alike(rows: list[_Row]) -> list[list[_Row]]:
    """Group the devices on which the same figures moved the same way."""
    groups: dict[object, list[_Row]] = defaultdict(list)
    for device, model in rows:
        words = model.text if model.changes else ""
        groups[model.model, model.state, device.online, words].append((device, model))
    return list(groups.values())


def _absence(group: list[_Row]) -> str:
    device, model = group[0]
    if device.online or model.state == DriftState.NO_AGENT:
        return ""
    if len(group) > 1 or device.last_seen is None:
        return " (offline, as last reported)"
    return f" (offline, as of {time_since(device.last_seen)} ago)"
