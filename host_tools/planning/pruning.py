"""Finds and removes the models, shadows and standing orders that a fleet file leaves out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from host_tools.connection.session.peer import Peer
from host_tools.deployment.delivery import state_of
from host_tools.deployment.preview.changes import Action, Standing
from host_tools.deployment.preview.orders import Reach
from host_tools.deployment.preview.survey import has_order
from host_tools.deployment.rollback_plan import as_order
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import SavedOrder, read_orders
from host_tools.fleet.standing_orders import sign_order
from host_tools.planning.tables import Wanted
from sdk.base.formats import is_shadow, is_upgrade, model_of
from sdk.base.states import EntryState
from sdk.protocol.messages import Entry


def reaches(wanted: Iterable[Wanted]) -> set[Reach]:
    """Return the standing orders that the file asks for."""
    ordering = (each for each in wanted if has_order(each.plan))
    return {Reach.of(each.entry_name, each.plan.target, each.plan.tags) for each in ordering}


def names_to_keep(wanted: Iterable[Wanted]) -> dict[str, set[str]]:
    """Return the models and shadows that the file has for each device.

    A shadow needs its model. So does a device that a table may have left out by mistake.
    """
    kept: dict[str, set[str]] = defaultdict(set)
    for each in wanted:
        for device in (*each.plan.chosen, *each.other_targets):
            kept[device.name] |= {each.entry_name, each.name}
    return dict(kept)


def left_out_on(peer: Peer, kept: Collection[str]) -> dict[str, Standing]:
    """Return what the device has, or is getting, beside the `kept` names."""
    found = {}
    for name in sorted({*peer.entries, *(peer.report.models if peer.report else ())}):
        if name not in kept and not is_upgrade(name) and (standing := _removal(peer, name)):
            found[name] = standing
    # A shadow goes with its model.
    return {it: each for it, each in found.items() if not (is_shadow(it) and model_of(it) in found)}


def _removal(peer: Peer, name: str) -> Standing | None:
    known, report = peer.entries.get(name), peer.model(name)
    if known and known.entry.version:
        return Standing(Action.REMOVE)
    if report is None or report.active is None:
        return None
    if known is None and is_shadow(name):  # A later entry of its model has ended it.
        known = peer.entries.get(model_of(name))
    state, reason = state_of(peer, known) if known else (None, None)
    return (
        Standing(Action.WAITING, reason) if state == EntryState.PENDING else Standing(Action.REMOVE)
    )


def left_out_orders(orders: Iterable[SavedOrder], own: Iterable[Reach]) -> list[SavedOrder]:
    """Return the orders that reach any device beyond those that the file gives their model."""
    by_model = defaultdict(list)
    for reach in own:
        by_model[model_of(reach.model)].append(reach)

    def is_kept(order: SavedOrder) -> bool:
        rivals = by_model[model_of(order.model)]
        return any(
            order.model in (it.model, model_of(it.model)) and it.includes(order) for it in rivals
        )

    return [each for each in orders if each.given.entry.version and not is_kept(each)]


def drop_orders(fleet: Fleet, dropped: Sequence[SavedOrder], own: Collection[Reach]) -> None:
    """Sign a removal for each order, and then put the file's own orders above those again."""
    models = {model_of(each.model) for each in dropped}
    related = [each for each in read_orders(fleet) if model_of(each.model) in models]
    left_out = {each.given.signed for each in left_out_orders(related, own)}
    for order in dropped:
        sign_order(fleet, Entry(order.model, 0, None), order.target, order.tags)
    for order in reversed(related):
        if order.given.entry.version and order.given.signed not in left_out:
            sign_order(fleet, as_order(order.given.entry), order.target, order.tags)


def emptied(removals: Mapping[str, Mapping[str, Standing]], kept: Collection[str]) -> list[str]:
    """Return the devices that lose a model, and that no table has."""
    losing = (it for it, own in removals.items() if Standing(Action.REMOVE) in own.values())
    return [name for name in losing if name not in kept]
