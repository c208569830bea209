"""Detects another device that uses this device's key. It does no I/O and reads no clock.

Such devices share a client id, so the broker disconnects one whenever the other connects. Each
leaves a retained trace when it connects, and reads the one that it finds.
"""

from __future__ import annotations

import secrets

from sdk.protocol.records import Trace

# Two devices with one key displace each other at least once a minute.
_FORGET_SECONDS = 600


class DuplicateIdentityWatch:
    def __init__(self) -> None:
        self._own = Trace(secrets.token_hex(8), 0)
        # The last connection seen of each other run.
        self._others: dict[str, int] = {}
        self._seen_at: float | None = None

    @property
    def present(self) -> bool:
        return self._seen_at is not None

    def next_trace(self) -> Trace:
        self._own = Trace(self._own.run, self._own.connection + 1)
        return self._own

    def is_own(self, trace: Trace) -> bool:
        return trace.run == self._own.run

    def reveals(self, trace: Trace, now: float) -> bool:
        """Return True the first time that a trace proves a duplicate.

        An earlier run of this agent also left a trace, but its connection count no longer grows.
        """
        if self.is_own(trace):
            return False
        last = self._others.pop(trace.run, trace.connection)
        recent = list(self._others.items())[-255:]
        self._others = dict([*recent, (trace.run, max(last, trace.connection))])
        if trace.connection <= last:
            return False
        was_present, self._seen_at = self.present, now
        return not was_present

    def has_left(self, now: float) -> bool:
        """Return True once, when the duplicate has been silent for long enough."""
        if self._seen_at is None or now < self._seen_at + _FORGET_SECONDS:
            return False
        self._seen_at = None
        return True
