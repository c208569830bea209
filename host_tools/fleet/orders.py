"""This host's copy of the standing orders: what each target and tags were last given."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from host_tools.fleet.home import Fleet
from sdk.bundle.signing import Signed
from sdk.errors import EdgeError, TrustError
from sdk.files import write_atomically
from sdk.limits import MAX_MESSAGE_BYTES
from sdk.locks import locked
from sdk.protocol import wire
from sdk.protocol.entries import VerifiedEntry, check_epoch
from sdk.protocol.records import Dossier, StandingOrder
from sdk.protocol.trust import Trust


class Order(NamedTuple):
    given: VerifiedEntry
    target: str | None
    tags: Mapping[str, str]

    def covers(self, target: str | None, tags: Mapping[str, str]) -> bool:
        return self.target in (None, target) and self.tags.items() <= tags.items()


def verified_order(signed: Signed, trust: Trust) -> Order:
    order = wire.verify(signed, StandingOrder, trust.deploy_keys, trust.fleet)
    return Order(VerifiedEntry(check_epoch(order.entry, trust), signed), order.target, order.tags)


def orders_path(fleet: Fleet) -> Path:
    return fleet.folder / "standing.json"


def read_orders(fleet: Fleet) -> list[Order]:
    """Highest first. Those of a revoked key no longer count."""
    try:
        items = wire.decode(orders_path(fleet).read_bytes(), Dossier).items
    except FileNotFoundError:
        return []
    except TrustError as cause:
        raise TrustError(f"In {orders_path(fleet)}, {cause} If damaged, move it aside.") from cause
    orders = []
    for signed in items:
        with suppress(TrustError):
            orders.append(verified_order(signed, fleet.trust))
    return orders


def merge_orders(fleet: Fleet, offered: Iterable[Order]) -> None:
    """An order is dropped once a higher one, for the same model, covers all of its devices."""
    with locked(fleet.folder / "standing.lock", timeout=30):
        fleet.reload()  # Or another command's orders, under a newer key list, would be dropped.
        held, kept = read_orders(fleet), list[Order]()
        for order in sorted([*held, *offered], key=lambda each: each.given.rank, reverse=True):
            rivals = (each for each in kept if each.given.entry.model == order.given.entry.model)
            if not any(each.covers(order.target, order.tags) for each in rivals):
                kept.append(order)
        if kept == held:
            return
        data = wire.encode(Dossier(tuple(each.given.signed for each in kept)))
        if len(data) > MAX_MESSAGE_BYTES:
            raise EdgeError(
                f"The fleet has too many standing orders ({len(kept)}) to tell new devices of. "
                "Deploy or remove a model for a whole --target: that replaces those for its tags."
            )
        write_atomically(orders_path(fleet), data)
