"""The queue between network threads and the one thread that acts."""

from __future__ import annotations

import threading
from collections import deque

from sdk.limits import KIB, MAX_INBOX_BYTES


class Mailbox:
    """A queue that is bounded by bytes and never blocks a sender, even in a flood."""

    def __init__(self) -> None:
        self.capacity = MAX_INBOX_BYTES
        self._events: deque[tuple[object, int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def put(self, event: object) -> None:
        """Add an event of our own making. These are few, and never dropped."""
        with self._changed:
            self._events.append((event, 0))
            self._changed.notify()

    def offer(self, event: object, size: int) -> bool:
        """Add an event from the network, if there is room."""
        cost = size + KIB // 4
        with self._changed:
            if self._bytes + cost > self.capacity:
                return False
            self._bytes += cost
            self._events.append((event, cost))
            self._changed.notify()
        return True

    def get(self, timeout: float) -> object | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._events, timeout):
                return None
            event, cost = self._events.popleft()
            self._bytes -= cost
        return event
