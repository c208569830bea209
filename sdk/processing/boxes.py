"""Decodes a detector's outputs into boxes. The accuracy check and `Model.detect` both use this."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from sdk.interface import Activation, Array, Head, Tensors
from sdk.limits import MAX_CANDIDATE_BOXES, MAX_DETECTIONS

# The score from which YOLO's own tools show a box.
CONFIDENT = 0.25
# The check reads boxes from here up, to see what became of a confident one.
_FAINT = 0.05
# Boxes of a class that overlap by more, as intersection over union, are of one object.
SAME_OBJECT = 0.5
# Suppression compares this many boxes with the rest at a time, since each numpy call has its cost.
_BLOCK = 64


class Boxes(NamedTuple):
    """The boxes of one image, best first, as x1, y1, x2, y2 in the head's own unit."""

    corners: Array
    scores: Array
    classes: Array
    rows: Array
    # For each box, the one that survives suppression in its place; -1 beyond the most objects.
    leaders: Array

    @property
    def objects(self) -> Array:
        return np.flatnonzero(self.leaders == np.arange(len(self.leaders)))


def find_boxes(
    head: Head,
    answer: Tensors,
    confidence: float = _FAINT,
    iou: float | None = None,
    every_class: bool = True,
) -> Iterator[Boxes]:
    """Yield the boxes of each image in the answer's batch.

    Without an `iou`, a head that has chosen its own boxes is taken as it comes. With `every_class`,
    a row that fires for two classes gives two boxes, rather than one for its best.
    """
    if iou is None and head.classes and not head.one_to_one:
        iou = SAME_OBJECT
    listed = None if head.classes else read_list(head, answer)
    for image, table in enumerate(head.boxes.read(answer)):
        if listed:
            rows = np.flatnonzero(listed[0][image] >= confidence)
            scores, classes = listed[0][image, rows], listed[1][image, rows]
        else:
            rows, scores, classes = _firing(head, answer, image, confidence, every_class)
        best = np.argsort(-scores, kind="stable")[:MAX_CANDIDATE_BOXES]
        rows, scores, classes = rows[best], scores[best].astype(np.float64), classes[best]
        corners = as_corners(head, table[rows, :4])
        leaders = np.arange(len(rows)) if iou is None else _suppress(corners, classes, iou)
        yield Boxes(corners, scores, classes, rows, leaders)


def read_list(head: Head, answer: Tensors) -> tuple[Array, Array]:
    """Return the scores and class numbers of a head that lists its boxes, as (images, rows)."""
    table, listing = head.boxes.read(answer), head.listing
    if listing is None:
        scores, numbers = table[..., 4], np.rint(table[..., 5])
        is_filled = ~(numbers < 0)
    else:
        scores = answer[listing.scores].reshape(table.shape[:2])
        numbers = np.rint(answer[listing.classes].reshape(table.shape[:2])) + listing.first_class
        # TFLite leaves whatever was in memory in the rows beyond the count.
        count = answer[listing.count].reshape(-1, 1) if listing.count else table.shape[1]
        is_filled = np.arange(table.shape[1]) < count
    return np.where(is_filled, scores, 0), np.where(is_filled, numbers, 0)


def as_corners(head: Head, boxes: Array) -> Array:
    values = boxes.astype(np.float64)
    if head.y_first:
        values = values[:, [1, 0, 3, 2]]
    if head.corners:
        return values
    centres, halves = values[:, :2], values[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def activate(values: Array, activation: Activation) -> Array:
    """Turn the last axis into probabilities."""
    if activation == "none":
        return values
    values = values.astype(np.float64)
    if activation == "sigmoid":
        return np.asarray(0.5 + 0.5 * np.tanh(values / 2))  # This form cannot overflow.
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _firing(
    head: Head, answer: Tensors, image: int, confidence: float, every_class: bool
) -> tuple[Array, Array, Array]:
    """Return the row, score and class of each box that reaches the confidence."""
    table, first = head.boxes.read(answer)[image], 4 + head.objectness
    grid = head.scores[0].read(answer)[image] if head.scores else table[:, first:]
    grid = activate(grid[:, : head.classes], head.activation)
    if head.background is not None:
        grid = np.where(np.arange(head.classes) == head.background, -1, grid)
    # Nearly all cells are empty, so one pass finds the few that are worth a closer look.
    rows = np.flatnonzero((table[:, 4] if head.objectness else grid.max(axis=1)) >= confidence)
    grid = grid[rows] * table[rows, 4:5] if head.objectness else grid[rows]
    if every_class:
        places, classes = np.nonzero(grid >= confidence)
    else:
        places = np.flatnonzero(grid.max(axis=1) >= confidence)
        classes = grid.argmax(axis=1)[places]
    return rows[places], grid[places, classes], classes


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, of each of the first boxes with each of the second."""
    ours, theirs = first.T[:, :, None], second.T.copy()[:, None]
    sides = np.maximum(np.minimum(ours[2:], theirs[2:]) - np.maximum(ours[:2], theirs[:2]), 0)
    shared = sides[0] * sides[1]
    union = _areas(ours) + _areas(theirs) - shared
    if union.all():
        return np.asarray(shared / union)
    # Equal boxes match even if they have no area.
    equal = (ours == theirs).all(axis=0).astype(np.float64)
    return np.asarray(np.divide(shared, union, out=equal, where=union > 0))


def _areas(corners: Array) -> Array:
    sides = np.maximum(corners[2:] - corners[:2], 0)
    return np.asarray(sides[0] * sides[1])


def _suppress(corners: Array, classes: Array, iou: float) -> Array:
    leaders, left, objects = np.full(len(corners), -1), np.arange(len(corners)), 0
    while len(left) and objects < MAX_DETECTIONS:
        block = left[:_BLOCK]
        same = overlaps(corners[block], corners[left]) > iou
        same &= classes[block, None] == classes[left]
        np.fill_diagonal(same, True)
        kept, taken = [], np.zeros(len(left), bool)
        for place in range(len(block)):
            if not taken[place] and objects < MAX_DETECTIONS:
                kept.append(place)
                taken |= same[place]
                objects += 1
        leaders[left[taken]] = block[kept][same[kept].argmax(axis=0)[taken]]
        left = left[~taken]
    return leaders
