"""Measures what each class loses by itself, so that a mean cannot hide a rare one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sdk.interface import Array

# A class may lose this many times what the whole may: the hard ones always take most of a loss.
CLASS_LIMIT_FACTOR = 3
# The chance that some class of a sound candidate looks beyond the limit.
_FALSE_ALARM = 0.1


class WorstClass(NamedTuple):
    number: int
    # In points of the class's own decisions.
    drop: float
    # The items in which either model found it.
    items: int


class ClassLosses:
    """For each item and each class in it: the decisions for it by either side, and their cost."""

    def __init__(self) -> None:
        self._items = 0
        self._rows = [np.zeros((4, 0))]

    def add_table(self, held: Array, lost: Array) -> None:
        """Add decisions and their costs, both of shape (items, classes)."""
        items, classes = np.nonzero(held)
        self._add(len(held), items, classes, held[items, classes], lost[items, classes])

    def add_choices(self, ours: Array, theirs: Array, cost: Array) -> None:
        """Add choices of shape (items, positions). A change costs both the old and new class."""
        changed = ours != theirs
        places = np.broadcast_to(np.arange(len(ours))[:, None], ours.shape)
        names, classes = np.unique(np.append(ours, theirs[changed]), return_inverse=True)
        keys = np.append(places, places[changed]) * len(names) + classes
        keys, where, held = np.unique(keys, return_inverse=True, return_counts=True)
        lost = np.bincount(where, np.append(cost, cost[changed]))
        self._add(len(ours), keys // len(names), names[keys % len(names)], held, lost)

    def add_item(self, classes: Array, held: Array, lost: Array) -> None:
        """Add one item, with an entry in each array for each of its objects."""
        names, where = np.unique(classes, return_inverse=True)
        sums = (np.bincount(where, each, len(names)) for each in (held, lost))
        self._add(1, np.zeros(len(names)), names, *sums)

    def _add(self, count: int, items: Array, *columns: Array) -> None:
        self._rows.append(np.array([items + self._items, *columns], np.float64))
        self._items += count

    def by_item(self, has_background: bool) -> tuple[Array, Array]:
        """Return each item's loss and decisions, leaving out any background class."""
        items, classes, held, lost = np.hstack(self._rows)
        if has_background and len(classes):
            names, where = np.unique(classes, return_inverse=True)
            counts = classes != names[np.bincount(where, held).argmax()]
            held, lost = held * counts, lost * counts
        places = items.astype(np.intp)
        return np.bincount(places, lost, self._items), np.bincount(places, held, self._items)

    def worst(self, max_drop: float) -> WorstClass | None:
        """The class that is furthest beyond its limit, where chance cannot explain that."""
        _, classes, held, lost = np.hstack(self._rows)
        names, where, items = np.unique(classes, return_inverse=True, return_counts=True)
        rate = min(max(max_drop / 100, 1e-4), 1 - 1e-9)
        shares = np.bincount(where, lost) / np.maximum(np.bincount(where, held), 1e-30)
        shares = np.clip(shares, 1e-12, 1 - 1e-12)
        # Chernoff's bound on the chance of such a share, in a class that really loses the limit.
        distance = shares * np.log(shares / rate) + (1 - shares) * np.log((1 - shares) / (1 - rate))
        surprise = items * distance * (shares > CLASS_LIMIT_FACTOR * rate)
        if not len(names) or surprise.max() < math.log(len(names) / _FALSE_ALARM):
            return None
        worst = surprise.argmax()
        return WorstClass(int(names[worst]), 100 * float(shares[worst]), int(items[worst]))
