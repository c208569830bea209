"""The fleet as last seen. One thread writes it, and requests read what has changed."""

import secrets
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from host_tools.dashboard.rows import DeviceRow, RolloutRow, rollouts
from host_tools.monitoring.status import DeviceStatus
from sdk.protocol.messages import Entry
from sdk.store.race_results import Race

_ATTENTION_SECONDS = 10
_MOST_WATCHED = 8


@dataclass(frozen=True)
class DataSource:
    """Where the page's facts come from."""

    home: str
    # None while the home is empty.
    fleet: str | None = None
    broker: str | None = None
    # Why the data may be out of date.
    fault: str | None = None


class Card(NamedTuple):
    row: DeviceRow
    status: DeviceStatus
    entries: Mapping[str, Entry]
    # By model: the race that got its last entry rejected.
    lost_races: Mapping[str, Race]


@dataclass(frozen=True)
class FleetChanges:
    # The page sends this back in its next request.
    revision: str
    # True if `devices` lists every device, and not only those that changed.
    whole: bool
    source: DataSource
    devices: list[DeviceRow]
    rollouts: list[RolloutRow]


class FleetView:
    def __init__(self, source: DataSource) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._cards: dict[str, tuple[int, Card]] = {}
        self._rollouts: list[RolloutRow] = []
        self._watched: dict[str, float] = {}
        self._begin_series()

    def put(self, cards: Iterable[Card]) -> None:
        with self._lock:
            known = self._cards
            updated = [each for each in cards if known.get(each.row.name, (0, None))[1] != each]
            if updated:
                self._count += 1
                known.update((each.row.name, (self._count, each)) for each in updated)
                self._update_rollouts()

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            if gone := self._cards.keys() - names:
                for name in gone:
                    del self._cards[name]
                self._begin_series(self._count)
                self._update_rollouts()

    def changes(self, since: str) -> FleetChanges:
        series, _, count = since.partition("-")
        with self._lock:
            whole = series != self._series or not (count.isdecimal() and len(count) < 20)
            seen = 0 if whole else int(count)
            rows = [card.row for changed, card in self._cards.values() if changed > seen]
            revision = f"{self._series}-{self._count}"
            return FleetChanges(revision, whole, self.source, rows, self._rollouts)

    def watch(self, name: str) -> Card | None:
        """Return a device's card, and record that someone is looking at the device."""
        with self._lock:
            if name not in self._cards:
                return None
            self._watched.pop(name, None)
            self._watched[name] = time.monotonic()
            self._watched = dict(list(self._watched.items())[-_MOST_WATCHED:])
            return self._cards[name][1]

    def watched(self) -> list[str]:
        since = time.monotonic() - _ATTENTION_SECONDS
        with self._lock:
            return [name for name, asked_at in self._watched.items() if asked_at > since]

    def _begin_series(self, count: int = 0) -> None:
        """Start a new series of revisions. A page on an earlier one gets the whole list again."""
        self._series, self._count = secrets.token_hex(4), count

    def _update_rollouts(self) -> None:
        self._rollouts = rollouts((card.row, card.entries) for _, card in self._cards.values())
