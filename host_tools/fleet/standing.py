"""Remembers what a target and tags were given, so that a device that joins later gets it too."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from host_tools.fleet.devices import Device
from host_tools.fleet.directory import share
from host_tools.fleet.home import Fleet, log
from host_tools.fleet.orders import Order, merge_orders, read_orders, verified_order
from sdk.places import LOCAL_DEVICE
from sdk.protocol import wire
from sdk.protocol.entries import placed_above
from sdk.protocol.messages import Entry
from sdk.protocol.records import StandingOrder


def record_standing(
    fleet: Fleet, entry: Entry, target: str | None, tags: Mapping[str, str]
) -> None:
    """Sign and publish an order. A removal is one too."""
    if target == LOCAL_DEVICE:
        return
    sign_order(fleet, entry, target, tags)
    _publish(fleet)


def record_rollback(
    fleet: Fleet, model: str, taken: Sequence[tuple[Device, Entry]], tags: Mapping[str, str]
) -> None:
    """Each order, within `tags`, now gives what most of its devices went back to. None widens."""
    orders = [each for each in read_orders(fleet) if each.given.entry.model == model]
    counts = [Counter[Entry]() for _ in orders]
    for device, entry in taken:
        for order, count in zip(orders, counts, strict=True):
            if order.covers(device.target, device.tags):
                count[entry] += 1
                break
    changed = False
    for order, count in zip(reversed(orders), reversed(counts), strict=True):
        if changed:  # It must stay above the orders that it was above.
            sign_order(fleet, order.given.entry, order.target, order.tags)
        if count and order.given.entry.version:
            sign_order(fleet, count.most_common(1)[0][0], order.target, {**order.tags, **tags})
            changed = True
    if changed:
        _publish(fleet)


def _publish(fleet: Fleet) -> None:
    if fault := share(fleet):
        log.warning("Devices that join later may not get this change. %s", fault)


def sign_order(fleet: Fleet, entry: Entry, target: str | None, tags: Mapping[str, str]) -> None:
    rivals = [each.given for each in read_orders(fleet) if each.given.entry.model == entry.model]
    if entry.catalog is None:
        known = (each.entry.catalog for each in rivals if each.entry.version == entry.version)
        entry = replace(entry, catalog=next(known, None))
    now_ms = time.time_ns() // 1_000_000
    entry = placed_above(entry, rivals[0] if rivals else None, now_ms, fleet.trust)
    signed = wire.sign(StandingOrder(entry, target, dict(tags)), fleet.deploy_key(), fleet.id)
    merge_orders(fleet, [verified_order(signed, fleet.trust)])


def standing_entries(orders: Sequence[Order], device: Device) -> list[Entry]:
    """For each model, the last of `read_orders` that was given to devices such as this one."""
    last: dict[str, Entry] = {}
    for order in orders:
        if order.covers(device.target, device.tags):
            last.setdefault(order.given.entry.model, order.given.entry)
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
