"""Holds the audit to its share of a model's processor time. It does no I/O and reads no clock."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from sdk.metrics import milliseconds_of
from sdk.store.race_results import Candidate

# With the advance, the audit is under 2% once the model has used 400 s.
_SHARE = 0.015
# Lent to a new version, so that a bad one is caught early.
ADVANCE_SECONDS = 2.0
# Its process starts only when the credit pays for this many starts, or little else would get done.
_STARTS_IN_HAND = 3


class Balance(NamedTuple):
    credit: float
    start_seconds: float
    call_seconds: float


class Budget:
    def __init__(self, winner: Candidate) -> None:
        self._winner = winner
        self._credit = ADVANCE_SECONDS
        # What it last took to start the process and load the model, and to replay one call.
        self._start_seconds = self._call_seconds = 0.0

    def saved(self) -> Balance:
        return Balance(self._credit, self._start_seconds, self._call_seconds)

    def resume(self, saved: Balance) -> None:
        """A restart neither lends the advance again, nor loses what was earned."""
        self._credit, self._start_seconds, self._call_seconds = saved

    def earn(self, latencies: Mapping[int, int]) -> None:
        """Earn a share of the calls that the winner answered, by their latency buckets."""
        winner = self._winner
        on_cpu = winner.provider == "cpu"
        threads = (winner.threads or 1) if on_cpu else 1
        # A call that is slower than in the race may only have waited, and earns no more.
        raced_ms = (winner.cpu_ms if on_cpu else winner.p50_ms) or float("inf")
        earned_ms = sum(
            calls * min(threads * milliseconds_of(bucket), raced_ms)
            for bucket, calls in latencies.items()
        )
        most = max(ADVANCE_SECONDS, (_STARTS_IN_HAND + 1) * self._start_seconds)
        self._credit = min(self._credit + _SHARE * earned_ms / 1000, most)

    def spend(self, seconds: float, calls: int, replay_seconds: float, *, started: bool) -> None:
        """Pay `seconds` for a batch, of which its calls themselves took `replay_seconds`."""
        self._credit -= seconds
        self._call_seconds = replay_seconds / calls
        if started:
            self._start_seconds = seconds - replay_seconds

    def affords(self, waiting: int, *, running: bool) -> bool:
        """Return whether one more call can be paid for, after the `waiting` ones."""
        start = 0 if running else self._start_seconds * (1 if waiting else _STARTS_IN_HAND)
        return self._credit > start + waiting * self._call_seconds
