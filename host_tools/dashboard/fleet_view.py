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
    # Why they may be out of date.
    fault: str | None = None


class Card(NamedTuple):
    row: DeviceRow
    status: DeviceStatus
    entries: Mapping[str, Entry]
    # By model: the race that got its last entry rejected.
    lost_races: Mapping[str, Race]


@dataclass(frozen=True)
class FleetChanges:
    # To quote in the next request.
    revision: str
    # `devices` is all of them, and not only those that changed.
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
            held = self._cards
            news = [each for each in cards if held.get(each.row.name, (0, None))[1] != each]
            if news:
                self._count += 1
                held.update((each.row.name, (self._count, each)) for each in news)
                self._sum_up()

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            if gone := self._cards.keys() - names:
                for name in gone:
                    del self._cards[name]
                self._begin_series(self._count)
                self._sum_up()

    def changes(self, since: str) -> FleetChanges:
        series, _, count = since.partition("-")
        with self._lock:
            whole = series != self._series or not (count.isdecimal() and len(count) < 20)
            seen = 0 if whole else int(count)
            rows = [card.row for changed, card in self._cards.values() if changed > seen]
            revision = f"{self._series}-{self._count}"
            return FleetChanges(revision, whole, self.source, rows, self._rollouts)

    def watch(self, name: str) -> Card | None:
        """A device's card. Asking for it notes that someone is looking."""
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
        """A page that quotes an earlier series gets the whole list again."""
        self._series, self._count = secrets.token_hex(4), count

    def _sum_up(self) -> None:
        self._rollouts = rollouts((card.row, card.entries) for _, card in self._cards.values())
