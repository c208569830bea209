"""Finds what devices and standing orders need, from entries and reports."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from host_tools.artifacts.retention import ASKED, HELD, ORDERED, Needs
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.saved_entries import recall
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import Fleet, log
from host_tools.fleet.order_store import read_orders
from sdk.base.formats import model_of
from sdk.base.text import one_line
from sdk.errors import BusyError
from sdk.limits import NEW_VERSION_SECONDS
from sdk.protocol.entries import claimed_entries
from sdk.protocol.messages import Entry, Installed

# Up to this many devices, reading what each one needs takes no noticeable time.
_FEW_DEVICES = 100


def needs_of(fleet: Fleet, peers: Iterable[Peer]) -> Needs:
    """`peers` must be the whole fleet."""
    peers = list(peers)
    orders = [each.given.entry for each in read_orders(fleet)]
    asked = [entry for peer in peers for entry in _entries(peer)]
    held = [pair for peer in peers for pair in installed_on(peer)]
    held += [(it.model, it.wave.before) for it in asked if it.wave and it.wave.before]
    named: list[tuple[str, Entry | Installed, str]] = [
        *((model, each, HELD) for model, each in held),
        *((each.model, each, ORDERED) for each in orders),
        *((each.model, each, ASKED) for each in asked),
    ]
    models = frozenset(model_of(model) for model, each, _ in named if each.version)
    # Without a single device, the roster may have been lost.
    is_known = bool(peers) and all(peer.report or peer.entries for peer in peers)
    return Needs(
        {each.version: why for _, each, why in named if each.version},
        models if is_known else None,
        frozenset((it.version, it.catalog) for _, it, _ in named if it.version and it.catalog),
    )


def installed_on(peer: Peer) -> Iterator[tuple[str, Installed]]:
    """Yield each version that the device holds, with the name that it reports it under."""
    for name, report in peer.report.models.items() if peer.report else ():
        yield from ((name, each) for each in (report.active, report.previous) if each)


def whole_fleet(session: Session) -> list[Peer]:
    """Return every device. Of those outside the session, this home's last knowledge counts."""
    fleet = session.fleet
    return [
        session.peers.get(device.name) or recall(Peer(device), fleet, session.history)
        for device in all_devices(fleet)
    ]


def tidy_host(session: Session) -> None:
    """Delete this host's versions that nothing needs. In a large fleet, once a day will do."""
    stamp = session.fleet.folder / "versions.tidied"
    with suppress(OSError, ValueError):
        if 0 <= time.time() - float(stamp.read_text()) < NEW_VERSION_SECONDS:
            return
    try:
        peers = whole_fleet(session)
        session.version_store.folders.tidy(needs_of(session.fleet, peers))
        if len(peers) > _FEW_DEVICES:
            stamp.write_text(str(time.time()))
    except (BusyError, OSError) as error:  # The command's own work is done.
        log.warning("Old versions were not cleaned up: %s", one_line(error))


def _entries(peer: Peer) -> Iterator[Entry]:
    """The device's entries, also those that it still follows although their key is revoked."""
    reports = peer.report.models.values() if peer.report else ()
    seen = {each.entry for each in reports if each.entry}
    seen.update(peer.retained.entries if peer.retained else ())
    others = claimed_entries(seen - {each.signed for each in peer.entries.values()})
    return (each.entry for each in (*peer.entries.values(), *others))
