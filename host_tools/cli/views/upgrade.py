"""Prints what `edge device upgrade` did."""

from collections import defaultdict

from host_tools.cli.output import PlainConsole, some_of
from host_tools.deployment.rollout.controller import Rollout
from host_tools.upgrade.cancelling import CancelledUpgrades
from host_tools.upgrade.upgrading import CURRENT, NEWER, REFUSED, AgentUpgrade, UpgradedDevice
from sdk.base.states import EntryState
from sdk.base.text import format_size

_SHOWN_GROUPS = 12
_UNCONFIRMED = "no answer yet. The cancellation waits for the next connection."
# What each state is called, and its style. The order is that of the lines.
_STATES = {
    EntryState.ROLLED_BACK: ("the new agent FAILED, and the old one is back", "bold red"),
    EntryState.REJECTED: ("the upgrade was rejected", "bold red"),
    REFUSED: ("not upgraded", "bold red"),
    EntryState.SUPERSEDED: ("not upgraded", "bold red"),
    EntryState.ACTIVE: ("upgraded", "bold green"),
    CURRENT: ("up to date", None),
    EntryState.PENDING: ("pending", "yellow"),
    NEWER: ("left alone", "yellow"),
    EntryState.HELD_BACK: ("held back", "dim"),
}


def render_upgrade(console: PlainConsole, upgrade: AgentUpgrade) -> None:
    console.line_of(f"Agent {upgrade.agent}, build {upgrade.build}:", style="bold")
    groups: dict[tuple[str, str], list[UpgradedDevice]] = defaultdict(list)
    for device in upgrade.devices:
        reason = (device.reason or "").replace(f" {device.name}`", " NAME`")
        groups[device.state, reason].append(device)
    places = {state: place for place, state in enumerate(_STATES)}
    ordered = sorted(groups, key=lambda group: (places.get(group[0], 0), -len(groups[group])))
    for state, reason in ordered[:_SHOWN_GROUPS]:
        devices, (words, style) = groups[state, reason], _STATES.get(state, (state, "bold red"))
        reason = reason if len(devices) > 1 else devices[0].reason or ""
        if state == EntryState.ACTIVE:
            words += f" with {format_size(sum(each.bytes_received for each in devices))}"
        names = some_of([each.name for each in devices])
        console.say(f"{names}: {words}. {reason}".strip(), style=style)
    if rest := sum(len(groups[each]) for each in ordered[_SHOWN_GROUPS:]):
        console.say(f"{rest:,} more have other outcomes. Add --json to list every device.")
    if upgrade.rollout is not None:
        _render_rollout(console, upgrade, upgrade.rollout)
    for note in upgrade.notes:
        console.say(note, style="yellow")


def render_cancelled(console: PlainConsole, cancelled: CancelledUpgrades) -> None:
    names = defaultdict(list)
    for device in cancelled.devices:
        words = f"cancelled, and agent {device.agent} runs."
        names[words if device.confirmed else _UNCONFIRMED].append(device.name)
    for words in sorted(names):
        console.say(f"{some_of(names[words])}: {words}")
    if not names:
        console.say("No upgrade is pending.")


def _render_rollout(console: PlainConsole, upgrade: AgentUpgrade, rollout: Rollout) -> None:
    subject = "The resumed rollout" if rollout.resumed else "The rollout"
    if len(rollout.waves) > 1:
        console.say(f"Devices in each wave: {', '.join(map(str, rollout.waves))}.")
    if rollout.state == "stopped":
        console.say(
            f"{subject} was STOPPED. {rollout.reason} Repeating the command tries again, and "
            "--max-failures lets it go on past devices that fail.",
            "red",
        )
    elif rollout.state == "unfinished":
        console.say(
            f"{subject} is UNFINISHED: {rollout.reason}. Repeat the command to go on.", "red"
        )
    elif any(each.state == EntryState.PENDING for each in upgrade.devices):
        console.say(
            "Pending devices upgrade by themselves. `edge status` shows their progress."
            if upgrade.served_later
            else "No hub or blob store serves the pending devices. Repeat this command for them."
        )
