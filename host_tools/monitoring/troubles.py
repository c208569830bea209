"""The warnings that `status` and the dashboard give about a device. No I/O."""

from collections.abc import Iterator

from host_tools.monitoring.drift_verdicts import drift_warning
from host_tools.monitoring.shadows import ShadowStatus
from host_tools.monitoring.status import DeviceStatus


def shadow_warning(shadow: ShadowStatus) -> str:
    return f"The last shadow is {shadow.state}. {shadow.reason}"


def troubles(device: DeviceStatus) -> Iterator[tuple[str | None, str]]:
    """Yield each warning about a device, with the model that it concerns or None."""
    if device.unreachable:
        yield None, device.unreachable
    if device.home_behind:
        yield None, device.home_behind
    if device.duplicate_identity:
        yield None, "Two devices use this identity: see docs/how-to/clone-an-image.md."
    if device.capture_fault:
        yield None, f"Inputs are not being kept. {device.capture_fault}"
    if device.sensors and device.sensors.throttled:
        yield None, "heat or a weak supply is holding its clocks down."
    for model in device.models:
        about = (
            model.reason,
            model.problem,
            model.blob_store_unused and f"Fetched through the broker: {model.blob_store_unused}",
        )
        yield from ((model.model, text) for text in about if text)
        if (shadow := model.shadow) and shadow.reason:
            yield model.model, shadow_warning(shadow)
        if shadow and shadow.faults:
            yield model.model, f"The shadow {shadow.version} has failed on live calls."
        for each in model.served:
            if each.accelerator_unused:
                yield each.model, f"The accelerator is not used: {each.accelerator_unused}"
            if each.figures:
                yield from ((each.model, text) for text in each.figures.warnings())
            if each.drift and (text := drift_warning(each.model, each.drift)):
                yield each.model, text
