"""Holds one version of every model and side file of a release."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Dict, Iterator, Mapping, TypeVar

from sdk.app.loaded import LoadedVersion
from sdk.app.releases import LoadedRelease
from sdk.app.sources import ReleaseSource
from sdk.app.state.routing import StateRouter
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY, choose_member
from sdk.errors import InputError

M = TypeVar("M")


class _HeldSource(ReleaseSource):
    """One member of one version, whatever `origin` switches to."""

    def __init__(self, origin: ReleaseSource, held: LoadedRelease, member: str) -> None:
        self._origin, self._held, self._member = origin, held, member

    @property
    def release(self) -> LoadedRelease:  # type: ignore[override]
        """Follow the version to another variant, or into or out of the agent."""
        current = self._origin.release
        if current.version == self._held.version and not current.inherited:
            self._held = current
        return self._held

    @property
    def loaded(self) -> LoadedVersion:  # type: ignore[override]
        return self.release.members[self._member]

    @property
    def name(self) -> str:
        return self.loaded.name

    def refresh_soon(self) -> None:
        self._origin.refresh_soon()

    def _load_again(self) -> None:
        self._held = self._held.in_this_process()


class Snapshot(Mapping[str, M]):
    """One version of a release's models and side files, which `Model.snapshot` takes.

    `snapshot["rec"]` is a `Model` that stays at this version. A single model is there under its own
    name. You can use a snapshot from many threads, and after `fork`.
    """

    def __init__(
        self, origin: ReleaseSource, make: Callable[[ReleaseSource, StateRouter], M]
    ) -> None:
        release = origin.in_this_process()
        self._name, self._version, self._make = release.name, release.version, make
        self._open: tuple[ReleaseSource, LoadedRelease, Dict[str, M]] | None = (origin, release, {})

    def __getitem__(self, name: str) -> M:
        origin, release, models = self._parts()
        if name not in models:
            keys = {key: key for key in release.members}
            is_own_name = name == self._name and name not in keys
            key = choose_member(keys, origin.name, ONLY if is_own_name else name)
            release.asked.add(key)
            models[name] = self._make(_HeldSource(origin, release, key), release.routers[key])
        return models[name]

    def __iter__(self) -> Iterator[str]:
        return (key or self._name for key in self._parts()[1].members)

    def __len__(self) -> int:
        return len(self._parts()[1].members)

    @property
    def files(self) -> Mapping[str, Path]:
        """The path of each side file by its name. The files are read-only, and match their hashes.

        A path is good until the snapshot is closed.
        """
        return self._parts()[1].files

    @property
    def version(self) -> str:
        """The version's first eight digits, as `edge deploy` and `edge status` show them."""
        return short(self._version)

    def close(self) -> None:
        """Let go of the version, so that it can leave memory. Leaving a `with` block does this."""
        self._open = None

    def __enter__(self) -> Snapshot[M]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _parts(self) -> tuple[ReleaseSource, LoadedRelease, Dict[str, M]]:
        if (parts := self._open) is None:
            raise InputError(f"This snapshot of '{self._name}' is closed. Take another.")
        return parts

    def __repr__(self) -> str:
        return f"<Snapshot of {self._name} {self.version}{'' if self._open else ', closed'}>"
