"""Finds what a deployment replaces, and refuses to replace another model of the same name."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.history import ModelOrigin, open_history
from host_tools.fleet.home import Fleet
from sdk.base.formats import is_digest
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.bundle.release import Release
from sdk.errors import InputError


@dataclass(frozen=True)
class Replaced:
    model: str
    # The first eight digits of the version.
    version: str
    devices: tuple[str, ...]
    # The folder of the model's file, if this host built or deployed that version.
    folder: Path | None

    def __str__(self) -> str:
        return f"'{self.model}' {self.version}" + (f" (from {self.folder})" if self.folder else "")


def note_origin(fleet: Fleet, version: str, model: object, *, named: bool) -> None:
    with open_history(fleet) as history:
        history.keep_origin(version, ModelOrigin(_folder_of(model), named))


def note_bundle_origin(fleet: Fleet, version: str, bundle: Path, *, built_as: str) -> None:
    """Record a bundle's origin: its model's folder if it was built here, else its own folder."""
    with open_history(fleet) as history:
        for origin in history.origins(built_as)[::-1] or [ModelOrigin(_folder_of(bundle), False)]:
            history.keep_origin(version, origin)


def check_replacement(
    session: Session, peers: Mapping[str, Peer], name: str, version: str, *, named: bool
) -> tuple[Replaced, ...]:
    """Return the versions that `version` will replace, the most widespread first.

    Unless the user has `named` the model, it may not replace one that came from another folder and
    has another graph.
    """
    holders = defaultdict(list)
    for device, peer in peers.items():
        if (current := _current_version(peer, name)) and current != version and is_digest(current):
            holders[current].append(device)
    store, new = session.version_store, session.history.origins(version)
    named = named or any(origin.named for origin in new[:1])
    found = []
    for current, devices in sorted(holders.items(), key=lambda item: -len(item[1])):
        folders = [origin.folder for origin in session.history.origins(current)]
        replaced = Replaced(name, short(current), tuple(devices), next(iter(folders), None))
        is_from_elsewhere = folders and not any(origin.folder in folders for origin in new)
        is_in_doubt = is_from_elsewhere and not named and store.has(current)
        if is_in_doubt and _graphs(store.release(current)) != _graphs(store.release(version)):
            raise InputError(
                f"'{devices[0]}' has {replaced}. This model has another folder and another graph, "
                "so nothing was changed. To keep both, give this one its own --name. To replace "
                f"that one, give --name {name}."
            )
        found.append(replaced)
    return tuple(found)


def _graphs(release: Release) -> set[str]:
    return {each.manifest.architecture for each in release.members.values()}


def _current_version(peer: Peer, name: str) -> str | None:
    """The version that the device runs, or will run once it has caught up."""
    known, report = peer.entries.get(name), peer.model(name)
    if known and (
        not report or report.sequence < known.entry.sequence or report.state == EntryState.PENDING
    ):
        return known.entry.version
    return report.active.version if report and report.active else None


def _folder_of(model: object) -> Path:
    """Return the folder of the model's file, or the working folder for a model in memory."""
    name = model if isinstance(model, str | os.PathLike) else getattr(model, "name", None)
    return (Path(name).parent if isinstance(name, str | os.PathLike) else Path()).resolve()
