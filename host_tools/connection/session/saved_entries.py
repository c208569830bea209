"""Saves each device's entries in the home, so that they survive if the broker loses them."""

from contextlib import suppress

from host_tools.connection.session.peer import Peer
from host_tools.fleet.history import History
from host_tools.fleet.home import Fleet
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.entries import claimed_entries
from sdk.protocol.messages import Desired
from sdk.protocol.trust import Trust


def recall(peer: Peer, fleet: Fleet, history: History) -> Peer:
    """Give `peer` what this home last knew of its device."""
    last = history.last_report(peer.device)
    fleet.learn_keys(last.report.keys if last else ())
    _take_stored(peer, history.retained(peer.device), fleet.trust)
    if last is not None:
        peer.take_report(last.report, fleet.trust)
    return peer


def remember(peer: Peer, trust: Trust, history: History) -> None:
    """Save the peer's entries, merged with what other commands have saved meanwhile."""
    with history.batch():
        row = history.retained(peer.device)
        _take_stored(peer, row, trust)
        if (entries := peer.entries_to_save()) != peer.stored:
            desired = wire.encode(Desired(entries=entries))
            history.keep_retained(peer.device, desired, row[1] if row else None)
            peer.stored = entries


def _take_stored(peer: Peer, row: tuple[bytes, bytes | None] | None, trust: Trust) -> None:
    """Load the saved entries whose keys are still trusted. They were verified before saving."""
    stored: tuple[Signed, ...] = ()
    with suppress(TrustError):  # A damaged row is as good as none.
        stored = wire.decode(row[0], Desired).entries if row else ()
    seen, keys = set(peer.stored), trust.deploy_keys
    peer.take(claimed_entries(each for each in stored if each not in seen and each.key in keys))
    peer.stored = stored
