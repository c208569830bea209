"""Brings the ledger into line with what the launcher has done. It does no I/O."""

from __future__ import annotations

from contextlib import suppress

from agent.state.ledger import Ledger
from agent.upgrades.record import Launch, Record
from sdk.base.formats import AGENT
from sdk.base.states import EntryState
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry
from sdk.protocol.trust import Trust

_REPLACED = "The agent that was installed over ssh has taken its place."


def resume(ledger: Ledger, record: Record, launch: Launch, trust: Trust, device: str) -> None:
    ledger.starts = max(ledger.starts, record.starts + 1)
    # An emptied store must not let an older entry in again.
    if record.last and (AGENT not in ledger.assignments or record.last.key in trust.deploy_keys):
        with suppress(TrustError):
            entry = wire.verify(record.last, Entry, trust.sealing_keys, trust.fleet, device)
            ledger.accept(VerifiedEntry(entry, record.last), trust=trust)
    if (held := ledger.assignments.get(AGENT)) is None or held.state == EntryState.REJECTED:
        return
    version, failure = held.entry.version, record.failure
    if held.entry.installation != launch.platform.installation:
        if held.state != EntryState.PENDING:
            ledger.record(held, state=EntryState.REMOVED, reason=_REPLACED)
    elif version is not None and version == launch.version:
        is_done = not launch.on_trial and record.confirmed and record.confirmed.entry == held.signed
        ledger.record(held, state=EntryState.ACTIVE if is_done else EntryState.PENDING, reason=None)
    elif failure and (held.signed, version) == (record.last, failure.version):
        ledger.record(held, state=EntryState.ROLLED_BACK, reason=failure.reason)
    elif held.state == EntryState.ACTIVE:
        ledger.record(held, state=EntryState.ROLLED_BACK, reason=launch.problem)
    if held.signed and trust.has_revoked(held.signed.key):
        ledger.drop_revoked(trust)
