"""Writes the store: switches versions, rolls them back, and deletes unused files."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from functools import partial
from pathlib import Path
from typing import Collection

from msgspec.structs import replace

from agent.errors import PostponedError
from agent.state.demotions import Demotion, add_demotion, read_demotions, with_demotions
from sdk.base.files import TEMPORARY_SUFFIX, replacing, sync_folder, write_atomically
from sdk.base.formats import is_digest, is_shadow
from sdk.base.locks import try_lock
from sdk.base.states import Health
from sdk.base.text import format_size
from sdk.bundle.blob import Blob
from sdk.bundle.compatibility import breaking_release_changes
from sdk.bundle.release import Release, named_manifests
from sdk.errors import BundleError
from sdk.limits import MIB
from sdk.store.reader import InstalledVersion, Pointer, Store, encode_pointer, with_each

# This much stays free, so that a deployment never starves the ledger or the system.
_RESERVE_BYTES = 16 * MIB
# A job's thread switches versions while the supervisor's thread updates their health.
_rewriting = threading.Lock()


class StoreWriter(Store):
    def create(self) -> None:
        for folder in (self.models, self.versions, self.blobs.folder, self.cache, self.partial):
            folder.mkdir(parents=True, exist_ok=True)
        for folder in (self.files, self.agent, self.shadows):
            folder.mkdir(exist_ok=True)

    def sound_pointer(self, name: str) -> Pointer | None:
        """Return the model's pointer, or None if it is missing or both copies are damaged."""
        try:
            return self.pointer(name)
        except BundleError:
            return None

    def put_manifest(self, data: bytes) -> None:
        """Keep a manifest whose seal has been verified."""
        write_atomically(self.manifest_path(Blob.of_bytes(data).sha256), data)

    def put_side_file(self, name: str, blob: Blob) -> None:
        """Copy a stored blob to where apps read it. As a link, one app could damage both."""
        path = self.file_path(name, blob)
        if not blob.is_at(path):
            _delete(path)
            path.parent.mkdir(exist_ok=True)
            with self.blobs.path(blob).open("rb") as source, replacing(path) as copy:
                shutil.copyfileobj(source, copy, MIB)
        with contextlib.suppress(PermissionError):  # FAT and exFAT have no modes.
            path.chmod(0o444)
        sync_folder(self.files)

    def switch(self, name: str, installed: InstalledVersion, undone: str | None = None) -> None:
        """Make `installed` active in one rename. The version `undone` is no rollback target."""
        with _rewriting:
            new = Pointer(active=installed)
            old = None if is_shadow(name) else self.sound_pointer(name)  # It has no history.
            if old is not None and old.active.version == installed.version:
                new = replace(old, active=installed)
            elif old is not None and _is_worth_keeping(old, undone):
                new = replace(new, previous=old.active, previous_health=old.health)
            elif old is not None and old.previous and old.previous.version != installed.version:
                new = replace(new, previous=old.previous, previous_health=old.previous_health)
            if old is not None and Health.HEALTHY not in (new.health, new.previous_health):
                proven = old.previous if old.previous_health == Health.HEALTHY else old.last_healthy
                if proven and proven.version != installed.version:
                    new = replace(new, last_healthy=proven)
            self._put_with_fit(name, new)

    def set_health(self, name: str, version: str, health: str) -> None:
        with _rewriting:
            pointer = self.sound_pointer(name)
            if pointer is not None and pointer.active.version == version:
                last_healthy = None if health == Health.HEALTHY else pointer.last_healthy
                self.put_pointer(name, replace(pointer, health=health, last_healthy=last_healthy))

    def roll_back(self, name: str, version: str) -> Pointer | None:
        """Put the previous version in the place of `version`, unless that is no longer active."""
        with _rewriting:
            old = self.sound_pointer(name)
            if old is None or old.previous is None or old.active.version != version:
                return None
            restored = Pointer(active=old.previous, health=old.previous_health)
            if old.last_healthy is not None:
                restored = replace(
                    restored, previous=old.last_healthy, previous_health=Health.HEALTHY
                )
            return self._put_with_fit(name, restored)

    def demote(self, name: str, demotion: Demotion) -> None:
        """Take a variant out of its version's race for good, if anything else can serve."""
        with _rewriting:
            if demotion not in read_demotions(self):
                add_demotion(self, demotion)
            pointer = self.sound_pointer(name)
            if pointer is not None and self._with_demotions(pointer) != pointer:
                self.put_pointer(name, pointer)

    def put_pointer(self, name: str, pointer: Pointer) -> None:
        """Write a pointer. No race, repair or rollback brings a demoted variant back."""
        data = encode_pointer(self._with_demotions(pointer))
        write_atomically(self.spare_path(name), data)
        write_atomically(self.pointer_path(name), data)

    def remove(self, name: str) -> None:
        with _rewriting:
            self.pointer_path(name).unlink(missing_ok=True)
            self.spare_path(name).unlink(missing_ok=True)
        sync_folder(self.pointer_path(name).parent)

    def require_space(self, size: int) -> None:
        require_space(self.root, size)

    def delete_unused(self, unfinished: Collection[str]) -> None:
        """Delete all that no pointer, reader or `unfinished` version needs."""
        for folder in self.partial.iterdir():
            if folder.name not in unfinished:
                shutil.rmtree(folder, ignore_errors=True)
        # Blobs are listed first, so that any which `edge-agent load` adds meanwhile survive.
        files = [path for path in self.blobs.folder.iterdir() if is_digest(path.name)]
        in_use = set(unfinished)
        try:
            for name in self.pointer_names():
                pointer = self.pointer(name)
                in_use.update(each.version for each in (pointer.installed if pointer else ()))
            kept = self._delete_versions_but(in_use)
        except BundleError:
            return  # With a pointer or manifest damaged, there is no telling what is needed.
        needed = {blob.sha256 for release in kept for blob in release.blobs}
        copies = {self.file_path(*each) for release in kept for each in release.files.items()}
        for path in set(self.files.glob("*/*")) - copies:
            _delete(path)
        for folder in set(self.files.glob("*")) - {path.parent for path in copies}:
            shutil.rmtree(folder, ignore_errors=True)
        for path in files:
            if path.name not in needed:
                with contextlib.suppress(PermissionError):  # Windows, while an app has it open.
                    path.unlink()
        for folder in self.cache.iterdir():
            if folder.name not in needed and is_digest(folder.name):
                shutil.rmtree(folder, ignore_errors=True)

    def clear_temporary_files(self) -> None:
        """Delete what a power cut left half written."""
        stored = (self.models, self.shadows, self.versions, self.blobs.folder)
        engines = (*self.cache.glob("*"), *self.cache.glob("*/*"))
        for folder in (*stored, *engines, self.agent, self.removals):
            for path in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                path.unlink(missing_ok=True)

    def _delete_versions_but(self, in_use: set[str]) -> list[Release]:
        """Delete the manifests that nothing needs or holds, and return the versions that stay."""
        kept, needed = [], set(in_use)
        # Releases come first, since one that stays keeps its members.
        for path in sorted(self.versions.glob("*.json"), key=self._may_have_members, reverse=True):
            if path.stem in needed or not _delete_unless_held(path):
                kept.append(self.release(path.stem))
                needed.update(blob.sha256 for blob in kept[-1].manifests)
        return kept

    def _may_have_members(self, path: Path) -> bool:
        try:
            return bool(named_manifests(self.version_bytes(path.stem)))
        except BundleError:
            return True

    def _with_demotions(self, pointer: Pointer) -> Pointer:
        change = partial(with_demotions, self, read_demotions(self))
        return with_each(pointer, lambda each: each.with_members(change))

    def _put_with_fit(self, name: str, pointer: Pointer) -> Pointer:
        fits = pointer.previous is not None and self._fits(pointer.previous, pointer.active)
        pointer = replace(pointer, previous_fits=fits)
        self.put_pointer(name, pointer)
        return pointer

    def _fits(self, older: InstalledVersion, newer: InstalledVersion) -> bool:
        try:
            wanted, offered = (self.release(each.version) for each in (newer, older))
        except BundleError:
            return False
        return not breaking_release_changes(wanted, offered)


def require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size + _RESERVE_BYTES:
        raise PostponedError(
            f"The disk is too full: {format_size(size + _RESERVE_BYTES)} is needed in "
            f"{folder}, and {format_size(free)} is free. Free some space."
        )


def _is_worth_keeping(old: Pointer, undone: str | None) -> bool:
    """Return whether to keep the outgoing version. A failing one is kept only as a last resort."""
    return old.active.version != undone and (old.health != Health.FAILING or old.previous is None)


def _delete(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if os.name == "nt":  # Windows deletes no read-only file, nor one that an app has open.
            path.chmod(0o644)
        path.unlink()


def _delete_unless_held(manifest: Path) -> bool:
    with manifest.open("rb") as file:
        if not try_lock(file):
            return False
        # Windows cannot delete an open file, so the deletion is repeated after closing it.
        with contextlib.suppress(PermissionError):
            manifest.unlink()
    try:
        manifest.unlink(missing_ok=True)
    except PermissionError:
        return False
    return True
