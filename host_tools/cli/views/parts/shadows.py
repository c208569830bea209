"""Prints the shadows in `edge status`."""

from collections import defaultdict
from collections.abc import Sequence

from host_tools.cli.output import PlainConsole, counted, table
from host_tools.cli.views.parts.units import latency_column
from host_tools.monitoring.shadows import ShadowStatus
from host_tools.monitoring.status import DeviceStatus
from sdk.store.race_results import place_of

_SHOWN_CLASSES = 10

_Row = tuple[str, str, ShadowStatus]


def render_shadows(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    if not (shadows := _shadows(devices)):
        return
    raced = [each.selected.p50_ms if each.selected else None for _, _, each in shadows]
    time = latency_column([*raced, *(each.p50_ms for _, _, each in shadows)])
    figures = ("calls>", "agreement>", "faults>", "runs on", "latency>", "replay CPU time>")
    rows = table("device", "model", "shadow", *figures)
    for (device, model, each), p50_ms in zip(shadows, raced, strict=True):
        counts = (f"{each.calls:,}", _share(each.agreement), f"{each.faults:,}")
        place = place_of(each.selected) if each.selected else ""
        rows.add_row(device, model, each.version, *counts, place, time(p50_ms), time(each.p50_ms))
    console.print("\nThe shadows, which answer no app, against the active versions:\n")
    console.print(rows)
    for device, model, each in shadows:
        console.say(f"{device}, {model}: The shadow {each.version} {each.text}{_classes(each)}")


def render_shadow_summary(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    groups: dict[tuple[str, str], list[_Row]] = defaultdict(list)
    for row in _shadows(devices):
        groups[row[1], row[2].version].append(row)
    for (model, version), group in sorted(groups.items()):
        calls = sum(each.calls for _, _, each in group)
        line = f"The shadow {version} of '{model}' is on {counted(len(group), 'device')}, and has "
        line += f"{calls:,} calls and {sum(each.faults for _, _, each in group):,} faults."
        judged = [
            (it.agreement, it.calls, name) for name, _, it in group if it.agreement is not None
        ]
        if judged:
            mean = sum(share * n for share, n, _ in judged) / sum(n for _, n, _ in judged)
            least, _, where = min(judged)
            line += f" It agrees {mean:.1%} in all, and least on {where}, with {least:.1%}."
        console.say(line)


def _shadows(devices: Sequence[DeviceStatus]) -> list[_Row]:
    served = ((it.name, each) for it in devices for model in it.models for each in model.served)
    return [(name, each.model, each.shadow) for name, each in served if each.shadow]


def _share(agreement: float | None) -> str:
    return "" if agreement is None else f"{agreement:.1%}"


def _classes(shadow: ShadowStatus) -> str:
    shown = shadow.classes[:_SHOWN_CLASSES]
    listed = ", ".join(f"{it.name} {it.agreement:.0%} of {it.decisions:,}" for it in shown)
    return f" By class, the least first: {listed}." if shown else ""
