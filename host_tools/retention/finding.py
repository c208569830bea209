"""Finds a deployed version by its model's name or its first digits, and brings it to this host."""

import re
from pathlib import Path
from typing import NamedTuple

from host_tools.artifacts.version_store import VersionStore
from host_tools.fleet.devices import all_devices
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.formats import is_name
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.archive import write_bundle
from sdk.bundle.release import Release
from sdk.bundle.seal import decode_seal
from sdk.errors import ModelNotFoundError

_DIGITS = re.compile(r"[0-9a-f]{4,64}")


class FoundVersion(NamedTuple):
    model: str
    release: Release
    # Holds each of the version's files, under its hash.
    folder: Path

    def write_bundle(self, path: Path) -> None:
        seal = decode_seal((self.folder / "seal.json").read_bytes(), str(self.folder))
        write_bundle(path, (self.folder / self.release.version).read_bytes(), seal, self.folder)


def may_name_version(text: str) -> bool:
    """Whether `text` has the form NAME, NAME@VERSION or VERSION."""
    name, at, digits = text.partition("@")
    return is_name(name) and (not at or bool(_DIGITS.fullmatch(digits.lower())))


def find_version(text: str, progress: Progress = ignore_progress) -> FoundVersion:
    """Return the version that `text` names: NAME@VERSION, VERSION, or NAME for what devices run."""
    fleet = Fleet.open(create=False)
    store, (name, _, digits) = VersionStore(fleet), text.partition("@")
    with open_history(fleet) as history:
        reports = filter(None, map(history.last_report, all_devices(fleet)))
        models = filter(None, (each.report.models.get(name) for each in reports))
        running = {each.active.version for each in models if each.active}
    stored = {each.name for each in store.folder("").iterdir() if store.has(each.name)}
    if digits or not running:
        running = {each for each in stored if each.startswith((digits or name).lower())}
    if len(running) != 1 or not running <= stored:
        raise ModelNotFoundError(f"{text!r} names no single version. See `edge versions NAME`.")
    release = store.release(running.pop())
    model = release.name if release.version.startswith(text.lower()) else name
    return FoundVersion(model, release, store.folder(release.version))
