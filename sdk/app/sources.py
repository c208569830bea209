"""Gives a `Model` its current version, from a file or from a store."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from functools import cached_property
from pathlib import Path

from sdk.app.loaded import LoadedVersion, VersionSource, loading
from sdk.app.releases import Deployed, LoadedRelease, ReleaseLoader
from sdk.base.background.watcher import watch
from sdk.bundle.compatibility import breaking_release_changes, loses_only_unused
from sdk.bundle.manifest import short
from sdk.bundle.release import Release, full_name, split_name
from sdk.errors import EdgeError, InputError
from sdk.store.reader import InstalledVersion, Store

log = logging.getLogger("edgeship")
_RETRY_SECONDS = 30


class ReleaseSource(VersionSource):
    release: LoadedRelease

    @cached_property
    def loaded(self) -> LoadedVersion:  # type: ignore[override]
        """Refuse a release of several. One of a single model sets this as a plain attribute."""
        name, first = self.release.name, next(iter(self.release.members))
        raise InputError(
            f"'{name}' is a release of several models: {', '.join(self.release.members)}. Take "
            f'one from a snapshot, as in `with model.snapshot() as s: s["{first}"].infer(x)`, '
            f'or load a deployed one by its full name, such as "{full_name(name, first)}".'
        )

    @property
    def name(self) -> str:
        return self.release.name

    def in_this_process(self) -> LoadedRelease:
        if self.release.inherited:
            with loading:
                if self.release.inherited:
                    self._load_again()
        return self.release

    def after_fork(self) -> LoadedVersion:
        self.in_this_process()
        return self.loaded

    def is_behind(self) -> bool:
        """Return whether a forked child's first call would load another version."""
        return False

    def refresh_soon(self) -> None:
        """Refresh even if the store looks unchanged, as it does after the agent is killed."""

    @abstractmethod
    def _load_again(self) -> None: ...

    def _serve(self, release: LoadedRelease) -> None:
        with loading:
            if len(release.members) == 1:
                [self.loaded] = release.members.values()
            else:
                vars(self).pop("loaded", None)
            self.release = release


class FileSource(ReleaseSource):
    def __init__(self, path: Path) -> None:
        from sdk.app.model_files import load_release  # A deployed model needs no cryptography.

        self._serve(load_release(path))

    def _load_again(self) -> None:
        self._serve(self.release.in_this_process())


class StoreSource(ReleaseSource):
    """Serves a whole release or, given a name such as "ocr/rec", one member of it."""

    def __init__(self, store: Store, name: str, follow: bool, shared: bool | None = None) -> None:
        release, member = split_name(name)
        self._store, self._name, self._follow = store, name, follow
        self._loader = ReleaseLoader(store, release, member or None, shared)
        self._seen: object = self._stamps()
        self._retry_at = float("inf")
        # The members and side files that the app has asked for, in any version.
        self._used = {member} if member else set()
        pointer = store.pointer(release)
        # The versions that a rollback can lead to, and that are older than the app's first.
        self._earlier = {each.version for each in pointer.installed[1:]} if pointer else set()
        # Those that a rollback of the loaded version would lead to.
        self._behind: set[str] = set()
        self._deployed = self._loader.load_active()
        self._switch(self._deployed)
        # What the app was written for, which a rollback may return to.
        self._first = self._deployed.release
        watch(self)

    @property
    def name(self) -> str:
        return self._name

    def is_behind(self) -> bool:
        pointer = self._store.pointer(self._loader.name) if self._follow else None
        return pointer is not None and pointer.active != self._deployed.installed

    def _load_again(self) -> None:
        """Load the current version, which may have changed in the days since the fork."""
        try:
            if self.is_behind() and (installed := self._successor()) is not None:
                self._switch(self._loader.load(installed))
        except (EdgeError, OSError) as error:
            self._stay(str(error))
        if self.release.inherited:
            self._switch(self._loader.load(self._deployed.installed))
        self._seen = None
        watch(self)

    def refresh_soon(self) -> None:
        self._seen = None

    def refresh(self) -> None:
        """Switch to a new deployment once it is loaded. Until then the old version answers."""
        stamp = self._stamps()
        if stamp == self._seen and time.monotonic() < self._retry_at:
            return
        self._seen, self._retry_at = stamp, float("inf")
        try:
            if (moved := self._loader.following_agent(self._deployed)) is not self._deployed:
                self._switch(moved)
            if (self._follow and (installed := self._successor()) is not None) or (
                not self._follow and (installed := self._after_demotion()) is not None
            ):
                self._switch(self._loader.load(installed, self._deployed))
            elif not self._follow and self._has_fallen_back():
                self._switch(self._loader.load(self._deployed.installed, self._deployed))
        except (EdgeError, OSError) as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._stay(str(error))

    def _successor(self) -> InstalledVersion | None:
        """Return the active version, if it should be loaded and the app can use it."""
        pointer = self._store.pointer(self._loader.name)
        if pointer is None:
            self._stay("It was removed from the store.")
        elif pointer.active != self._deployed.installed or self._has_fallen_back():
            new = self._loader.used_part(self._store.release(pointer.active.version))
            changes = breaking_release_changes(self._deployed.release, new)
            if not changes or self._fits_the_app(new):
                return pointer.active
            self._stay(
                f"In {short(pointer.active.version)}, {'; '.join(changes)}. "
                "Load the model again to use it."
            )
        return None

    def _fits_the_app(self, new: Release) -> bool:
        """A rollback may take away a part that the update added, unless the app has used it."""
        if new.version not in self._earlier:
            return not breaking_release_changes(self._first, new)
        self._note_used()
        return loses_only_unused(self._first, new, self._used)

    def _note_used(self) -> None:
        self._used.update(self._deployed.loaded.asked, self._deployed.loaded.files.asked)

    def _after_demotion(self) -> InstalledVersion | None:
        """An app that stays on its version must still leave a variant that was found wrong."""
        pointer, held = self._store.pointer(self._loader.name), self._deployed.installed
        same = (it for it in (pointer.installed if pointer else ()) if it.version == held.version)
        now = next(same, held)
        pairs = zip(now.each_member().values(), held.each_member().values())
        return now if any(new.race.demoted != old.race.demoted for new, old in pairs) else None

    def _has_fallen_back(self) -> bool:
        return any(each.fallback for each in self._deployed.parts.values())

    def _switch(self, deployed: Deployed) -> None:
        with loading:
            self._note_used()
            self._note_rollback(deployed.installed.version)
            self._deployed = deployed
            self._serve(deployed.loaded)
        if any(each.provisional for each in deployed.parts.values()):
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _note_rollback(self, to: str) -> None:
        """Tell plain calls that bring a state not to stay on a version that was taken back."""
        if to in self._behind:
            for loaded in self.release.members.values():
                loaded.rolled_back = True
        pointer = self._store.pointer(self._loader.name)
        if pointer is not None and pointer.active.version == to:
            self._behind = {each.version for each in pointer.installed[1:]} - {to}

    def _stay(self, why: str) -> None:
        log.warning("'%s' stays on %s. %s", self._name, short(self.release.version), why)

    def _stamps(self) -> object:
        return _stamp(self._store.pointer_path(self._loader.name)), _stamp(self._store.socket)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    # The inode alone misses a double replacement, which reuses it.
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size
