"""Lists the deployments of a key that is about to be revoked, and re-signs them for --adopt."""

from collections.abc import Collection
from dataclasses import dataclass

from host_tools.connection.key_uptake import broker_session
from host_tools.deployment.delivery import state_of, wait_until_published
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import sign_order
from host_tools.fleet.sync import sync
from sdk.base.formats import is_upgrade
from sdk.base.states import EntryState

_PUBLISH_SECONDS = 60


@dataclass(frozen=True)
class KeyDeployments:
    # For each model, the devices that run what the key deployed.
    serving: dict[str, list[str]]
    # For each model, the devices that had not yet installed what the key deployed.
    pending: dict[str, list[str]]
    # The models for which the key had signed a standing order.
    standing: list[str]
    # True if the owner re-signed the pending deployments and standing orders. If not, they are
    # void.
    adopted: bool


def settle_deployments(fleet: Fleet, keys: Collection[str], *, adopt: bool) -> KeyDeployments:
    orders = read_orders(fleet)
    standing = {each.given.entry.model for each in orders if each.given.signed.key in keys}
    deployments = KeyDeployments({}, {}, sorted(standing), adopt)
    if adopt:
        for order in reversed(orders):  # Re-sign other keys' orders too, to keep their sequence.
            if order.given.entry.model in standing:
                sign_order(fleet, order.given.entry, order.target, order.tags)
        sync(fleet)
    with broker_session(fleet, read_only=not adopt) as session:
        for peer in session.peers.values():
            for model, known in peer.entries.items():
                state = state_of(peer, known)[0] if known.signed.key in keys else None
                # Code is never signed again unseen. Status tells of an agent whose key is revoked.
                if state in (EntryState.ACTIVE, EntryState.PENDING) and not is_upgrade(model):
                    found = (
                        deployments.serving if state == EntryState.ACTIVE else deployments.pending
                    )
                    found.setdefault(model, []).append(peer.device.name)
        # Signing a model's entry again ends its shadow, so that is read first and signed after.
        known_by = {name: dict(peer.entries) for name, peer in session.peers.items()}
        for model, names in sorted(deployments.pending.items()) if adopt else ():
            sent = {
                it: session.assign(session.peers[it], known_by[it][model].entry) for it in names
            }
            wait_until_published(session, sent, _PUBLISH_SECONDS)
    return deployments
