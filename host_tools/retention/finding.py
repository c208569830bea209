"""Finds a deployed version by its model's name or its first digits, and brings it to this host."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from host_tools.artifacts import blob_store
from host_tools.artifacts.restore import Download, PackedVersion
from host_tools.connection.timeline import open_timeline
from host_tools.fleet.home import Fleet
from host_tools.retention.inventory import (
    BLOBS,
    HUB,
    PLACE_NAMES,
    Inventory,
    Known,
    open_inventory,
)
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import suggest
from sdk.bundle.archive import write_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.bundle.release import Release
from sdk.bundle.seal import decode_seal
from sdk.errors import EdgeError, InputError, ModelNotFoundError, TrustError

_DIGITS = re.compile(r"[0-9a-f]{4,64}")
_MOST_NAMED = 5


class FoundVersion(NamedTuple):
    model: str
    release: Release
    # Holds each of the version's files, under its hash.
    folder: Path

    def write_bundle(self, path: Path) -> None:
        seal = decode_seal((self.folder / "seal.json").read_bytes(), str(self.folder))
        write_bundle(path, (self.folder / self.release.version).read_bytes(), seal, self.folder)


def check_digits(text: str) -> str:
    if not _DIGITS.fullmatch(digits := text.strip().lower()):
        raise InputError(
            f"{text[:80]!r} is not a version. Give at least its first four digits, as "
            "`edge versions NAME` shows them."
        )
    return digits


def find_version(text: str, progress: Progress = ignore_progress) -> FoundVersion:
    """Return the version that `text` names: NAME@VERSION, VERSION, or NAME for what devices run."""
    name, at, digits = text.partition("@")
    with open_inventory(Fleet.open(create=False), progress) as inventory:
        everything = known_versions(inventory, None, progress)
        named = [each for each in everything if each.model == name]
        if not named and not at and _DIGITS.fullmatch(name.lower()):
            found = pick(everything, name.lower(), None)
        elif not named:
            raise no_such_model(name, everything)
        else:
            found = pick(named, check_digits(digits), name) if at else _running(named, name)
        fetch(inventory, found, progress)
        store = inventory.session.version_store
        return FoundVersion(found.model, store.release(found.version), store.folder(found.version))


def known_versions(inventory: Inventory, model: str | None, progress: Progress) -> list[Known]:
    with open_timeline(inventory.fleet, progress) as timeline:
        return inventory.known(timeline.versions(model), model)


def no_such_model(name: str, everything: Sequence[Known]) -> ModelNotFoundError:
    names = sorted({each.model for each in everything})
    return ModelNotFoundError(f"No model {name!r} has been deployed. {suggest(name, names)}")


def pick(versions: Sequence[Known], digits: str, model: str | None) -> Known:
    """Return the one version that begins with `digits`."""
    matches = {each.version: each for each in versions if each.version.startswith(digits)}
    if not matches:
        subject = f"'{model}' has no version" if model else "No model is named so, or has a version"
        raise ModelNotFoundError(
            f"{subject} that begins with {digits}. See `edge versions {model or 'NAME'}`."
        )
    if len(matches) > 1:
        shown = ", ".join(each[: len(digits) + 8] for each in sorted(matches)[:_MOST_NAMED])
        raise InputError(f"Several versions begin with {digits}: {shown}. Give more digits.")
    return matches.popitem()[1]


def fetch(inventory: Inventory, known: Known, progress: Progress) -> None:
    """Bring a version into this host's store, where it then stays for at least a day."""
    store, version, trust = inventory.session.version_store, known.version, inventory.fleet.trust
    store.folders.hold(version)
    if store.has(version):
        return
    failures = []
    for place, download, catalog in _sources(inventory, known):
        progress(f"fetching {short(version)} from {PLACE_NAMES[place]}")
        try:
            with store.staging() as folder:
                packed = PackedVersion(download, version, catalog, trust, folder)
                # Unless a device vouches for it, the store could offer whatever a thief has signed.
                is_vouched = version in inventory.needs.versions
                if not is_vouched and packed.seal.signed.key not in trust.deploy_keys:
                    raise TrustError("The key that built it has been revoked")
                packed.put_into(store)
            return
        except EdgeError as error:
            failures.append(f"{str(error).rstrip('.')}.")
    why = " ".join(dict.fromkeys([*failures, *inventory.problems.values()]))
    raise InputError(
        f"{short(version)} of '{known.model}' is not kept anywhere that this computer can fetch it "
        f"from. {why + ' ' if why else ''}`edge versions {known.model}` shows what is kept. To run "
        "this one, deploy its model or bundle again."
    )


def _sources(inventory: Inventory, known: Known) -> list[tuple[str, Download, Blob]]:
    """Where no record lists the version, as after an earlier release, try the catalog last seen."""
    downloads: dict[str, Download] = {}
    if settings := inventory.fleet.settings.blobs:
        downloads[BLOBS] = partial(blob_store.download, settings)
    if inventory.hub:
        downloads[HUB] = partial(inventory.hub.download, known.version)
    seen = next((it for version, it in inventory.needs.catalogs if version == known.version), None)
    places = sorted(downloads, key=lambda it: (it not in known.places, it))
    catalogs = ((place, known.places.get(place) or seen) for place in places)
    return [(place, downloads[place], catalog) for place, catalog in catalogs if catalog]


def _running(versions: Sequence[Known], name: str) -> Known:
    running = sorted((it for it in versions if it.running), key=lambda it: -len(it.running))
    if len(running) == 1:
        return running[0]
    if not running:
        raise InputError(
            f"No device runs '{name}'. Give {name}@VERSION, with a version from "
            f"`edge versions {name}`."
        )
    shown = ", ".join(f"{name}@{short(each.version)}" for each in running[:_MOST_NAMED])
    raise InputError(f"Devices run several versions of '{name}'. Give one of: {shown}.")
