"""`drift`: how the devices' recent calls compare with the samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from host_tools.monitoring.drift_verdicts import DriftVerdict
from host_tools.monitoring.status import DeviceStatus, status
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import suggest
from sdk.errors import InputError


@dataclass(frozen=True)
class ModelDrift(DriftVerdict):
    # The model, or a member of a release such as "ocr/rec".
    model: str = ""
    version: str | None = None


@dataclass(frozen=True)
class DeviceDrift:
    name: str
    # True if any of `models` has drifted. False may also mean that there is no verdict.
    drifted: bool
    online: bool
    # Why the device could not be asked, if that is known.
    unreachable: str | None
    # If the device is offline, the verdicts are those that it had last reported by this time.
    last_seen: datetime | None
    # One for a single model, or one for each member of a release.
    models: tuple[ModelDrift, ...]


@dataclass(frozen=True)
class FleetDrift:
    model: str
    # The devices that have the model.
    devices: tuple[DeviceDrift, ...]


def drift(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    progress: Progress = ignore_progress,
) -> FleetDrift:
    """Report how each device's recent calls of a model differ from its samples.

    `name` is a model, a release, or a member such as "ocr/rec". A device that is online is asked
    now. For one that is offline, the result holds its last report.
    """
    asked = status(target=target, devices=devices, tags=tags, progress=progress).devices
    found = [each for device in asked if (each := _device_drift(device, name)).models]
    if not found:
        models = (model for device in asked for model in device.models)
        known = sorted({each.model for model in models for each in (model, *model.members)})
        nobody = "None of the chosen devices" if target or devices or tags else "No device"
        advice = suggest(name, known) if known else "Start with `edge deploy MODEL --samples DIR`."
        raise InputError(f"{nobody} has {name!r}. {advice}")
    return FleetDrift(name, tuple(found))


def _device_drift(device: DeviceStatus, name: str) -> DeviceDrift:
    models = tuple(
        ModelDrift(**vars(each.drift), model=each.model, version=each.version)
        for model in device.models
        for each in model.served
        if name in (model.model, each.model) and each.drift
    )
    drifted = any(each.drifted for each in models)
    return DeviceDrift(
        device.name, drifted, device.online, device.unreachable, device.last_seen, models
    )
