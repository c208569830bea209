"""This host's copy of the standing orders: what each target and tags were last given."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from host_tools.fleet.home import Fleet
from sdk.base.files import write_atomically
from sdk.base.locks import locked
from sdk.bundle.signing import Signed
from sdk.errors import EdgeError, TrustError
from sdk.limits import MAX_LISTED_REMOVALS, MAX_MESSAGE_BYTES
from sdk.protocol import wire
from sdk.protocol.entries import VerifiedEntry, check_epoch
from sdk.protocol.records import FleetDocument, StandingOrder, Sweep
from sdk.protocol.trust import Trust


class SavedOrder(NamedTuple):
    given: VerifiedEntry
    target: str | None
    tags: Mapping[str, str]
    sweep: Sweep | None = None

    @property
    def model(self) -> str:
        return self.given.entry.model

    def covers(self, target: str | None, tags: Mapping[str, str]) -> bool:
        return self.target in (None, target) and self.tags.items() <= tags.items()


def verified_order(signed: Signed, trust: Trust) -> SavedOrder:
    order = wire.verify(signed, StandingOrder, trust.deploy_keys, trust.fleet)
    given = VerifiedEntry(check_epoch(order.entry, trust), signed)
    return SavedOrder(given, order.target, order.tags, order.sweep)


def orders_path(fleet: Fleet) -> Path:
    return fleet.folder / "standing.json"


def read_orders(fleet: Fleet) -> list[SavedOrder]:
    """Return the standing orders, latest first, except those that a revoked key signed."""
    try:
        items = wire.decode(orders_path(fleet).read_bytes(), FleetDocument).items
    except FileNotFoundError:
        return []
    except TrustError as cause:
        raise TrustError(f"In {orders_path(fleet)}, {cause} If damaged, move it aside.") from cause
    orders = []
    for signed in items:
        with suppress(TrustError):
            orders.append(verified_order(signed, fleet.trust))
    return orders


def ordered_models(fleet: Fleet) -> set[str]:
    return _live_models(read_orders(fleet))


def spent_removals(orders: Sequence[SavedOrder]) -> list[SavedOrder]:
    """Return the removals of models that no order deploys, which only void hosts' old copies."""
    live = _live_models(orders)
    return [each for each in orders if each.model not in live and each.sweep is None]


def merge_orders(fleet: Fleet, offered: Iterable[SavedOrder]) -> None:
    with locked(fleet.folder / "standing.lock", timeout=30):
        fleet.reload()  # Otherwise, orders signed under a newer key list would be dropped.
        saved = read_orders(fleet)
        kept = _in_force([*saved, *offered])
        if kept == saved:
            return
        data = wire.encode(FleetDocument(tuple(each.given.signed for each in kept)))
        if len(data) > MAX_MESSAGE_BYTES:
            raise EdgeError(
                f"The fleet has too many standing orders ({len(kept)}) to tell new devices of. "
                "Deploy or remove a model for a whole --target: that replaces those for its tags."
            )
        write_atomically(orders_path(fleet), data)


def _in_force(orders: list[SavedOrder]) -> list[SavedOrder]:
    """Drop each order that is swept, or whose devices a later order for its model all covers."""
    sweeps = [each.sweep for each in orders if each.sweep]
    kept, later = list[SavedOrder](), dict[str, list[SavedOrder]]()
    for order in sorted(orders, key=lambda each: each.given.recency, reverse=True):
        rivals, sequence = later.setdefault(order.model, []), order.given.entry.sequence
        swept = any(sequence <= each.up_to and order.model not in each.spares for each in sweeps)
        if not (swept or any(each.covers(order.target, order.tags) for each in rivals)):
            rivals.append(order)
            kept.append(order)
    # Only the first release leaves so many. The next order sweeps them properly.
    surplus = {each.given.signed for each in spent_removals(kept)[MAX_LISTED_REMOVALS:]}
    return [each for each in kept if each.given.signed not in surplus]


def _live_models(orders: Iterable[SavedOrder]) -> set[str]:
    return {each.model for each in orders if each.given.entry.version}
