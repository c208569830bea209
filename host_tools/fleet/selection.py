"""Selects the devices that `--device`, `--target` and `--tag` stand for."""

from collections.abc import Callable, Mapping, Sequence

from host_tools.fleet.devices import Device, all_devices, find_device, read_device
from host_tools.fleet.home import Fleet
from host_tools.fleet.local_device import local_device
from host_tools.fleet.sync import refresh
from sdk.base.paths import LOCAL_DEVICE
from sdk.errors import InputError
from sdk.hardware.targets import find_target

# Takes a question, and returns whether to go ahead.
Confirm = Callable[[str], bool]


def select_devices(
    fleet: Fleet,
    names: Sequence[str],
    target: str | None,
    tags: Mapping[str, str],
    *,
    or_none: bool = False,
) -> list[Device]:
    """The named devices, or else all that are of `target` and have the `tags`."""
    if isinstance(names, str):
        raise InputError(f"Give the devices as a list, such as [{names!r}].")
    if target is not None:
        find_target(target)
    if names and tags:
        raise InputError("--device names the devices, so --tag would be ignored. Give only one.")
    if target == LOCAL_DEVICE and not (names or tags):
        names = [LOCAL_DEVICE]
    if not names or any(_needs_broker(fleet, name) for name in names):
        refresh(fleet)
    if names:
        return [
            local_device(fleet) if name == LOCAL_DEVICE else find_device(fleet, name)
            for name in dict.fromkeys(names)
        ]
    chosen = [
        device
        for device in all_devices(fleet)
        if target in (None, device.target) and tags.items() <= device.tags.items()
    ]
    if not chosen and (target or tags) and not or_none:
        kind = f"{target} device" if target else "device"
        tagged = " with " + ", ".join(f"{k}={v}" for k, v in tags.items()) if tags else ""
        if not fleet.is_owner:
            raise InputError(
                f"The broker lists no {kind}{tagged}. If it has lost its state, `edge hub` or "
                "any command of the fleet's owner restores it."
            )
        raise InputError(
            f"No {kind}{tagged} is enrolled. `edge device list` shows the targets and tags. "
            "Enrol a device with `edge device add NAME --ssh USER@HOST`, or try it on this "
            "computer with `--device local`."
        )
    return chosen


def _needs_broker(fleet: Fleet, name: str) -> bool:
    if name == LOCAL_DEVICE:
        return False
    device = read_device(fleet, name)
    return device is None or device.tunnel_port is None


def confirm_many(
    action: str,
    devices: Sequence[Device],
    confirm: Confirm | bool,
    naming: str = "name them with --device",
) -> None:
    """Require confirmation before acting on more than one device."""
    if len(devices) < 2 or confirm is True:
        return
    names = ", ".join(device.name for device in devices[:5]) + ", ..." * (len(devices) > 5)
    question = f"{action} {len(devices)} devices ({names})?"
    if confirm is False:
        raise InputError(f"{question} Add --yes to go ahead, or {naming}.")
    if not confirm(question):
        raise InputError("Not confirmed, so nothing was changed.")
