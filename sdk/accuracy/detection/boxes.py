"""Turns the rows of a detector's head into the objects that it found in an image."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from sdk.accuracy.detection.heads import Head
from sdk.interface import Array, Tensors

# Fainter boxes are not read. Those from here up to confident show what became of a confident one.
_FAINT = 0.05
# Boxes of a class that overlap by this much, as intersection over union, are of one object.
SAME_OBJECT = 0.5
# These limits are for one image, because a ruined model may fire everywhere.
_MOST_BOXES, MOST_OBJECTS = 3000, 300


class Detections(NamedTuple):
    """The boxes of one image, best first. A row that fires for two classes gives two."""

    corners: Array
    scores: Array
    classes: Array
    rows: Array
    # For each box, the one that survives suppression in its place; -1 beyond the most objects.
    leaders: Array

    @property
    def objects(self) -> Array:
        return np.flatnonzero(self.leaders == np.arange(len(self.leaders)))


def find_boxes(head: Head, answer: Tensors) -> Iterator[Detections]:
    """Yield the detections of each image in the answer's batch."""
    tables = head.boxes.read(answer)
    for image, table in enumerate(tables):
        if head.scores:
            grid = head.scores[0].read(answer)[image]
        elif head.objectness:
            grid = table[:, 4:5] * table[:, 5 : 5 + head.classes]
        else:
            grid = table[:, 4 : 4 + (head.classes or 1)]
        rows, columns = np.nonzero(grid >= _FAINT)
        best = np.argsort(-grid[rows, columns], kind="stable")[:_MOST_BOXES]
        rows, columns = rows[best], columns[best]
        classes = columns if head.classes else np.rint(table[rows, 5])
        corners = table[rows, :4].astype(np.float64)
        if not head.corners:
            centres, halves = corners[:, :2], corners[:, 2:] / 2
            corners = np.hstack([centres - halves, centres + halves])
        # An app takes a list as it comes, so a repeated box in one is an object too many.
        leaders = _suppress(corners, classes) if head.classes else np.arange(len(rows))
        yield Detections(corners, grid[rows, columns].astype(np.float64), classes, rows, leaders)


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, of each of the first boxes with each of the second."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    high = np.minimum(first[:, None, 2:], second[:, 2:])
    shared = np.maximum(high - low, 0).prod(axis=2)
    union = _areas(first)[:, None] + _areas(second) - shared
    # Equal boxes match even if they have no area.
    equal = (first[:, None] == second).all(axis=2).astype(np.float64)
    return np.asarray(np.divide(shared, union, out=equal, where=union > 0))


def _areas(corners: Array) -> Array:
    return np.asarray(np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(axis=1))


def _suppress(corners: Array, classes: Array) -> Array:
    leaders = np.full(len(corners), -1)
    for _ in range(MOST_OBJECTS):
        left = np.flatnonzero(leaders < 0)
        if not len(left):
            break
        best, rivals = left[0], left[classes[left] == classes[left[0]]]
        leaders[rivals[overlaps(corners[[best]], corners[rivals])[0] >= SAME_OBJECT]] = best
    return leaders
