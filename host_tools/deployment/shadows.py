"""Finds the shadow that a device has or is getting, from its entries and its report. No I/O."""

from host_tools.connection.session.peer import Peer
from host_tools.deployment.delivery import state_of
from host_tools.deployment.rollback_plan import as_order
from sdk.base.formats import shadow_of
from sdk.base.states import EntryState
from sdk.protocol.messages import Entry
from sdk.store.policy import RacePolicy


def has_shadow(peer: Peer, model: str) -> bool:
    """Whether there is anything to drop, even a shadow that was rejected or is still pending."""
    known, report = peer.entries.get(shadow_of(model)), peer.model(shadow_of(model))
    return bool((known and known.entry.version) or (report and report.state != EntryState.REMOVED))


def promotion(peer: Peer, model: str) -> Entry | None:
    """Return the entry that makes the device's shadow active, with the shadow's own options."""
    known, report = peer.entries.get(shadow_of(model)), peer.model(shadow_of(model))
    if known is not None and known.entry.version is None:
        return None
    if known and state_of(peer, known)[0] in (EntryState.SHADOW, EntryState.PENDING):
        return as_order(known.entry, model)
    if report is None or (held := report.active) is None:
        return None
    # The device may not have heard yet of a later deployment, which ends its shadow.
    own = peer.entries.get(model)
    is_ending = own and not known and state_of(peer, own)[0] == EntryState.PENDING
    if is_ending and own and own.entry.version != held.version:
        return None
    return RacePolicy.of(held).applied_to(Entry(model, 0, held.version, held.catalog))
