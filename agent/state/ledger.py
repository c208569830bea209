"""The ledger of the device's entries and their outcomes. It does no I/O and reads no clock."""

from __future__ import annotations

from typing import Dict, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from agent.state.probation import Probation
from sdk.base.formats import AGENT, is_shadow, is_upgrade, model_of, shadow_of
from sdk.base.states import EntryState
from sdk.bundle.release import ONLY
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.limits import MAX_MODELS_PER_DEVICE
from sdk.protocol.changes import ModelState
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Changes, Entry
from sdk.protocol.trust import Trust
from sdk.store.race_results import Race

LEDGER_FORMAT = 1
_LONGEST_RETRY_SECONDS = 300
# Stored ledgers hold this text, and `_assign` recognises it. Do not reword it.
_NO_ROOM = f"A device holds up to {MAX_MODELS_PER_DEVICE} models. Remove one."
_REVOKED = "The key that signed this deployment has been revoked. Deploy again."


class Assignment(Struct, frozen=True, kw_only=True):
    entry: Entry
    # The highest signed entry seen. It is `entry`, unless a bundle was loaded by hand since.
    signed: Optional[Signed]
    # Names the `edge-agent load` that made `entry`.
    ticket: Optional[str] = None
    # An `EntryState`.
    state: str = EntryState.PENDING
    reason: Optional[str] = None
    bytes_received: int = 0
    # The race that got the entry rejected, and the member that ran it.
    race: Optional[Race] = None
    member: str = ONLY
    # Why the data came through the broker, and not from the blob store.
    detour: Optional[str] = None


class Ledger(Struct, kw_only=True):
    format: int = LEDGER_FORMAT
    starts: int = 0
    keys: Tuple[Signed, ...] = ()
    assignments: Dict[str, Assignment] = {}
    # The probation of each model's active version. Stored ledgers use this field name.
    trials: Dict[str, Probation] = {}
    # The record of what the device has done, and the state of each model that it goes up to.
    changes: Optional[Changes] = None
    states: Dict[str, ModelState] = {}

    def accept(self, offered: VerifiedEntry, size: int = 0, trust: Trust | None = None) -> bool:
        """Take an entry that is later than the model's last. A repeat changes nothing."""
        entry = offered.entry
        held = self.assignments.get(entry.model)
        if is_shadow(entry.model) and self._is_later(model_of(entry.model), offered, trust):
            return False  # A host that is behind still offers a shadow that has ended.
        if held is not None and held.signed is not None:
            last = VerifiedEntry(held.entry, held.signed)
            if offered.rank == last.rank:
                return False
            has_lapsed = trust is not None and held.signed.key not in trust.deploy_keys
            if offered.recency < last.recency and not (has_lapsed and offered.rank > last.rank):
                raise TrustError(
                    f"entry {entry.sequence} for '{entry.model}' is older than {last.rank[1]}"
                )
        self._assign(Assignment(entry=entry, signed=offered.signed, bytes_received=size))
        return True

    def load_by_hand(self, entry: Entry, ticket: str) -> None:
        """Put a bundle in the place of the model's entry, until a higher entry comes."""
        held = self.assignments.get(entry.model)
        if held is not None:
            entry = replace(entry, sequence=held.entry.sequence, epoch=held.entry.epoch)
        self._assign(Assignment(entry=entry, signed=held.signed if held else None, ticket=ticket))

    def record(self, begun: Assignment, **outcome: object) -> None:
        """Record the outcome of `begun`, unless a newer entry has replaced it meanwhile."""
        held = self.assignments.get(begun.entry.model)
        if held is not None and (held.signed, held.ticket) == (begun.signed, begun.ticket):
            self.assignments[begun.entry.model] = replace(held, **outcome)

    def ends_shadow(self, model: str) -> bool:
        """Whether the model's entry is later than that of any shadow, which then ends with it."""
        shadow = self.assignments.get(shadow_of(model))
        if shadow is None or shadow.signed is None:
            return not is_shadow(model)
        return self._is_later(model, VerifiedEntry(shadow.entry, shadow.signed))

    def drop_revoked(self, trust: Trust) -> list[str]:
        """Reject the pending entries that a revoked key signed, and return their models."""
        dropped = [
            each
            for each in self.pending()
            if each.signed and each.ticket is None and trust.has_revoked(each.signed.key)
        ]
        for each in dropped:
            self.record(each, state=EntryState.REJECTED, reason=_REVOKED)
        return [each.entry.model for each in dropped]

    def disown(self) -> None:
        """Forget the entries in a clone, since they were the original's. Its models still serve."""
        self.changes = None
        self.assignments = {
            model: replace(each, signed=None, entry=replace(each.entry, sequence=0, epoch=0))
            for model, each in self.assignments.items()
            if each.state == EntryState.ACTIVE
        }

    def pending(self) -> list[Assignment]:
        return [each for each in self.assignments.values() if each.state == EntryState.PENDING]

    def _is_later(self, model: str, than: VerifiedEntry, trust: Trust | None = None) -> bool:
        """Whether the model's entry is the later one. That of a revoked key blocks nothing."""
        own = self.assignments.get(model)
        if own is None or own.signed is None or (trust and own.signed.key not in trust.deploy_keys):
            return False
        return VerifiedEntry(own.entry, own.signed).recency > than.recency

    def _assign(self, assignment: Assignment) -> None:
        model = assignment.entry.model
        others = {
            model_of(name)
            for name, each in self.assignments.items()
            if each.entry.version is not None and each.reason != _NO_ROOM
        } - {model_of(model), AGENT}
        adds_model = assignment.entry.version is not None and not is_upgrade(model)
        if adds_model and len(others) >= MAX_MODELS_PER_DEVICE:
            assignment = replace(assignment, state=EntryState.REJECTED, reason=_NO_ROOM)
        self.assignments[model] = assignment


class Retries:
    """Tracks when each model's postponed work is due again."""

    def __init__(self) -> None:
        self._failures: dict[str, int] = {}
        self._not_before: dict[str, float] = {}

    def is_due(self, model: str, now: float) -> bool:
        return now >= self._not_before.get(model, now)

    def postpone(self, model: str, now: float) -> None:
        failures = self._failures[model] = min(self._failures.get(model, 0) + 1, 10)
        self._not_before[model] = now + min(2**failures, _LONGEST_RETRY_SECONDS)

    def forget(self, model: str) -> None:
        self._failures.pop(model, None)
        self._not_before.pop(model, None)

    def hurry(self) -> None:
        """Make every retry due now, because a host or the broker is back."""
        self._failures.clear()
        self._not_before.clear()
