"""Words for the devices' agents."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from host_tools.cli.output import PlainConsole, some_of
from host_tools.monitoring.status import DeviceStatus
from sdk.base.paths import LOCAL_DEVICE

if TYPE_CHECKING:  # `edge status` starts faster without it.
    from host_tools.enrolment.register import EnrolledDevice
from sdk.base.states import EntryState

_UNFINISHED = {EntryState.PENDING: "pending", EntryState.HELD_BACK: "held back"}


def describe_agent(device: "EnrolledDevice | DeviceStatus") -> str:
    words = [device.agent or "unknown", *["behind"] * device.agent_behind]
    words += ["another build"] * device.other_build
    if device.upgrade:
        words.append(f"upgrade {_UNFINISHED.get(device.upgrade.state, 'failed')}")
    return ", ".join(words)


def render_agents(console: PlainConsole, devices: Sequence[DeviceStatus]) -> None:
    names = defaultdict(list)
    for device in devices:
        if device.agent and device.name != LOCAL_DEVICE:
            names[describe_agent(device)].append(device.name)
    for agent in sorted(names):
        console.say(f"Agent {agent}: {some_of(names[agent])}")
    if any(each.agent_behind and not each.upgrade for each in devices):
        console.say(
            "To upgrade the agents that are behind this computer, run `edge device upgrade`."
        )
