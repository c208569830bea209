"""One version of a release, with each of its models opened in the agent's workers."""

from __future__ import annotations

import threading

from sdk.app.snapshot import Snapshot
from sdk.app.sources import StoreSource
from sdk.app.state.routing import StateRouter
from sdk.bundle.compatibility import breaking_changes
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY, choose_member, find_member
from sdk.ipc.client import SharedRunner
from sdk.model import Model
from sdk.store.reader import Store

# How long calls in progress get to finish after their version is rolled back or removed.
_GRACE_SECONDS = 2


class ServedVersion:
    def __init__(self, store: Store, name: str, before: ServedVersion | None) -> None:
        source = StoreSource(store, name, follow=False, shared=True)
        self._source, release = source, source.release
        self.name, self.digest, self.version = name, release.version, short(release.version)
        self.files = release.files
        self.routers = {member: self._router(member, before) for member in release.members}
        self.models = {member: self._open(member) for member in release.members}

    @property
    def has_parts(self) -> bool:
        """Whether a client may need several requests that all get the same version."""
        return ONLY not in self.models or bool(self.files)

    def model(self, member: str) -> Model:
        return choose_member(self.models, self.name, member)

    def retire(self) -> None:
        """It may linger for some clients, but the server is no app that was left behind."""
        for loaded in self._source.release.members.values():
            if loaded.meter is not None:
                loaded.meter.replaced = True

    def abort(self) -> None:
        """Abort its hung calls, which would starve the next version."""
        for member, loaded in self._source.release.members.items():
            self.routers[member].release(loaded.version)
            if isinstance(loaded.runner, SharedRunner):
                threading.Timer(_GRACE_SECONDS, loaded.runner.abort).start()

    def _open(self, member: str) -> Model:
        router = self.routers[member]
        return Snapshot(self._source, lambda held, _: Model(held, router))[member]

    def _router(self, member: str, before: ServedVersion | None) -> StateRouter:
        """A router outlasts each version, to answer the clients that still bring its state."""
        if before is not None and (old := find_member(before._source.release.members, member)):
            new = self._source.release.members[member]
            if not breaking_changes(old.interface, new.interface):
                return choose_member(before.routers, self.name, member)
        return StateRouter(strict=True)
