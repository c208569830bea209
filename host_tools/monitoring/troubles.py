"""What needs attention on a device, and why. `status` and the dashboard both show it. No I/O."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import Enum
from typing import NamedTuple

from host_tools.monitoring.agents import UpgradeStatus
from host_tools.monitoring.drift_verdicts import drift_warning
from host_tools.monitoring.model_status import STOPPED, ModelStatus
from host_tools.monitoring.shadows import ShadowStatus
from host_tools.monitoring.status import DeviceStatus
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.states import EntryState, Health
from sdk.base.text import format_size
from sdk.limits import LOW_DISK_BYTES
from sdk.store.damage import shown_state
from sdk.store.race_results import RaceVerdict

_LONG_PENDING_MINUTES = 30
_LONG_PENDING = f"It has been pending for over {_LONG_PENDING_MINUTES} minutes."
# Agents of every release report a model's problem as text, which has these words.
ROLLED_BACK = " was rolled back to "
RACE_OUTDATED = " changed since its race."


class Kind(Enum):
    """The kinds of trouble, the gravest first. Each value is a heading."""

    DAMAGED = "Damaged"
    FAILING = "Failing"
    STOPPED = "Rollout stopped"
    REJECTED = "Rejected"
    ROLLED_BACK = "Rolled back"
    UPGRADE_FAILED = "Upgrade failed"
    DUPLICATE_IDENTITY = "Cloned identity"
    UNREACHABLE = "Not answering"
    OFFLINE = "Offline"
    # The kinds from here on are warnings: the device answers, and nothing has failed.
    DEMOTED = "Demoted"
    RACE_OUTDATED = "Needs a new race"
    CALLS = "Calls in trouble"
    DRIFT = "Drifted"
    STUCK = "Still pending"
    APP_BEHIND = "App on another version"
    LOW_DISK = "Low disk"
    SHADOW = "Shadow in trouble"
    HOME_BEHIND = "Keys out of date"
    THROTTLED = "Throttled"
    ACCELERATOR_UNUSED = "Accelerator unused"
    CAPTURE = "Inputs not kept"
    BLOB_STORE_UNUSED = "Blob store unused"
    # Work that is under way, which needs no attention.
    PENDING = "Pending"

    @property
    def rank(self) -> int:
        return list(Kind).index(self)

    @property
    def is_failure(self) -> bool:
        return self.rank <= Kind.OFFLINE.rank


class Trouble(NamedTuple):
    kind: Kind
    # The model that it concerns, or None for the whole device.
    model: str | None
    text: str

    @property
    def group(self) -> tuple[str, str | None, str]:
        """The same for troubles that differ only in their measurements. Versions must be equal."""
        words = re.sub(r"(\b[0-9a-f]{8}\b)|[\d.,]+(?: ?[kKMG]?i?B\b)?", r"\1", self.text)
        return self.kind.name, self.model, words


def troubles(device: DeviceStatus) -> Iterator[Trouble]:
    yield from (Trouble(kind, None, text) for kind, text in _of_device(device))
    for model in device.models:
        yield from (Trouble(kind, model.model, text) for kind, text in _of_model(model))
        for each in model.served:
            yield from (Trouble(kind, each.model, text) for kind, text in _of_calls(each))


def _of_device(device: DeviceStatus) -> Iterator[tuple[Kind, str]]:
    if device.unreachable:
        yield Kind.UNREACHABLE, device.unreachable
    elif not device.online and device.name != LOCAL_DEVICE:
        lead = "The agent is not connected" if device.agent else "The agent has never reported"
        yield Kind.OFFLINE, f"{lead}. Check the device's power and its link."
    if (upgrade := device.upgrade) and upgrade.has_failed:
        yield Kind.UPGRADE_FAILED, str(upgrade)
    elif upgrade:
        yield _pending(upgrade, str(upgrade))
    if device.home_behind:
        yield Kind.HOME_BEHIND, device.home_behind
    if device.duplicate_identity:
        text = "Two devices use this identity: see docs/how-to/clone-an-image.md."
        yield Kind.DUPLICATE_IDENTITY, text
    if device.capture_fault:
        yield Kind.CAPTURE, f"Inputs are not being kept. {device.capture_fault}"
    if device.sensors and device.sensors.throttled:
        yield Kind.THROTTLED, "It is throttled: heat or a weak supply is holding its clocks down."
    if device.free_disk is not None and device.free_disk < LOW_DISK_BYTES:
        free = format_size(device.free_disk)
        yield Kind.LOW_DISK, f"Only {free} of its disk is free. Free some space."


def _of_model(model: ModelStatus) -> Iterator[tuple[Kind, str]]:
    if model.left_behind:
        yield Kind.APP_BEHIND, _left_behind_warning(model)
    if model.state == EntryState.PENDING:
        kind, text = _pending(model, model.reason or "")
        if text:
            yield kind, text
    elif model.reason:
        yield _kind_of_reason(model), model.reason
    if model.problem:
        yield _kind_of_problem(model, model.problem), model.problem
    if model.blob_store_unused:
        yield Kind.BLOB_STORE_UNUSED, f"Fetched through the broker: {model.blob_store_unused}"
    if model.shadow:
        yield from _of_shadow(model.shadow)


def _pending(work: ModelStatus | ShadowStatus | UpgradeStatus, text: str) -> tuple[Kind, str]:
    waited = (datetime.now(UTC) - work.given_at).total_seconds() if work.given_at else 0
    if waited > 60 * _LONG_PENDING_MINUTES:
        return Kind.STUCK, f"{text.rstrip('.')}. {_LONG_PENDING}".lstrip(". ")
    return Kind.STUCK if work.blocked else Kind.PENDING, text


def _kind_of_reason(model: ModelStatus) -> Kind:
    if str(model.reason).startswith(STOPPED):
        return Kind.STOPPED
    return Kind.ROLLED_BACK if model.state == EntryState.ROLLED_BACK else Kind.REJECTED


def _kind_of_problem(model: ModelStatus, problem: str) -> Kind:
    """A problem that is not known to be milder counts as damage."""
    if shown_state(EntryState.ACTIVE, problem) == EntryState.DAMAGED:
        return Kind.DAMAGED
    if model.figures and model.figures.health == Health.FAILING:
        return Kind.FAILING
    if RACE_OUTDATED in problem:
        return Kind.RACE_OUTDATED
    if ROLLED_BACK in problem:
        return Kind.ROLLED_BACK
    # A demotion is told after any other problem, so it is the only one if it comes first.
    candidates = (each for served in model.served for each in served.candidates)
    demoted = (f"{each.variant} " for each in candidates if each.verdict == RaceVerdict.DEMOTED)
    return Kind.DEMOTED if problem.startswith(tuple(demoted)) else Kind.DAMAGED


def _of_shadow(shadow: ShadowStatus) -> Iterator[tuple[Kind, str]]:
    if shadow.reason:
        text = f"The last shadow is {shadow.state}. {shadow.reason}"
        yield _pending(shadow, text) if shadow.state == EntryState.PENDING else (Kind.SHADOW, text)
    if shadow.faults:
        yield Kind.SHADOW, f"The shadow {shadow.version} has failed on live calls."


def _of_calls(model: ModelStatus) -> Iterator[tuple[Kind, str]]:
    if model.accelerator_unused:
        yield Kind.ACCELERATOR_UNUSED, f"The accelerator is not used: {model.accelerator_unused}"
    if model.figures:
        yield from ((Kind.CALLS, text) for text in model.figures.warnings())
    if model.drift and (text := drift_warning(model.model, model.drift)):
        yield Kind.DRIFT, text


def _left_behind_warning(model: ModelStatus) -> str:
    return (
        f"An app still runs {' and '.join(model.left_behind)}, and not {model.version}. An app "
        "stays on its version if the interface has changed, if it cannot load the new one, or if "
        "it asked to. Its log says which. Restart the app, or have it load the model again."
    )
