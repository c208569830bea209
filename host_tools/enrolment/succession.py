"""What a key that is about to be revoked has signed, and taking that over."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

from host_tools.fleet.connection.peer import Peer
from host_tools.fleet.connection.session import Session
from host_tools.fleet.delivery import leave, state_of
from host_tools.fleet.devices import all_devices
from host_tools.fleet.directory import sync
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.orders import read_orders
from host_tools.fleet.standing import sign_order

_PUBLISH_SECONDS = 60


@dataclass(frozen=True)
class KeyDeployments:
    # By model: the devices that run what the key deployed, and those that had yet to get it.
    serving: dict[str, list[str]]
    pending: dict[str, list[str]]
    # The models that devices which join later were to get by its orders.
    standing: list[str]
    # What is pending or standing now bears the owner's signature. Otherwise it is void.
    adopted: bool


def settle_deployments(fleet: Fleet, keys: Collection[str], *, adopt: bool) -> KeyDeployments:
    """Devices behind ssh are left out: only this host deploys to them, and it waits for each."""
    orders = read_orders(fleet)
    standing = {each.given.entry.model for each in orders if each.given.signed.key in keys}
    deployments = KeyDeployments({}, {}, sorted(standing), adopt)
    if adopt:
        for order in reversed(orders):  # The others too, so that their order stays.
            if order.given.entry.model in standing:
                sign_order(fleet, order.given.entry, order.target, order.tags)
        sync(fleet)
    peers = [Peer(each) for each in all_devices(fleet) if not (each.is_local or each.tunnel_port)]
    if fleet.settings.broker is None or not peers:
        return deployments
    with (
        open_history(fleet) as history,
        closing(Session(fleet, history, peers, read_only=not adopt)) as session,
    ):
        session.add_route(fleet.settings.broker, peers)
        session.start()
        for peer in peers:
            for model, known in peer.entries.items():
                state = state_of(peer, known)[0] if known.signed.key in keys else None
                if state in ("active", "pending"):
                    found = deployments.serving if state == "active" else deployments.pending
                    found.setdefault(model, []).append(peer.device.name)
        for model, names in deployments.pending.items() if adopt else ():
            waiting = (session.peers[name] for name in names)
            sent = {p.device.name: session.assign(p, p.entries[model].entry) for p in waiting}
            leave(session, sent, _PUBLISH_SECONDS)
    return deployments
