"""Gives devices that are new, or newly tagged, what their target and tags were given."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from host_tools.connection.session import Session
from host_tools.deployment.delivery import DeviceOutcome, follow, leave
from host_tools.deployment.old_agents import refuse_old_agents
from host_tools.deployment.upload import Uploader, hub_for
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import standing_entries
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


class InitialDeployment(NamedTuple):
    models: tuple[GivenModel, ...] = ()
    notes: tuple[str, ...] = ()


class Due:
    """What the standing orders hold for an added `device`, which `was` enrolled or is new."""

    def __init__(self, fleet: Fleet, device: Device, was: Device | None) -> None:
        orders = read_orders(fleet)
        self.entries = standing_entries(orders, device)
        before = standing_entries(orders, was) if was else []
        self._name = device.name
        self._changed = [each.model for each in self.entries if each not in before]

    def give(self, session: Session, progress: Progress, *, stay: bool) -> InitialDeployment:
        """A mere upgrade changes no model that the device has, or was told to remove."""
        peer = session.peers[self._name]
        entries = [
            each
            for each in self.entries
            if each.model in self._changed
            or not (each.model in peer.entries or peer.model(each.model))
        ]
        return welcome(session, {self._name: entries}, progress, stay=stay)

    def missed(self) -> InitialDeployment:
        """For when the device cannot be told."""
        note = (
            f"It was not given what its target and tags were: {', '.join(self._changed)}. Deploy "
            f"that with --device {self._name}."
        )
        return InitialDeployment(notes=(note,) if self._changed else ())


def welcome(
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
    manifest_of = cache(session.version_store.manifest)
    for name, its_entries in due.items():
        for entry in its_entries:
            version = entry.version or ""
            try:
                if session.version_store.has(version):
                    refuse_old_agents([session.peers[name]], manifest_of(version), entry.require)
            except InputError as error:
                notes.append(f"'{entry.model}': {error}")
            else:
                wanted.setdefault((entry.model, version), {})[name] = entry
    with hub_for(session.fleet, [session.peers[name].device for name in due if due[name]]) as hub:
        for (model, version), entries in wanted.items():
            held, versions = session.version_store.has(version), dict.fromkeys(entries, version)
            supply = Uploader(session, hub, model, versions, progress, deltas=held)
            try:
                supply.stock()  # The hub or the store may be newer than the deployment.
            except EdgeError as error:
                notes.append(str(error))
            notes += supply.notes
            sent = {name: supply.give(name, entry) for name, entry in entries.items()}
            outcomes[model, version] = leave(session, sent, timeout)
            if supply.outlasts_us or (held and stay):
                served[model, version] = sent
            else:
                notes.append(
                    f"No hub or blob store serves '{model}' {short(version)} to the device. Deploy "
                    "it again while that is online."
                )
        once_given()
        deadline = time.monotonic() + timeout
        for key, sent in served.items() if stay else ():
            outcomes[key] = follow(session, sent, len(sent), deadline, progress, insist=True)
    models = (GivenModel(model, short(to), tuple(its)) for (model, to), its in outcomes.items())
    return InitialDeployment(tuple(models), tuple(notes))
