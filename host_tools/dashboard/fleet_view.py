"""The fleet as last seen. One thread writes it, and requests read what has changed."""

import secrets
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from host_tools.dashboard.cards import Card
from host_tools.dashboard.rollouts import RolloutRow, rollouts
from host_tools.dashboard.rows import DeviceRow
from sdk.limits import METRICS_REPORT_SECONDS

# A page that can be seen asks for changes every second.
_OPEN_SECONDS = 5
# A device that stays on a screen for longer than this is asked no more often than the others.
_ON_VIEW_SECONDS = 600
_MOST_ON_VIEW = 8


@dataclass(frozen=True)
class DataSource:
    """Where the page's facts come from, and whether they are current."""

    home: str
    # None while the home is empty.
    fleet: str | None = None
    broker: str | None = None
    # True if the broker has just answered.
    confirmed: bool = False
    # False without a deploy key, which a question to a device needs.
    can_ask: bool = False
    # Why the fleet cannot be followed, and what is wrong with its hub.
    fault: str | None = None
    hub_fault: str | None = None
    # When all of this was last checked. Here and below, times are seconds since 1970.
    checked_at: float = 0


@dataclass(frozen=True)
class FleetChanges:
    # The page sends this back in its next request.
    revision: str
    # True if `devices` lists every device, and not only those that changed.
    whole: bool
    source: DataSource
    devices: list[DeviceRow]
    rollouts: list[RolloutRow]
    # Ages are counted on this computer's clock, since the browser may run on another.
    now: float
    report_seconds: int = METRICS_REPORT_SECONDS


class FleetView:
    def __init__(self, source: DataSource) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._cards: dict[str, tuple[int, Card]] = {}
        self._rollouts: list[RolloutRow] = []
        self._read_at = float("-inf")
        # When a page first showed each device, and when it last did.
        self._on_view: dict[str, tuple[float, float]] = {}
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
        self._read_at = time.monotonic()
        with self._lock:
            whole = series != self._series or not (count.isdecimal() and len(count) < 20)
            seen = 0 if whole else int(count)
            rows = [card.row for changed, card in self._cards.values() if changed > seen]
            revision = f"{self._series}-{self._count}"
            return FleetChanges(revision, whole, self.source, rows, self._rollouts, time.time())

    @property
    def is_page_open(self) -> bool:
        return time.monotonic() - self._read_at < _OPEN_SECONDS

    def watch(self, name: str) -> Card | None:
        """Return a device's card, and record that someone is looking at the device."""
        with self._lock:
            if name not in self._cards:
                return None
            now = time.monotonic()
            first, last = self._on_view.pop(name, (now, now))
            self._on_view[name] = (first if now - last < _OPEN_SECONDS else now, now)
            self._on_view = dict(list(self._on_view.items())[-_MOST_ON_VIEW:])
            return self._cards[name][1]

    def on_view(self) -> list[str]:
        now = time.monotonic()
        with self._lock:
            return [
                name
                for name, (first, last) in self._on_view.items()
                if now - last < _OPEN_SECONDS and now - first < _ON_VIEW_SECONDS
            ]

    def _begin_series(self, count: int = 0) -> None:
        """Start a new series of revisions. A page on an earlier one gets the whole list again."""
        self._series, self._count = secrets.token_hex(4), count

    def _update_rollouts(self) -> None:
        self._rollouts = rollouts(
            ({each.model: each.state for each in card.row.models}, card.entries)
            for _, card in self._cards.values()
        )
