"""Follows which versions the apps run, and how much of the disk is free.

A hello tells both exactly. A report crosses the link unasked, so it changes only when an app has
been left behind or has caught up, and when the disk becomes nearly full or has room again.
"""

from __future__ import annotations

import time
from typing import Callable, Collection, Mapping

from msgspec.structs import replace

from agent.state.store_writer import StoreWriter
from sdk.ipc.messages import Running, Subject
from sdk.limits import APP_SWITCH_SECONDS, LOW_DISK_BYTES, MAX_APP_VERSIONS
from sdk.protocol.messages import ReportedModel

_LOOK_SECONDS = 2


class Usage:
    def __init__(
        self, store: StoreWriter, in_use: Callable[[], Collection[Running | Subject]]
    ) -> None:
        self._store, self._in_use = store, in_use
        self._look_at = 0.0
        self._stuck_at: dict[Running, float] = {}
        self._reported: tuple[frozenset[Running], bool] = (frozenset(), False)

    def app_versions(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, set[str]] = {}
        for each in self._in_use():
            pointer = self._store.sound_pointer(each.model)
            if pointer is not None:
                # An old sdk knows only a member's version.
                is_member = isinstance(each, Subject) and each.within(pointer.active)
                version = pointer.active.version if is_member else each.version
                found.setdefault(each.model, set()).add(version)
        return {model: tuple(sorted(each))[:MAX_APP_VERSIONS] for model, each in found.items()}

    def look(self, *, asked: bool = False) -> bool:
        """Return whether the report is out of date.

        An app that a host is told of is reported at once, so that its catching up is news too.
        """
        if (now := time.monotonic()) < self._look_at and not asked:
            return False
        self._look_at = now + _LOOK_SECONDS
        self._stuck_at = {
            each: now if asked else self._stuck_at.get(each, now + APP_SWITCH_SECONDS)
            for each in self._behind()
        }
        stuck = (each for each, at in self._stuck_at.items() if at <= now)
        free = self._store.free_bytes()
        # Twice the room ends the warning, so that a disk at the limit does not flood the link.
        is_low = free is not None and free < LOW_DISK_BYTES * (2 if self._reported[1] else 1)
        was, self._reported = self._reported, (frozenset(stuck), is_low)
        return was != self._reported

    @property
    def is_disk_low(self) -> bool:
        return self._reported[1]

    def with_app_versions(self, models: Mapping[str, ReportedModel]) -> dict[str, ReportedModel]:
        stuck = {each.model for each in self._reported[0]}
        versions = self.app_versions() if stuck else {}
        return {
            name: replace(each, app_versions=versions.get(name, ())) if name in stuck else each
            for name, each in models.items()
        }

    def _behind(self) -> list[Running]:
        return [
            Running(model, version)
            for model, versions in self.app_versions().items()
            if (pointer := self._store.sound_pointer(model))
            for version in versions
            if version != pointer.active.version
        ]
