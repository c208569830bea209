"""`device approve`: admits clones to the fleet, and applies the standing orders to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.routes import connect
from host_tools.enrolment.clones.discovery import Applicant, Discovered, discover_clones
from host_tools.enrolment.initial_deployment import (
    DEFAULT_TIMEOUT,
    GivenModel,
    InitialDeployment,
    deploy_due_models,
)
from host_tools.fleet.devices import Device, all_devices, register_all
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import standing_entries
from host_tools.fleet.sync import refresh, sync
from host_tools.hub.broker.authority import issue_certificate, manages_broker, publish_revocations
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.protocol import wire
from sdk.protocol.records import Admission, FleetDocument
from sdk.protocol.topics import Topics
from sdk.setup.options import check_timeout

DEFAULT_WAIT = 5.0


@dataclass(frozen=True)
class Approval:
    approved: tuple[Applicant, ...]
    waiting: tuple[Applicant, ...]
    models: tuple[GivenModel, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        """Whether every approved clone is running the models that it was given."""
        return all(
            each.state in EntryState.INSTALLED for model in self.models for each in model.devices
        )


def approve_devices(
    names: Sequence[str] = (),
    *,
    everyone: bool = False,
    wait: float = DEFAULT_WAIT,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = ignore_progress,
) -> Approval:
    """Let the named clones of an image join the fleet, or with `everyone` all that are waiting.

    With neither, the waiting clones are only listed. A clone must be online, and must answer within
    `wait` seconds of the clone before it. The function then waits up to `timeout` seconds for the
    approved clones to install their models.
    """
    _check(names, everyone, wait, timeout)
    fleet = Fleet.open()
    if names or everyone:
        fleet.require_owner("Approving a device")
    refresh(fleet)
    fleet.deploy_key()  # Raises for a watch key, which may not look for clones.
    progress("looking for devices that wait to join")
    answers = discover_clones(fleet, names, wait)
    enrolled = {each.name: each.key for each in all_devices(fleet)}
    # A clone that is enrolled with this key missed its admission, and gets it again. A clone with
    # another device's key is refused, because removing it would revoke that device's login too.
    holders = {key: name for name, key in enrolled.items()}
    answers = {
        name: each
        for name, each in answers.items()
        if (enrolled.get(name, each.key), holders.get(each.key, name)) == (each.key, name)
    }
    if silent := [name for name in names if name not in answers]:
        why = "is enrolled already." if silent[0] in enrolled else "does not answer."
        raise InputError(
            f"Nothing was approved: {silent[0]!r} {why} {suggest(silent[0], list(answers))} A "
            "device must be online, and its image's token not revoked."
        )
    chosen = [each for name, each in answers.items() if everyone or name in names]
    waiting = [each.applicant for name, each in answers.items() if not (everyone or name in names)]
    models, notes = _enrol(fleet, chosen, timeout, progress) if chosen else InitialDeployment()
    approved = tuple(each.applicant for each in chosen)
    return Approval(approved, tuple(waiting), models, notes)


def _check(names: Sequence[str], everyone: bool, wait: float, timeout: float) -> None:
    if isinstance(names, str):
        raise InputError(f"Give the devices as a list, such as [{names!r}].")
    if names and everyone:
        raise InputError("Give either names or --all.")
    if not 0 < wait <= 3600:
        raise InputError(f"--wait is {wait:g}. Give seconds, above 0 and up to 3600.")
    check_timeout(timeout)


def _enrol(
    fleet: Fleet, chosen: Sequence[Discovered], timeout: float, progress: Progress
) -> InitialDeployment:
    """Enrol the clones. They are admitted last, so that after an interruption they still wait."""
    devices = [
        Device(it.applicant.name, it.key, it.applicant.target, it.token.tags) for it in chosen
    ]
    register_all(fleet, devices)
    sync(fleet)
    orders = read_orders(fleet)
    due = {device.name: standing_entries(orders, device) for device in devices}
    if not any(due.values()):
        _admit(fleet, chosen)
        return InitialDeployment()
    with connect(fleet, devices, progress, greet=False) as session:
        admit = partial(_admit, fleet, chosen)
        return deploy_due_models(session, due, progress, timeout=timeout, once_given=admit)


def _admit(fleet: Fleet, chosen: Sequence[Discovered]) -> None:
    broker, root = fleet.settings.broker, fleet.root_key()
    assert broker is not None
    topics = Topics(broker.prefix, fleet.id)
    with BlockingLink(broker, fleet.id) as link:
        for applicant, key, token in chosen:
            certificate = issue_certificate(fleet, "device", key) if manages_broker(fleet) else None
            signed = wire.sign(Admission(key, certificate), root, fleet.id, applicant.name)
            topic = topics.admission(token.fingerprint, applicant.name)
            link.publish(
                topic, wire.encode(FleetDocument((*fleet.trust.chain, signed))), retain=True
            )
        link.catch_up()
    publish_revocations(fleet)  # A key that was once removed has just left that list.
