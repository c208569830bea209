"""Updates the ledger from a desired-state document. It uses neither network nor clock."""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

from agent.state.ledger import Assignment, Ledger
from agent.state.removals import Removals
from sdk.base.formats import model_of
from sdk.base.states import EntryState
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.entries import verified_entries
from sdk.protocol.messages import Entry
from sdk.protocol.trust import Refuse, Trust


def take_entries(
    ledger: Ledger,
    removals: Removals,
    entries: Sequence[Signed],
    trust: Trust,
    device: str,
    size: int,
    refuse: Refuse,
) -> list[Entry]:
    """Verify the entries, record them in the ledger, and return those that are new.

    A finished removal is in the ledger, and so in reports, for as long as the document names its
    model. That is how a host which missed the removal learns of it.
    """
    held = {each.signed: model for model, each in ledger.assignments.items()}
    named = {held[signed] for signed in entries if signed in held}
    new, accepted = [signed for signed in entries if signed not in held], []
    if any(trust.has_revoked(signed.key) for signed in new):
        refuse(TrustError("an entry is signed by a revoked key"))
    for offered in verified_entries(new, trust, device, refuse):
        for name in {offered.entry.model, model_of(offered.entry.model)}:
            named.add(name)
            recall_removal(ledger, removals, name)
        try:
            if ledger.accept(offered, size, trust):
                accepted.append(offered.entry)
        except TrustError as error:
            refuse(error)
    _archive_removals(ledger, removals, named, trust)
    return accepted


def recall_removal(ledger: Ledger, removals: Removals, model: str) -> None:
    """Restore a model's archived removal to the ledger, so that a new entry must outrank it."""
    if model not in ledger.assignments and (signed := removals.find(model)) is not None:
        with suppress(TrustError):
            entry = wire.decode(signed.payload.encode(), Entry)
            ledger.assignments[model] = Assignment(
                entry=entry, signed=signed, state=EntryState.REMOVED
            )


def _archive_removals(ledger: Ledger, removals: Removals, named: set[str], trust: Trust) -> None:
    """Move finished removals out of the ledger.

    The latest stays, so that a host with a slow clock knows which sequence it must exceed.
    """
    keys = trust.deploy_keys
    finished = sorted(
        ((each.signed.key in keys, each.entry.sequence), model, each.signed)
        for model, each in ledger.assignments.items()
        if each.state == EntryState.REMOVED and each.signed is not None
    )
    spent = {model: signed for _, model, signed in finished[:-1] if model not in named}
    if spent and removals.keep(spent):
        for model in spent:
            del ledger.assignments[model]
