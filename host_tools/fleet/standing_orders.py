"""Remembers what a target and tags were given, so that a device that joins later gets it too."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from host_tools.base.times import now_ms
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet, log
from host_tools.fleet.order_store import (
    SavedOrder,
    merge_orders,
    read_orders,
    spent_removals,
    verified_order,
)
from host_tools.fleet.sync import share
from sdk.base.formats import is_shadow, model_of, shadow_of
from sdk.base.paths import LOCAL_DEVICE
from sdk.protocol import wire
from sdk.protocol.entries import placed_above
from sdk.protocol.messages import Entry
from sdk.protocol.records import StandingOrder, Sweep

_SWEEP_AT = 16
# A sweep travels as the removal of this name, which hosts of the first release pass on.
_SWEEPER = "edgeship.sweep"


def record_standing(
    fleet: Fleet, entry: Entry, target: str | None, tags: Mapping[str, str]
) -> None:
    """Sign and publish a standing order, which may also be a removal."""
    if target == LOCAL_DEVICE:
        return
    sign_order(fleet, entry, target, tags)
    _publish(fleet)


def record_rollback(
    fleet: Fleet, model: str, taken: Sequence[tuple[Device, Entry]], tags: Mapping[str, str]
) -> None:
    """Set each order, within `tags`, to the version that most of its devices rolled back to.

    No order comes to cover more devices than it did.
    """
    orders = [each for each in read_orders(fleet) if each.given.entry.model == model]
    counts = [Counter[Entry]() for _ in orders]
    for device, entry in taken:
        for order, count in zip(orders, counts, strict=True):
            if order.covers(device.target, device.tags):
                count[entry] += 1
                break
    changed = False
    for order, count in zip(reversed(orders), reversed(counts), strict=True):
        if changed:  # Re-sign it, so that it still outranks the older orders.
            sign_order(fleet, order.given.entry, order.target, order.tags)
        if count and order.given.entry.version:
            sign_order(fleet, count.most_common(1)[0][0], order.target, {**order.tags, **tags})
            changed = True
    if changed:
        _publish(fleet)


def record_promotion(
    fleet: Fleet, model: str, given: Sequence[Entry], target: str | None, tags: Mapping[str, str]
) -> None:
    """Within the selection, turn each order for a promoted shadow into one for the model."""
    promoted = {entry.version: entry for entry in given}
    orders = [
        order
        for order in reversed(read_orders(fleet))
        if order.model == shadow_of(model)
        and order.given.entry.version in promoted
        and target in (None, order.target)
        and all(order.tags.get(key, value) == value for key, value in tags.items())
    ]
    for order in orders:
        shadow = order.given.entry
        entry = replace(promoted[shadow.version], catalog=shadow.catalog)
        sign_order(fleet, entry, order.target, {**order.tags, **tags})
    if orders:
        _publish(fleet)


def _publish(fleet: Fleet) -> None:
    if fault := share(fleet):
        log.warning("Devices that join later may not get this change. %s", fault)


def sign_order(fleet: Fleet, entry: Entry, target: str | None, tags: Mapping[str, str]) -> None:
    orders, now = read_orders(fleet), now_ms()
    if entry.catalog is None:
        given = (each.given.entry for each in orders if each.model == entry.model)
        known = (each.catalog for each in given if each.version == entry.version)
        entry = replace(entry, catalog=next(known, None))
    new, model = _sweep(fleet, orders, now), model_of(entry.model)
    # Outrank the removals too, or a slow clock could put the order among those that are swept.
    rivals = (
        it.given for it in orders if model_of(it.model) == model or not it.given.entry.version
    )
    entry = placed_above(entry, next(rivals, None), now, fleet.trust)
    new.append(StandingOrder(entry, target, dict(tags)))
    shadows = (it for it in orders if it.model == shadow_of(model) and it.given.entry.version)
    if entry.model == model and any(shadows):  # As on a device, it ends the shadow.
        ending = Entry(shadow_of(model), entry.sequence, None, epoch=entry.epoch)
        new.append(StandingOrder(ending, target, dict(tags)))
    signed = (wire.sign(each, fleet.deploy_key(), fleet.id) for each in new)
    merge_orders(fleet, [verified_order(each, fleet.trust) for each in signed])


def _sweep(fleet: Fleet, orders: Sequence[SavedOrder], now: int) -> list[StandingOrder]:
    """Once removals pile up, return one sweep order that replaces the older half of them."""
    spent = spent_removals(orders)
    if len(spent) < _SWEEP_AT:
        return []
    up_to = min(spent[_SWEEP_AT // 2].given.entry.sequence, now)
    up_to = max([up_to, *(each.sweep.up_to for each in orders if each.sweep)])
    spares = sorted({each.model for each in orders if each.given.entry.version})
    last = next((each.given for each in orders if each.sweep), None)
    entry = placed_above(Entry(_SWEEPER, 0, None), last, up_to + 1, fleet.trust)
    return [StandingOrder(entry, sweep=Sweep(up_to, tuple(spares)))]


def standing_entries(orders: Sequence[SavedOrder], device: Device) -> list[Entry]:
    """Return each model's latest standing order that covers the device, unless it is a removal."""
    last: dict[str, Entry] = {}
    for order in orders:
        # The latest comes first, and a later order for a model has ended its shadow.
        has_ended = is_shadow(order.model) and model_of(order.model) in last
        if order.covers(device.target, device.tags) and not has_ended:
            last.setdefault(order.model, order.given.entry)
    return [last[model] for model in sorted(last) if last[model].version]


def is_ordered_within(
    fleet: Fleet, model: str, target: str | None, tags: Mapping[str, str]
) -> bool:
    """Whether an order gives `model` to devices that are all of `target`, and have the `tags`."""
    return any(
        order.given.entry.model == model
        and order.given.entry.version is not None
        and target in (None, order.target)
        and tags.items() <= order.tags.items()
        for order in read_orders(fleet)
    )


def standing_versions(fleet: Fleet) -> set[str]:
    return {version for each in read_orders(fleet) if (version := each.given.entry.version)}
