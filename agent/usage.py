"""Follows which versions the apps run, and how much of the disk is free.

A hello tells both exactly. A report crosses the link unasked, so it changes only when an app has
been left behind or has caught up, and when the disk becomes nearly full or has room again.
"""

from __future__ import annotations

import time
from typing import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from agent.state.store_writer import StoreWriter
from sdk.ipc.messages import Running, Subject
from sdk.limits import APP_SWITCH_SECONDS, LOW_DISK_BYTES, MAX_APP_VERSIONS
from sdk.protocol.messages import ReportedModel

_LOOK_SECONDS = 2
# An app with an old sdk counts as running a version for this long after it has called it.
_CALLED_SECONDS = 60


class Usage:
    def __init__(
        self,
        store: StoreWriter,
        in_use: Callable[[], Collection[tuple[Running | Subject, float]]],
    ) -> None:
        self._store, self._in_use = store, in_use
        self._look_at = 0.0
        # For each version that is in use and not active, the time by which apps should leave it.
        self._leave_by: dict[Running, float] = {}
        # These two are as the report has them.
        self._stuck: set[Running] = set()
        self.is_disk_low = False

    def app_versions(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, set[str]] = {}
        for each, at, _ in self._uses():
            if self._counts(each, at):
                found.setdefault(each.model, set()).add(each.version)
        return {model: tuple(sorted(each))[:MAX_APP_VERSIONS] for model, each in found.items()}

    def look(self, *, asked: bool = False) -> bool:
        """Return whether the report is out of date.

        An app that a host is told of is reported at once, so that its catching up is news too.
        """
        if (now := time.monotonic()) < self._look_at and not asked:
            return False
        self._look_at = now + _LOOK_SECONDS
        behind = [(each, at) for each, at, is_active in self._uses() if not is_active]
        self._leave_by = {it: self._leave_by.get(it, now + APP_SWITCH_SECONDS) for it, _ in behind}
        stuck = {
            each
            for each, at in behind
            if self._counts(each, at)
            and (asked or each in self._stuck or at >= self._leave_by[each])
        }
        free = self._store.free_bytes()
        # Twice the room ends the warning, so that a disk at the limit does not flood the link.
        is_low = free is not None and free < LOW_DISK_BYTES * (2 if self.is_disk_low else 1)
        is_news = (stuck, is_low) != (self._stuck, self.is_disk_low)
        self._stuck, self.is_disk_low = stuck, is_low
        return is_news

    def with_app_versions(self, models: Mapping[str, ReportedModel]) -> dict[str, ReportedModel]:
        stuck = {each.model for each in self._stuck}
        versions = self.app_versions() if stuck else {}
        return {
            name: replace(each, app_versions=versions.get(name, ())) if name in stuck else each
            for name, each in models.items()
        }

    def _uses(self) -> Iterator[tuple[Running, float, bool]]:
        """Yield each version in use, with the time of that use and whether it is active."""
        for each, at in self._in_use():
            if (pointer := self._store.sound_pointer(each.model)) is not None:
                # An old sdk knows only a member's version.
                is_member = isinstance(each, Subject) and each.within(pointer.active)
                version = pointer.active.version if is_member else each.version
                yield Running(each.model, version), at, version == pointer.active.version

    def _counts(self, running: Running, used_at: float) -> bool:
        """A call that should have gone to the next version counts until the app's next call.

        Otherwise an old app that rarely calls would cost two reports each time.
        """
        is_recent = time.monotonic() - used_at < _CALLED_SECONDS
        return is_recent or used_at >= self._leave_by.get(running, float("inf"))
