"""`device tag`: changes a device's tags, and gives it what the standing orders have for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from host_tools.artifacts.blob_store import uses_fleet_broker
from host_tools.connection.routes import connect
from host_tools.enrolment.initial_deployment import DueModels, GivenModel, InitialDeployment
from host_tools.enrolment.offers import check_tags
from host_tools.enrolment.register import EnrolledDevice, summary
from host_tools.fleet.devices import find_device, register
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import standing_entries
from host_tools.fleet.sync import refresh, share, sync
from sdk.base.formats import model_of
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.errors import InputError


@dataclass(frozen=True)
class Tagging:
    # With its new tags.
    device: EnrolledDevice
    previous_tags: Mapping[str, str]
    # The models that it gets because they were deployed to its new tags.
    models: tuple[GivenModel, ...]
    # The models that only its old tags gave it. It keeps them.
    kept: tuple[str, ...]
    # Why the broker has not yet been told of the new tags.
    unpublished: str | None
    notes: tuple[str, ...]

    @property
    def succeeded(self) -> bool:
        """Whether other hosts know the tags, and the device has refused none of its models."""
        states = {device.state for each in self.models for device in each.devices}
        return not self.unpublished and states <= {EntryState.PENDING, *EntryState.INSTALLED}


def tag_device(
    name: str, tags: Mapping[str, str], *, progress: Progress = ignore_progress
) -> Tagging:
    """Set tags on the device `name`, and remove those whose value is empty. Its other tags stay.

    The device gets the latest deployment of each model that matches its new tags. It keeps the
    models of its old tags until you remove them.
    """
    if name == LOCAL_DEVICE:
        raise InputError("'local' is this computer, which has no tags. Name an enrolled device.")
    fleet = Fleet.open()
    fleet.require_owner("Tagging a device")
    was = find_device(fleet, name)
    # Only the broker has the standing orders that other hosts have signed.
    (sync if uses_fleet_broker(was) else refresh)(fleet)
    merged = {**was.tags, **check_tags(tags)}
    device = replace(was, tags=check_tags({key: it for key, it in merged.items() if it}))
    due, given, faults = DueModels(fleet, device, was), InitialDeployment(), list[str | None]()

    def save() -> None:
        if device != was:
            register(fleet, device)
        faults.append(share(fleet) if uses_fleet_broker(device) else None)

    if due.entries:
        with connect(fleet, [device], progress) as session:
            peer = session.peers[name]
            if peer.online or (uses_fleet_broker(device) and not peer.unreachable):
                # The entries go first, so that repeating an interrupted command finishes it.
                given = due.give(session, progress, stay=peer.online, once_given=save)
            else:
                given = due.missed()
    if not faults:
        save()
    before = {model_of(each.model) for each in standing_entries(read_orders(fleet), was)}
    kept = sorted(before - {model_of(each.model) for each in due.entries})
    absent = [
        f"It had no tag {key!r}." for key, it in tags.items() if not it and key not in was.tags
    ]
    notes = (*absent, *given.notes)
    return Tagging(summary(fleet, device), was.tags, given.models, tuple(kept), faults[0], notes)
