"""Prints a plan, and what `edge apply` made of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from host_tools.cli.output import PlainConsole, counted, render_notes, some_of
from host_tools.cli.views.parts.outcomes import (
    LISTED_DEVICES,
    render_outcome,
    render_summary,
    render_warnings,
    without_numbers,
)
from host_tools.deployment.delivery import DeviceOutcome
from host_tools.deployment.deploy import Deployment
from host_tools.deployment.preview.changes import Action, DeviceChange, FleetPlan, OrderChange
from host_tools.planning.apply import Applied, AppliedTable
from sdk.base.states import EntryState
from sdk.base.text import format_size

_SENTENCES = {
    Action.INSTALL: "Install {what} on {where}",
    Action.UPDATE: "Update {name} from {running} to {version} on {where}",
    Action.OPTIONS: "Change the options of {what} on {where}",
    Action.RETRY: "Try {what} again on {where}",
    Action.RESUME: "Finish deploying {what} to {where}",
    Action.REMOVE: "Remove {name} from {where}",
    Action.WAITING: "Pending: {what} on {where}",
    Action.FAILED: "FAILED: {what} on {where}",
    Action.HELD_BACK: "Held back: {what} on {where}",
}
_STYLES = {
    Action.REMOVE: "red",
    Action.WAITING: "yellow",
    Action.FAILED: "bold red",
    Action.HELD_BACK: "yellow",
}
_RETRY = "What failed is not sent again. Correct the bundle or its table, or add --retry."


def render_plan(console: PlainConsole, plan: FleetPlan) -> None:
    _render_groups(console, plan.unsettled)
    if any(each.action == Action.FAILED for each in plan.unsettled):
        console.say(_RETRY)
    render_changes(console, plan)


def render_dry_run(console: PlainConsole, deployment: Deployment) -> None:
    assert deployment.plan is not None
    render_notes(console, deployment.notes)
    render_plan(console, deployment.plan)
    console.say("This was a dry run, so nothing was sent.")


def render_changes(console: PlainConsole, plan: FleetPlan) -> None:
    _render_groups(console, plan.changes)
    for order in plan.orders:
        console.say(_describe_order(order), style=None if order.version else "red")
    for comparison in plan.comparisons:
        console.say(str(comparison), style="yellow" if comparison.not_compared else None)
    render_notes(console, plan.notes)
    if not plan.would_change:
        behind = len({each.device for each in plan.unsettled})
        but = f", but the file does not match on {counted(behind, 'device')}" if behind else ""
        console.say(f"Nothing to change{but}.", style="bold yellow" if behind else "bold")
        return
    devices = counted(len({each.device for each in plan.changes}), "device")
    total = _size(plan.changes) if plan.bytes_to_send else "nothing"
    console.say(f"To change: {devices}. To send: {total}.", style="bold")


def render_applied(console: PlainConsole, applied: Applied) -> None:
    for table in applied.tables:
        _render_table(console, table)
    for each in applied.pruned:
        _render_outcomes(console, _name(each.model, each.shadow), each.devices)
    render_notes(console, applied.notes)
    if applied.unpublished:
        console.say(f"Devices that join later may miss this. {applied.unpublished}", style="red")
    if any(each.refused for each in applied.tables):
        console.say(_RETRY)


def _render_table(console: PlainConsole, table: AppliedTable) -> None:
    subject = f"{_name(table.model, table.shadow)} {table.version}"
    devices, place = table.devices, f"Table {table.table}"
    if table.unchanged:
        console.say(f"{place}: {subject} is on {counted(table.unchanged, 'device')} already.")
    render_warnings(console, devices, "the agent is too old.", lambda each: each.old_agent)
    render_warnings(
        console, devices, "the accelerator is NOT used.", lambda it: it.accelerator_unused
    )
    render_warnings(
        console, devices, "data came through the broker.", lambda it: it.blob_store_unused
    )
    _render_outcomes(console, f"'{table.model}' {table.version}", devices)
    if (rollout := table.rollout) is not None:
        ending = {
            "passed": "passed.",
            "stopped": f"was STOPPED, and its devices were rolled back. {rollout.reason}",
            "unfinished": f"is UNFINISHED: {rollout.reason}. Repeat the command to go on.",
        }[rollout.state]
        style = None if rollout.state == "passed" else "red"
        console.say(f"{place}: the rollout of {subject} {ending}", style=style)
        if answers := rollout.live_answers:
            console.say(str(answers), style="yellow" if answers.notes else None)
    active = table.unchanged + sum(each.state in EntryState.INSTALLED for each in devices)
    if table.error:
        console.say(f"{place}: {subject} was not deployed. {table.error}", style="bold red")
    elif active < table.min_active and (rollout is None or rollout.state == "passed"):
        console.say(
            f"{place}: {subject} is on {counted(active, 'device')}, and must be on "
            f"{table.min_active} (`min-active`).",
            style="red",
        )


def _render_outcomes(console: PlainConsole, subject: str, devices: Sequence[DeviceOutcome]) -> None:
    if len(devices) > LISTED_DEVICES:
        render_summary(console, subject, devices)
        return
    for device in devices:
        render_outcome(console, subject, device)


def _render_groups(console: PlainConsole, changes: Iterable[DeviceChange]) -> None:
    """Print one line for all the devices on which the same thing happens."""
    groups: dict[object, list[DeviceChange]] = defaultdict(list)
    for it in changes:
        running = it.running if it.action == Action.UPDATE else None
        kind = (it.action, running, it.in_waves, without_numbers(it.reason))
        groups[it.model, it.shadow, it.version, kind].append(it)
    for group in groups.values():
        console.say(_describe(group), style=_STYLES.get(group[0].action))


def _describe(group: Sequence[DeviceChange]) -> str:
    first, where = group[0], some_of([each.device for each in group])
    if offline := sum(not each.online for each in group):
        where += " (offline)" if offline == len(group) else f" ({offline:,} offline)"
    name = _name(first.model, first.shadow)
    text = _SENTENCES[first.action].format(
        name=name,
        what=f"{name} {first.version}" if first.version else f"the removal of {name}",
        running=first.running or "nothing",
        version=first.version,
        where=where + ", in waves" * first.in_waves,
    )
    size = f": {_size(group)}" if any(each.bytes_to_send for each in group) else ""
    return f"{text}{size}. {first.reason or ''}".rstrip()


def _describe_order(order: OrderChange) -> str:
    tags = ", ".join(f"{key}={value}" for key, value in order.tags.items())
    who = " ".join(filter(None, ("new", order.target, "devices", tags and f"with {tags}")))
    name = _name(order.model, order.shadow)
    if order.version is None:
        return f"Remove the standing order that gives {name} to {who}."
    return f"Give {name} {order.version} to {who}."


def _size(changes: Sequence[DeviceChange]) -> str:
    size = format_size(sum(each.bytes_to_send for each in changes))
    return f"at most {size}" if any(each.at_most for each in changes) else size


def _name(model: str, shadow: bool) -> str:
    return "the shadow of " * shadow + f"'{model}'"
