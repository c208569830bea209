"""Sends a plain call to the version that made its state, for apps that feed the state back.

A state is recognised by its values, since apps copy it, and send it over HTTP.
"""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from typing import Iterable, NamedTuple

from sdk.app.loaded import LoadedVersion
from sdk.base.background.watcher import watch
from sdk.bundle.manifest import short
from sdk.errors import InputError
from sdk.interface import Array, Tensors
from sdk.limits import MAX_HELD_VERSIONS, MAX_KNOWN_STATES, MAX_STATE_PAUSE_SECONDS

log = logging.getLogger("edgeship")
# A larger state is recognised by about this many of its values.
_VALUES = 4096
_UNKNOWN = (
    "cannot tell which version made the state that it got. If another did, it answers wrongly"
)


class _Makers:
    """The version that made each recent state. It needs no lock, so it is safe across `fork`."""

    def __init__(self) -> None:
        # Kept apart, so that a busy sequence does not push out the state of one that pauses.
        self._waiting: OrderedDict[int, str] = OrderedDict()
        self._fed_back: OrderedDict[int, str] = OrderedDict()

    def add(self, mark: int, version: str) -> None:
        _put(self._waiting, mark, version)

    def find(self, mark: int) -> str | None:
        version = self._waiting.pop(mark, None) or self._fed_back.get(mark)
        if version is not None:
            _put(self._fed_back, mark, version)
        return version


def _put(table: OrderedDict[int, str], mark: int, version: str) -> None:
    table[mark] = version
    if len(table) > MAX_KNOWN_STATES:
        table.popitem(last=False)


# For the whole process, since an app may carry a state from one `Model` to another.
_makers = _Makers()


class _Held(NamedTuple):
    loaded: LoadedVersion
    used_at: float


class StateRouter:
    """Keeps the versions that have answered, while calls still bring their states.

    With `strict`, a state whose version is gone is refused, for callers who cannot see the log.
    """

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._held: dict[str, _Held] = {}
        self._last: str | None = None
        # The first call's state if no version made it, such as a learnt one. It counts as zeros.
        self._start: int | None = None
        # What has been logged, and while which version was the current one.
        self._told: tuple[str, set[str]] = ("", set())

    def choose(self, current: LoadedVersion, feeds: Tensors) -> LoadedVersion:
        """Return the version that should answer this call."""
        state = [feeds[each.input] for each in current.interface.state]
        mark = _mark(current.name, state)
        if mark == self._start or not any(values.any() for values in state):
            return current
        maker = _makers.find(mark)
        if maker is None and self._last is None:
            self._start = mark
            self._tell(current, _UNKNOWN)
            return current
        # A state that the app has changed most likely comes from the last answer.
        version = maker or self._last or current.version
        if version == current.version:
            if maker is None and len(self._held) > 1:
                self._tell(current, _UNKNOWN)
            return current
        held = self._held.get(version)
        if held is not None and not (held.loaded.inherited or held.loaded.rolled_back):
            self._tell(
                current,
                f"is deployed, but {short(version)} answers the calls that bring its state",
            )
            return held.loaded
        fate = "was rolled back" if held and held.loaded.rolled_back else "is not loaded any more"
        gone = f"got a state of {short(version)}, which {fate}"
        if self._strict and maker:
            raise InputError(f"'{current.name}' {short(current.version)} {gone}. Start from zeros.")
        self._tell(current, f"{gone}, so its next answers may be wrong")
        return current

    def answered(self, loaded: LoadedVersion, outputs: Tensors) -> None:
        state = (outputs[each.output] for each in loaded.interface.state)
        _makers.add(_mark(loaded.name, state), loaded.version)
        is_new = loaded.version not in self._held
        self._held[loaded.version] = _Held(loaded, time.monotonic())
        self._last = loaded.version
        if is_new:
            watch(self)
            self.refresh()

    def release(self, version: str) -> None:
        self._held.pop(version, None)

    def refresh(self) -> None:
        """Let go of the versions that no call needs, so that they leave memory and the store."""
        latest_first = sorted(self._held.copy().values(), key=lambda each: -each.used_at)
        for place, (loaded, used_at) in enumerate(latest_first):
            if place >= MAX_HELD_VERSIONS or time.monotonic() - used_at > MAX_STATE_PAUSE_SECONDS:
                self.release(loaded.version)

    def _tell(self, current: LoadedVersion, what: str) -> None:
        if self._told[0] != current.version:
            self._told = (current.version, set())
        if what not in self._told[1]:
            self._told[1].add(what)
            log.warning(
                "'%s' %s %s. Start each sequence from zeros, or use `stream`. This is logged once.",
                current.name,
                short(current.version),
                what,
            )


def _mark(name: str, state: Iterable[Array]) -> int:
    # An odd stride visits every column of the usual widths.
    parts = (values.ravel()[:: values.size // _VALUES | 1].tobytes() for values in state)
    return hash((name, *parts))
