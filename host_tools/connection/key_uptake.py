"""Reads the devices' key lists before a change of keys, and confirms the change afterwards."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import all_devices
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.sync import refresh, share
from sdk.errors import LinkError
from sdk.protocol.features import KEY_LISTS
from sdk.protocol.trust import Trust

_CONFIRM_SECONDS = 20
_NAMED_DEVICES = 5


class Uptake(NamedTuple):
    # Why the key list is not in force on every device that is online.
    fault: str | None = None
    notes: tuple[str, ...] = ()


@contextmanager
def broker_session(fleet: Fleet, *, read_only: bool) -> Iterator[Session]:
    """Open a session with the devices on the fleet's broker.

    Devices behind ssh are left out: only this host deploys to them, and it waits for each.
    """
    broker = fleet.settings.broker
    remote = (each for each in all_devices(fleet) if not (each.is_local or each.tunnel_port))
    peers = [Peer(each) for each in remote] if broker else []
    with (
        open_history(fleet) as history,
        closing(Session(fleet, history, peers, read_only=read_only)) as session,
    ):
        if broker and peers:
            session.add_route(broker, peers)
            session.start()
        yield session


def catch_up(fleet: Fleet) -> str | None:
    """Learn the broker's and the devices' key lists. Return why this home is behind, if it is."""
    if not refresh(fleet):
        return None
    # A failed link is reported later, when the command publishes. This session is read-only, so
    # that it does not republish the entries of a key that is about to be revoked.
    with suppress(LinkError), broker_session(fleet, read_only=True) as session:
        return next(filter(None, (peer.home_behind for peer in session.peers.values())), None)
    return None


def spread(fleet: Fleet) -> Uptake:
    """Publish the key list, and wait until each device that is online holds it."""
    if fault := share(fleet):
        return Uptake(fault)
    try:
        with broker_session(fleet, read_only=False) as session:
            peers = list(session.peers.values())

            def lagging() -> list[Peer]:
                return [peer for peer in peers if peer.present and not _holds(peer, fleet.trust)]

            session.wait_while_it_shrinks(lambda: len(lagging()), _CONFIRM_SECONDS)
    except LinkError as error:
        return Uptake(f"{error} Repeat this command to see whether they have been told.")
    notes = []
    if offline := [
        peer for peer in peers if not (peer.present or _reports_latest_list(peer, fleet.trust))
    ]:
        notes.append(f"Offline, and told on connecting: {_names(offline)}.")
    if silent := [peer for peer in peers if peer.present and _is_old(peer)]:
        notes.append(
            f"The agent of {_names(silent)} is too old to confirm it. Upgrade with `edge device "
            "add NAME`."
        )
    if late := lagging():
        fault = (
            f"The new key list has not taken hold on {_names(late)}. Repeat this command. If that "
            "fails too, this EDGE_HOME is behind: use the one in which keys were last changed."
        )
    return Uptake(fault, tuple(notes))


def _holds(peer: Peer, trust: Trust) -> bool:
    """Whether the device has the latest key list. An old agent can only show that it trusts us."""
    if _is_old(peer):
        return peer.online and not peer.is_ahead(trust)
    return _reports_latest_list(peer, trust)


def _reports_latest_list(peer: Peer, trust: Trust) -> bool:
    return peer.report is not None and trust.chain[-1] in peer.report.keys


def _is_old(peer: Peer) -> bool:
    return peer.report is not None and not peer.has(KEY_LISTS)


def _names(peers: list[Peer]) -> str:
    more = len(peers[_NAMED_DEVICES:])
    shown = ", ".join(peer.device.name for peer in peers[:_NAMED_DEVICES])
    return f"{shown} and {more} more" if more else shown
