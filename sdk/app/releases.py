"""Loads every member of one version of a release, so that an app switches them all at once."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import partial
from typing import Callable, Dict, Mapping, NamedTuple, Sequence

from msgspec.structs import replace

from sdk.app.deployed import handed_over, hold_version, is_exclusive, load_installed
from sdk.app.loaded import LoadedVersion, loading
from sdk.app.state.routing import StateRouter
from sdk.bundle.release import Release, choose_member
from sdk.errors import BundleError, EdgeError, ModelNotFoundError
from sdk.ipc.channel import is_served
from sdk.ipc.messages import Subject
from sdk.store.reader import InstalledVersion, Store
from sdk.store.side_files import SideFiles


class LoadedRelease:
    """One version's models and side files. They stay on the disk while a member is referred to."""

    def __init__(
        self,
        name: str,
        version: str,
        members: Mapping[str, LoadedVersion],
        files: SideFiles,
        reload: Callable[[], LoadedRelease],
        cleanups: Sequence[Callable[[], None]] = (),
    ) -> None:
        self.name, self.version, self.files = name, version, files
        owner = _Cleanups(cleanups)
        self.members = {key: each.in_release(version, owner) for key, each in members.items()}
        # Shared by the snapshots of this version, which may be one for each frame.
        self.routers = {key: StateRouter() for key in members}
        # The members that the app has taken from a snapshot.
        self.asked: set[str] = set()
        self._first = next(iter(self.members.values()))
        self._reload = reload
        self._reloaded: LoadedRelease | None = None

    @property
    def inherited(self) -> bool:
        return self._first.inherited

    def in_this_process(self) -> LoadedRelease:
        """Load this very version again, once, for a forked child."""
        with loading:
            if self._reloaded is None or self._reloaded.inherited:
                self._reloaded = self._reload()
            return self._reloaded


class _Cleanups:
    def __init__(self, cleanups: Sequence[Callable[[], None]]) -> None:
        self._cleanups = cleanups

    def __del__(self) -> None:
        for cleanup in self._cleanups:
            cleanup()


class Deployed(NamedTuple):
    """A loaded release, with what it was loaded from."""

    loaded: LoadedRelease
    installed: InstalledVersion
    release: Release
    # The members themselves, which a later version takes over if they have not changed.
    parts: Dict[str, LoadedVersion]


class ReleaseLoader(NamedTuple):
    store: Store
    name: str
    # The one member to load, or None for all of them.
    member: str | None
    shared: bool | None

    def load_active(self) -> Deployed:
        """Load the active version, or the previous one if the active one's files are damaged."""
        pointer = self.store.pointer(self.name)
        if pointer is None:
            where = self.store.root
            raise ModelNotFoundError(f"'{self.name}' was removed from {where}. Deploy it again.")
        try:
            return self.load(pointer.active)
        except BundleError as damage:
            # A deployment changed the pointer meanwhile, so nothing is damaged.
            if self.store.pointer(self.name) != pointer:
                return self.load_active()
            if pointer.previous is None or not pointer.previous_fits:
                raise
            return self.load(pointer.previous, passed_over=[str(damage)])

    def load(
        self,
        installed: InstalledVersion,
        current: Deployed | None = None,
        passed_over: Sequence[str] = (),
    ) -> Deployed:
        """Load every member or none. Those of `current` that have not changed are used again."""

        def load_member(subject: Subject, wanted: InstalledVersion) -> LoadedVersion:
            if current and (part := _reusable(current, subject.member, wanted)):
                return part
            part = load_installed(
                self.store, subject, wanted, installed.version, passed_over, self.shared
            )
            if current:  # The switch can wait, since the current version answers meanwhile.
                part.finish_loading()
            return part

        return self._assemble(installed, load_member)

    def following_agent(self, current: Deployed) -> Deployed:
        """Hand the Edge TPU to an agent that has started, or load here if the agent has ended."""
        if self.shared is not None:
            return current
        served = is_served(self.store)

        def must_move(part: LoadedVersion) -> bool:
            return not served if part.shared else served and is_exclusive(part.runner_config)

        def moved(subject: Subject, wanted: InstalledVersion) -> LoadedVersion:
            part = current.parts[subject.member]
            if must_move(part) and served:
                return handed_over(self.store, subject, part)
            if must_move(part):
                with suppress(EdgeError):  # Then calls go on waiting for the agent.
                    return load_installed(self.store, subject, wanted, current.installed.version)
            return part

        if not any(map(must_move, current.parts.values())):
            return current
        return self._assemble(current.installed, moved)

    def used_part(self, release: Release) -> Release:
        """Return as much of a release as the app can reach, which an update must not break."""
        if self.member is None:
            return release
        used = {name: each for name, each in release.members.items() if name == self.member}
        return replace(release, members=used or release.members)

    def _assemble(
        self,
        installed: InstalledVersion,
        load_member: Callable[[Subject, InstalledVersion], LoadedVersion],
    ) -> Deployed:
        wanted = installed.each_member()
        if self.member is not None:
            wanted = {self.member: choose_member(wanted, self.name, self.member)}
        with ExitStack() as cleanup:
            cleanup.enter_context(hold_version(self.store, installed.version))
            release = self.store.release(installed.version)
            files = SideFiles.of(self.store, self.name, release.files)
            if self.member is None:
                files.check()
            parts = {
                name: load_member(Subject(self.name, each.version, name), each)
                for name, each in wanted.items()
            }
            cleanups = [cleanup.pop_all().close]
        reload = partial(self._reload, installed)
        loaded = LoadedRelease(self.name, installed.version, parts, files, reload, cleanups)
        return Deployed(loaded, installed, self.used_part(release), parts)

    def _reload(self, installed: InstalledVersion) -> LoadedRelease:
        return self.load(installed).loaded


def _reusable(current: Deployed, name: str, wanted: InstalledVersion) -> LoadedVersion | None:
    part = current.parts.get(name)
    if part is None or part.fallback or part.inherited:
        return None
    was = current.installed.each_member()[name]
    return part if replace(was, catalog=None) == replace(wanted, catalog=None) else None
