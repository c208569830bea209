"""Tells whether the standing orders give later devices what they should get. No I/O."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from host_tools.deployment.rollback_plan import asks_for
from host_tools.fleet.order_store import SavedOrder
from sdk.base.formats import model_of
from sdk.protocol.messages import Entry


class Reach(NamedTuple):
    """A model or a shadow, and the devices that an order gives it to."""

    model: str
    target: str | None
    tags: frozenset[tuple[str, str]]

    @classmethod
    def of(cls, model: str, target: str | None, tags: Mapping[str, str]) -> "Reach":
        return cls(model, target, frozenset(tags.items()))

    def meets(self, order: SavedOrder) -> bool:
        """Whether one device could match both."""
        is_same_kind = None in (self.target, order.target) or self.target == order.target
        return is_same_kind and all(order.tags.get(key, it) == it for key, it in self.tags)

    def includes(self, order: SavedOrder) -> bool:
        return self.target in (None, order.target) and self.tags <= order.tags.items()


class Orders:
    """The standing orders, latest first. `own` are those that the plan itself looks after."""

    def __init__(self, orders: Iterable[SavedOrder], own: Container[Reach] = ()) -> None:
        self._own = own
        self._by_model: dict[str, list[SavedOrder]] = defaultdict(list)
        for order in orders:
            self._by_model[model_of(order.model)].append(order)

    def give(self, wanted: Entry, target: str, tags: Mapping[str, str]) -> bool:
        """Whether every later device of `target` with the `tags` would get `wanted`."""
        reach, model = Reach.of(wanted.model, target, tags), model_of(wanted.model)
        for order in self._by_model.get(model, ()):
            # A later order for a model ends its shadow, but not the other way round.
            if order.model not in (wanted.model, model) or not reach.meets(order):
                continue
            entry = order.given.entry
            if order.covers(target, tags):
                return asks_for(entry, wanted)
            # Two of the plan's own orders would otherwise outrank each other in turn for ever.
            is_own = Reach.of(order.model, order.target, order.tags) in self._own
            is_sibling = is_own and order.model == wanted.model and entry.version
            if not (is_sibling or asks_for(entry, wanted)):
                return False
        return False
