"""Prints what `edge versions` and `edge prune` found."""

from host_tools.cli.output import PlainConsole, counted, render_notes, some_of, table
from host_tools.retention.inventory import DEVICES, PLACE_NAMES
from host_tools.retention.listing import ModelVersions
from host_tools.retention.pruning import PrunedPlace, Pruning
from sdk.base.text import format_size

# Beyond this many rows, only the versions that something needs are shown.
_MOST_ROWS = 20


def render_versions(console: PlainConsole, listed: ModelVersions) -> None:
    shown = [it for row, it in enumerate(listed.versions) if row < _MOST_ROWS or it.why_kept]
    rows = table("Version", "First deployed", "By", "Target", "Devices>", "Kept on", "Meta")
    for each in shown:
        rows.add_row(
            each.version,
            f"{each.deployed.astimezone():%Y-%m-%d %H:%M %Z}" if each.deployed else "unknown",
            each.key or "unknown",
            ", ".join(each.targets),
            f"{each.devices:,}",
            ", ".join(each.kept) or "gone",
            " ".join(f"{key}={value}" for key, value in each.meta.items()),
            style=None if each.kept else "dim",
        )
    console.print(rows)
    if more := len(listed.versions) - len(shown):
        console.say(f"For {counted(more, 'older version')}, add --json.", "dim")
    if held := [each.version for each in shown if each.kept == (DEVICES,)]:
        console.say(f"Only the devices that still hold {some_of(held)} can go back there.")
    if spare := [each.version for each in shown if each.kept and not each.why_kept]:
        console.say(f"Nothing needs {some_of(spare)}, which the next clean-up deletes.")
    render_notes(console, listed.notes)
    if any(each.kept and not each.devices for each in shown):
        console.line_of(f"To go back, run `edge rollback {listed.model} --to VERSION`.", "dim")


def render_pruning(console: PlainConsole, pruning: Pruning) -> None:
    for each in pruning.places:
        name = PLACE_NAMES[each.place].capitalize()
        if each.problem:
            console.say(f"{name} is not pruned. {each.problem}", "yellow")
            continue
        console.say(f"{name}: {_describe(each, pruning.deleted)}.")
        for why, count in sorted(each.kept.items(), key=lambda item: -item[1]):
            console.say(f"  {count:,} kept: {why}", "dim")


def _describe(place: PrunedPlace, deleted: bool) -> str:
    if not (place.versions or place.size):
        return "nothing to free"
    what = "what interrupted commands left"
    if place.versions:
        what = f"{counted(len(place.versions), 'version')} ({some_of(place.versions)})"
    return f"{'freed' if deleted else 'would free'} {format_size(place.size)} by deleting {what}"
