"""Prints a command's outcome on each device. A large fleet is grouped by outcome."""

import re
import statistics
from collections.abc import Callable, Hashable, Sequence

from host_tools.cli.output import PlainConsole, some_of
from host_tools.cli.views.parts.race import describe_latency, describe_size, describe_winner
from host_tools.deployment.delivery import DeviceOutcome, MemberOutcome
from sdk.base.states import EntryState
from sdk.base.text import format_size

LISTED_DEVICES = 5
_SHOWN_GROUPS = 6
_STYLES = {
    EntryState.ACTIVE: "bold green",
    EntryState.SHADOW: "bold green",
    EntryState.REMOVED: "bold green",
    EntryState.PENDING: "yellow",
    EntryState.HELD_BACK: "dim",
}

Group = list[DeviceOutcome]


def render_outcome(console: PlainConsole, subject: str, device: DeviceOutcome) -> None:
    state = "the shadow," if device.state == EntryState.SHADOW else device.state.replace("_", " ")
    line = f"{device.name}: {subject} is {state if device.selected else state.rstrip(',')}"
    received = f"The device received {format_size(device.bytes_received)}."
    if not has_winners(device):
        line = f"{line}. {device.reason or ''}".strip()
    elif device.selected is not None:
        line += f" as {describe_winner(device.selected)}. {received}\n  {_describe_call(device)}"
    else:
        line += f". {received}" + "".join(map(_describe_member, device.members))
    console.say(line, style=_STYLES.get(device.state, "bold red"))


def has_winners(device: DeviceOutcome) -> bool:
    return any(each.selected for each in (device.members or (device,)))


def _describe_member(member: MemberOutcome) -> str:
    assert member.selected is not None
    runs = "is unchanged, and runs" if member.unchanged else "runs"
    return (
        f"\n  {member.model} {runs} as {describe_winner(member.selected)}. {_describe_call(member)}"
    )


def _describe_call(raced: DeviceOutcome | MemberOutcome) -> str:
    winner = raced.selected
    assert winner is not None
    if winner.p50_ms is None:
        return "It stands in for a variant that the audit demoted, and has not been timed."
    line = f"A call takes {describe_latency(winner.p50_ms)}{describe_size(winner)}"
    plain = (winner.variant, winner.runtime, winner.provider)
    if raced.speedup and plain != ("onnx-fp32", "onnxruntime", "cpu"):
        line += f", which is {raced.speedup:.1f}x the speed of plain fp32"
    return f"{line}."


def render_summary(console: PlainConsole, subject: str, devices: Sequence[DeviceOutcome]) -> None:
    sent = format_size(sum(device.bytes_received for device in devices))
    console.line_of(f"{subject} on {len(devices)} devices, which received {sent} in all:")
    for in_state in _grouped(devices, lambda device: device.state):
        state = in_state[0].state
        style = _STYLES.get(state, "bold red")
        console.line_of(f"  {len(in_state)} {state.replace('_', ' ')}", style=style)
        groups = _grouped(in_state, _detail_key)
        for group in groups[:_SHOWN_GROUPS]:
            console.line_of(f"    {_names(group)}{_detail(group)}")
        if rest := sum(map(len, groups[_SHOWN_GROUPS:])):
            console.line_of(f"    and {rest} with other outcomes")
    console.line_of("Add --json to list every device.", style="dim")


def render_warnings(
    console: PlainConsole,
    devices: Sequence[DeviceOutcome],
    what: str,
    why: Callable[[DeviceOutcome], str | None],
) -> None:
    """Print one line for each cause that `why` gives, with the devices that share it."""
    groups = _grouped(list(filter(why, devices)), lambda device: without_numbers(why(device)))
    for group in groups[:_SHOWN_GROUPS]:
        console.say(f"{_names(group)}: {what} {why(group[0])}\n", style="bold yellow")
    if rest := [device for group in groups[_SHOWN_GROUPS:] for device in group]:
        console.say(f"{_names(rest)}: {what} Add --json to see why.\n", style="bold yellow")


def _grouped(
    devices: Sequence[DeviceOutcome], key: Callable[[DeviceOutcome], Hashable]
) -> list[Group]:
    """Group the devices by `key`, with the largest group first."""
    groups: dict[Hashable, Group] = {}
    for device in devices:
        groups.setdefault(key(device), []).append(device)
    return sorted(groups.values(), key=len, reverse=True)


def _detail_key(device: DeviceOutcome) -> str:
    if device.selected:
        return describe_winner(device.selected)
    return _members_winners(device) or without_numbers(device.reason)


def _members_winners(device: DeviceOutcome) -> str:
    won = ((each.model, each.selected) for each in device.members)
    return "; ".join(f"{model} as {describe_winner(winner)}" for model, winner in won if winner)


def _detail(group: Group) -> str:
    first = group[0]
    if first.selected is None:
        detail = _members_winners(first) or first.reason
        return f": {detail}" if detail else ""
    times = [each.selected.p50_ms or 0 for each in group if each.selected]
    median, worst = describe_latency(statistics.median(times)), describe_latency(max(times))
    spread = median if median == worst else f"median {median}, slowest {worst}"
    return f": {describe_winner(first.selected)}, {spread}{describe_size(first.selected)}"


def _names(group: Group) -> str:
    return some_of([each.name for each in group])


def without_numbers(text: str | None) -> str:
    """Reasons that differ only in a size or a time count as one outcome."""
    return re.sub(r"\d[\d.]*( [kMG]?B)?", "", text or "")
