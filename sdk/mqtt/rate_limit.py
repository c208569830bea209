"""Limits the rate of messages that a device takes on one topic. It reads no clock."""

from __future__ import annotations

from sdk.base.backoff import Backoff
from sdk.limits import (
    MAX_MESSAGE_BURST,
    MAX_MESSAGE_BYTES,
    MAX_MESSAGES_PER_SECOND,
    MESSAGE_COUNT_BYTES,
)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
# A flood that comes back sooner is the same flood.
_CALM_SECONDS = 60.0


class RateLimiter:
    """A token bucket. When it is empty, the caller pauses the topic, for longer each time."""

    def __init__(self, now: float) -> None:
        self.paused = False
        self._left = float(MAX_MESSAGE_BURST)
        self._counted_at = now
        self._expected = 0
        self._backoff = Backoff(_SHORTEST_PAUSE, _LONGEST_PAUSE)
        self._calm_at = now

    def expect(self, count: int) -> None:
        """Exempt the next `count` messages, which the device asked for."""
        self._expected = min(self._expected + count, MAX_MESSAGE_BURST)

    def spend(self, size: int, now: float) -> bool:
        if self._expected and size <= MAX_MESSAGE_BYTES:
            self._expected -= 1
            return True
        earned = (now - self._counted_at) * MAX_MESSAGES_PER_SECOND
        self._left, self._counted_at = min(self._left + earned, MAX_MESSAGE_BURST), now
        cost = 1 + size // MESSAGE_COUNT_BYTES
        if cost > self._left:
            return False
        self._left -= cost
        return True

    def is_calm(self, now: float) -> bool:
        return now >= self._calm_at

    def pause(self, now: float) -> float:
        """Begin a pause, and return its length in seconds."""
        seconds = self._backoff.begin(now, reset=self.is_calm(now))
        self._calm_at = now + seconds + _CALM_SECONDS
        self.paused = True
        return seconds
