"""Keeps the device's own record of its latest changes, which each report carries."""

from __future__ import annotations

import os
from typing import Mapping, Sequence

from msgspec.structs import replace

from agent.state.ledger import Ledger
from sdk.limits import MAX_CHANGE_REASON_CHARACTERS, MAX_REPORTED_CHANGES, MAX_REPORTED_REASONS
from sdk.protocol.changes import changes_since, model_states
from sdk.protocol.messages import Change, Changes, ReportedModel


class ChangeRecorder:
    """Writes into the ledger, so that a change is saved together with the state that shows it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._has_begun = False

    def note(self, models: Mapping[str, ReportedModel], now: float) -> Changes:
        """Add what has changed since the last call, and return the record. `now` is the uptime."""
        ledger, states = self._ledger, model_states(models)
        if ledger.changes is None:  # Whatever runs already came at an unknown time.
            ledger.changes, ledger.states = Changes(os.urandom(4).hex()), states
        record = ledger.changes
        # What differs at the start happened before it, perhaps just before a power cut.
        seconds = now if self._has_begun else None
        for change in changes_since(ledger.states, models):
            if not _repeats_last(change, record):
                reason = _shortened(change.reason)
                dated = replace(change, reason=reason, start=ledger.starts, seconds=seconds)
                latest = _abridged((*record.latest, dated))
                record = Changes(record.series, record.count + 1, latest)
        ledger.changes, ledger.states, self._has_begun = record, states, True
        return record


def _abridged(changes: Sequence[Change]) -> tuple[Change, ...]:
    """Every report repeats them for as long as the device lives, so few keep their reasons."""
    explained = [each for each in changes if each.reason][-MAX_REPORTED_REASONS:]
    latest = changes[-MAX_REPORTED_CHANGES:]
    return tuple(each if each in explained else replace(each, reason=None) for each in latest)


def _repeats_last(change: Change, record: Changes) -> bool:
    """A switch shows twice if the store has it before the ledger does."""
    last = next((each for each in reversed(record.latest) if each.model == change.model), None)
    return last is not None and replace(last, start=0, seconds=None) == change


def _shortened(reason: str | None) -> str | None:
    if reason is None or len(reason) <= MAX_CHANGE_REASON_CHARACTERS:
        return reason
    return reason[: MAX_CHANGE_REASON_CHARACTERS - 3] + "..."
