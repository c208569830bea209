"""Applies the standing orders to devices that are new, or whose tags have changed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import DeviceOutcome, follow, wait_until_published
from host_tools.deployment.old_agents import refuse_old_agents
from host_tools.deployment.upload import Uploader, hub_for
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import standing_entries
from sdk.base.formats import is_shadow, model_of
from sdk.base.progress import Progress
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, InputError
from sdk.protocol.messages import Entry

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class GivenModel:
    model: str
    version: str
    devices: tuple[DeviceOutcome, ...]
    # True if the version was given as the model's shadow, so that no app gets it.
    shadow: bool = False


class InitialDeployment(NamedTuple):
    models: tuple[GivenModel, ...] = ()
    notes: tuple[str, ...] = ()


class DueModels:
    """The models that standing orders give `device`. `was` is its earlier record, if it has one."""

    def __init__(self, fleet: Fleet, device: Device, was: Device | None) -> None:
        orders = read_orders(fleet)
        self.entries = standing_entries(orders, device)
        before = standing_entries(orders, was) if was else []
        self._name = device.name
        self._changed = [each.model for each in self.entries if each not in before]

    def give(
        self,
        session: Session,
        progress: Progress,
        *,
        stay: bool,
        once_given: Callable[[], None] = lambda: None,
    ) -> InitialDeployment:
        """Deploy the models. An upgrade alone changes none that the device has or removed."""
        peer = session.peers[self._name]
        entries = [
            each
            for each in self.entries
            if each.model in self._changed
            or not (each.model in peer.entries or peer.model(each.model))
        ]
        return deploy_due_models(
            session, {self._name: entries}, progress, stay=stay, once_given=once_given
        )

    def missed(self) -> InitialDeployment:
        """Return the result to report if the entries cannot be published."""
        note = (
            "The device did not get the models that were deployed to its target and tags: "
            f"{', '.join(self._changed)}. Deploy them with --device {self._name}."
        )
        return InitialDeployment(notes=(note,) if self._changed else ())


def deploy_due_models(
    session: Session,
    due: Mapping[str, Sequence[Entry]],
    progress: Progress,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    stay: bool = True,
    once_given: Callable[[], None] = lambda: None,
) -> InitialDeployment:
    """Publish each device's `due` entries and, with `stay`, follow them for up to `timeout`."""
    wanted: dict[tuple[str, str], dict[str, Entry]] = {}
    outcomes, served, notes = {}, {}, []
    release_of = cache(session.version_store.release)
    for name, device_entries in due.items():
        for entry in device_entries:
            version = entry.version or ""
            try:
                if session.version_store.has(version):
                    peers, shadow = [session.peers[name]], is_shadow(entry.model)
                    refuse_old_agents(peers, release_of(version), entry.require, shadow=shadow)
            except InputError as error:
                notes.append(f"'{model_of(entry.model)}': {error}")
            else:
                wanted.setdefault((entry.model, version), {})[name] = entry
    with hub_for(session.fleet, [session.peers[name].device for name in due if due[name]]) as hub:
        # In this order, a model comes before its shadow, which its entry would otherwise end.
        for (model, version), entries in sorted(wanted.items()):
            is_stored, versions = (
                session.version_store.has(version),
                dict.fromkeys(entries, version),
            )
            uploader = Uploader(session, hub, model, versions, progress, deltas=is_stored)
            try:
                uploader.upload()  # The hub or the store may be newer than the deployment.
            except EdgeError as error:
                notes.append(str(error))
            notes += uploader.notes
            sent = {name: uploader.give(name, entry) for name, entry in entries.items()}
            outcomes[model, version] = wait_until_published(session, sent, timeout)
            if uploader.served_later or (is_stored and stay):
                served[model, version] = sent
            else:
                notes.append(
                    f"No hub or blob store serves '{model_of(model)}' {short(version)} to the "
                    "device. Deploy it again while the device is online."
                )
        once_given()
        deadline = time.monotonic() + timeout
        for key, sent in served.items() if stay else ():
            outcomes[key] = follow(session, sent, len(sent), deadline, progress, insist=True)
    models = (
        GivenModel(model_of(name), short(to), tuple(devices), is_shadow(name))
        for (name, to), devices in outcomes.items()
    )
    return InitialDeployment(tuple(models), tuple(notes))
