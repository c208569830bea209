"""Notices another device that uses this one's key. Pure: time and messages are arguments.

Twins share a client id, so the broker throws one off whenever the other connects. Each leaves a
retained trace when it connects, and reads the one that it finds.
"""

from __future__ import annotations

import secrets

from sdk.protocol.records import Trace

# Twins take turns at least once a minute.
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

    def reveals(self, trace: Trace, now: float) -> bool:
        """True at the first proof. An earlier run of ours left a trace too, but leaves no more."""
        if trace.run == self._own.run:
            return False
        last = self._others.pop(trace.run, trace.connection)
        recent = list(self._others.items())[-255:]
        self._others = dict([*recent, (trace.run, max(last, trace.connection))])
        if trace.connection <= last:
            return False
        was_present, self._seen_at = self.present, now
        return not was_present

    def has_left(self, now: float) -> bool:
        """True once, when the twin has long been silent."""
        if self._seen_at is None or now < self._seen_at + _FORGET_SECONDS:
            return False
        self._seen_at = None
        return True
