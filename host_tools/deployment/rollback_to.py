"""Chooses each device's entry in a rollback to a version that the user names."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from host_tools.connection.hub.client import HubClient
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import state_of
from host_tools.deployment.old_agents import refuse_old_agents
from host_tools.deployment.rollback_plan import undone_by_rollback
from host_tools.deployment.upload import MAX_RESTORED_BASES
from host_tools.fleet.home import log
from host_tools.retention.finding import fetch, known_versions, pick
from host_tools.retention.inventory import BLOBS, HUB, Inventory, Known
from sdk.base.progress import Progress
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.errors import InputError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry
from sdk.store.policy import RacePolicy, RunPolicy


class WayBack(NamedTuple):
    entries: dict[str, Entry]
    # The entries of the devices that are there already.
    back: dict[str, VerifiedEntry]
    # True if some device has to download the version.
    sends_files: bool = False
    notes: tuple[str, ...] = ()


def way_back_to(
    session: Session,
    hub: HubClient | None,
    peers: Sequence[Peer],
    model: str,
    digits: str,
    progress: Progress,
    *,
    named: bool,
) -> WayBack:
    """Return the entries, with the version's files on this host if a device lacks them."""
    inventory = Inventory(session, hub)
    versions = known_versions(inventory, model, progress)
    known = pick(versions, digits, model)
    fitting = [peer for peer in peers if peer.device.target in known.targets]
    others = sorted({peer.device.target for peer in peers} - known.targets)
    built_for = f"{short(known.version)} was deployed to {' and '.join(sorted(known.targets))}"
    if not fitting or (named and others):
        raise InputError(
            f"{built_for} devices, and not to {' or '.join(others)}, so nothing was changed. "
            f"`edge versions {model}` shows each version's target."
        )
    entries = {peer.device.name: _entry(peer, known) for peer in fitting}
    lacking = [peer for peer in fitting if peer.device.name not in known.holders]
    notes = [f"{built_for} devices, so nothing changes on {it} devices." for it in others]
    if lacking:
        fetch(inventory, known, progress)
        _fetch_bases(inventory, versions, lacking, progress)
        release = session.version_store.release(known.version)
        for require in {entries[peer.device.name].require for peer in lacking}:
            alike = (peer for peer in lacking if entries[peer.device.name].require == require)
            refuse_old_agents(alike, release, require)
        if any(_policy(peer, known) is None for peer in lacking):
            notes.append(
                f"The options that {short(known.version)} was deployed with are not on record, so "
                "it gets none, such as --require."
            )
    back = {
        peer.device.name: current
        for peer in fitting
        if (current := peer.entries.get(model))
        and current.entry.version == known.version
        and state_of(peer, current)[0] == EntryState.ACTIVE
    }
    return WayBack(entries, back, bool(lacking), tuple(notes))


def _fetch_bases(
    inventory: Inventory, versions: Sequence[Known], peers: Sequence[Peer], progress: Progress
) -> None:
    """Fetch from the hub what most devices run, for deltas. `Uploader` asks only a blob store."""
    names = {peer.device.name for peer in peers}
    bases = [each for each in versions if HUB in each.places and names & {*each.running}]
    for base in sorted(bases, key=lambda each: -len(each.running))[:MAX_RESTORED_BASES]:
        try:
            fetch(inventory, base, progress)
        except InputError as error:
            log.warning("Devices on %s get whole files. %s", short(base.version), error)


def _entry(peer: Peer, known: Known) -> Entry:
    entry = Entry(known.model, 0, known.version, undoes=undone_by_rollback(peer, known.model))
    entry = (_policy(peer, known) or RunPolicy()).applied_to(entry)
    if held := known.holders.get(peer.device.name):  # It may have had options of its own.
        # A report has no catalog of a previous version, and a device that joins later needs one.
        catalog = held.catalog or known.places.get(BLOBS) or known.places.get(HUB)
        entry = replace(RacePolicy.of(held).applied_to(entry), catalog=catalog)
    return entry


def _policy(peer: Peer, known: Known) -> RunPolicy | None:
    """Return the options with which the version was last deployed to the device's target."""
    for record in known.records:
        if record.target == peer.device.target and record.policy:
            return record.policy
    last = known.use.entry if known.use else next(iter(known.holders.values()), None)
    if isinstance(last, Entry):
        return replace(RunPolicy.of(last), allow_interface_change=False)
    return RacePolicy.of(last).applied_to(RunPolicy()) if last else None
