"""Spaces out the tries at something that keeps failing."""

from __future__ import annotations


class Backoff:
    """A pause that doubles each time, from `first` up to `longest` seconds. It reads no clock."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._pause = 0.0
        self._until = float("-inf")

    def begin(self, now: float, *, reset: bool = False) -> float:
        """Begin the next pause, and return its seconds. With `reset`, it is the shortest again."""
        doubled = 0.0 if reset else 2 * self._pause
        self._pause = min(max(self._first, doubled), self._longest)
        self._until = now + self._pause
        return self._pause

    def is_over(self, now: float) -> bool:
        return now >= self._until
