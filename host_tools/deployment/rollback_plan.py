"""Chooses each device's version in a rollback, from entries and reports. No I/O.

A rollback undoes the last deployment, once. Its entries are marked, and a device with a marked
entry keeps that version. So a repeated rollback finishes the job, and never returns to the version
that was undone.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.deployment.delivery import state_of
from sdk.base.states import EntryState
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, Installed, Undone
from sdk.store.policy import RacePolicy, RunPolicy


def rollback_entries(peers: Sequence[Peer], model: str, *, named: bool) -> dict[str, Entry]:
    """Return the rollback entry of each device that has a version to return to.

    Unless the devices were `named`, one that has no such version follows the others of its target.
    """
    entries = _to_earlier_versions(peers, model)
    # If this host lacks a version's files, other devices can get them through the same catalog.
    catalogs = {each.version: each.catalog for each in entries.values() if each.catalog}
    if not named:
        entries |= _for_latecomers(peers, model, entries)
    return {
        name: replace(each, catalog=catalogs.get(each.version)) for name, each in entries.items()
    }


def as_order(entry: Entry, model: str | None = None) -> Entry:
    """Return the entry without the fields that are specific to one device or one moment."""
    entry = replace(entry, model=model or entry.model)
    return replace(entry, sequence=0, epoch=0, source=None, wave=None, undoes=None)


def asks_for(entry: Entry, wanted: Entry) -> bool:
    """Whether an entry or an order gives the `wanted` version, with the same options."""
    is_same = (entry.model, entry.version) == (wanted.model, wanted.version)
    return is_same and RunPolicy.of(entry) == RunPolicy.of(wanted)


def last_rollback(peer: Peer, model: str) -> VerifiedEntry | None:
    """Return the device's entry if it is a rollback, and no bundle was loaded by hand since."""
    known = peer.entries.get(model)
    if known and known.entry.undoes and state_of(peer, known)[0] != EntryState.SUPERSEDED:
        return known
    return None


def _to_earlier_versions(peers: Sequence[Peer], model: str) -> dict[str, Entry]:
    entries = {}
    for peer in peers:
        if known := last_rollback(peer, model):
            entries[peer.device.name] = known.entry
        elif to := _version_before(peer, model):
            entry = Entry(model, 0, to.version, to.catalog, undoes=undone_by_rollback(peer, model))
            entries[peer.device.name] = RacePolicy.of(to).applied_to(entry)
    return entries


def _for_latecomers(
    peers: Sequence[Peer], model: str, entries: Mapping[str, Entry]
) -> dict[str, Entry]:
    """Give each device that runs no other version the one that most of its target roll back to.

    A device with no version yet would otherwise go on to install the one that is being undone.
    """
    counts: dict[str, Counter[Entry]] = defaultdict(Counter)
    for peer in peers:
        if (entry := entries.get(peer.device.name)) and entry.version:
            counts[peer.device.target][replace(as_order(entry), catalog=None)] += 1
    usual = {target: count.most_common(1)[0][0] for target, count in counts.items()}
    found = {}
    for peer in peers:
        if peer.device.name not in entries and (entry := usual.get(peer.device.target)):
            active = _active(peer, model)
            if active is None or active.version == entry.version:
                found[peer.device.name] = replace(entry, undoes=undone_by_rollback(peer, model))
    return found


def _version_before(peer: Peer, model: str) -> Installed | None:
    report, last = peer.model(model), peer.entries.get(model)
    if report is None or report.active is None:
        return None
    if last is None or last.entry.version == report.active.version:
        return report.previous
    # In these states the device never ran the version being undone, or has left it by itself.
    is_back = state_of(peer, last)[0] in (
        EntryState.PENDING,
        EntryState.REJECTED,
        EntryState.ROLLED_BACK,
    )
    return report.active if is_back else report.previous


def undone_by_rollback(peer: Peer, model: str) -> Undone:
    known = peer.entries.get(model)
    if known is None:
        return Undone()
    return known.entry.undoes or Undone(known.entry.version, known.entry.wave)


def _active(peer: Peer, model: str) -> Installed | None:
    report = peer.model(model)
    return report.active if report else None
