"""The warnings that `status` and the dashboard give about a device. No I/O."""

from collections.abc import Iterator

from host_tools.monitoring.drift_verdicts import drift_warning
from host_tools.monitoring.model_status import ModelStatus
from host_tools.monitoring.shadows import ShadowStatus
from host_tools.monitoring.status import DeviceStatus
from sdk.base.text import format_size
from sdk.limits import LOW_DISK_BYTES


def shadow_warning(shadow: ShadowStatus) -> str:
    return f"The last shadow is {shadow.state}. {shadow.reason}"


def _left_behind_warning(model: ModelStatus) -> str:
    return (
        f"An app still runs {' and '.join(model.left_behind)}, and not {model.version}. An app "
        "stays on its version if the interface has changed, if it cannot load the new one, or if "
        "it asked to. Its log says which. Restart the app, or have it load the model again."
    )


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
    if device.free_disk is not None and device.free_disk < LOW_DISK_BYTES:
        yield None, f"Only {format_size(device.free_disk)} of its disk is free. Free some space."
    for model in device.models:
        if model.left_behind:
            yield model.model, _left_behind_warning(model)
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
