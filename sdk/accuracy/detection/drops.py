"""Points that a detector loses, by its boxes against the original's. It needs no labels.

Each object that either model is confident of is matched by class and overlap. With the scores p
and s, a pair costs (p - s)^2, and more as its boxes part, up to p^2 + s^2: the cost of a missed
box and a spurious one. The drop is that cost as a share of the original's own sum of p^2.

Counting misses at one threshold would charge a whole box for a score that moves from 0.26 to 0.24.
The square is what a moved score costs on average over all thresholds, as mAP is an average too.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from sdk.accuracy.class_losses import ClassLosses
from sdk.accuracy.decisions import Changes
from sdk.accuracy.drops import Estimate, share_drop
from sdk.interface import Array, Head, Tensors
from sdk.processing.boxes import CONFIDENT, SAME_OBJECT, Boxes, find_boxes, overlaps


def count_confident(head: Head, answers: Sequence[Tensors]) -> int:
    images = (found for answer in answers for found in find_boxes(head, answer))
    return sum(len(_confident_scores(found)) for found in images)


def confident_classes(head: Head, answer: Tensors) -> Array:
    classes = (found.classes[found.scores >= CONFIDENT] for found in find_boxes(head, answer))
    return np.unique(np.concatenate([np.zeros(0), *classes]))


def compare_detections(
    head: Head,
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    usual: Sequence[Tensors] = (),
) -> Changes:
    """Measure the drop. It has no interval with one sample, or with no confident box.

    Stressed copies show the objects of their `usual` answers, even where the original misses them.
    """
    tallies, losses = np.zeros((len(expected), 3)), ClassLosses()
    for tally, wanted, got in zip(tallies, expected, actual):
        for ours, theirs in zip(find_boxes(head, wanted), find_boxes(head, got)):
            classes, held, lost = object_costs(ours, theirs)
            losses.add_item(classes, held, lost)
            confident = _confident_scores(ours)
            tally += lost.sum(), np.square(confident).sum(), len(confident)
    costs, worths, objects = tallies.T
    for index, answer in enumerate(usual[: len(worths)]):
        worth = sum(np.square(_confident_scores(each)).sum() for each in find_boxes(head, answer))
        worths[index] = max(worths[index], worth)
    if not worths.any():
        return Changes(Estimate(100.0 if costs.any() else 0.0, None, len(costs)), losses)
    # One more usual box lost keeps a few samples on which nothing changed from passing for proof.
    return Changes(share_drop(costs, worths, worths.sum() / max(objects.sum(), 1)), losses)


def _confident_scores(found: Boxes) -> Array:
    scores = found.scores[found.objects]
    return np.asarray(scores[scores >= CONFIDENT])


def object_costs(wanted: Boxes, got: Boxes) -> tuple[Array, Array, Array]:
    """For each object that either side is confident of: its class, its worth and its cost."""
    ours, theirs = wanted.scores[wanted.objects], got.scores[got.objects]
    counted, spurious = ours >= CONFIDENT, theirs >= CONFIDENT
    costs = np.square(ours)
    for row, column, fit in match_objects(wanted, got):
        p, s = ours[row], theirs[column]
        costs[row] = (p - s) ** 2 + 2 * p * s * (1 - fit)
        counted[row], spurious[column] = True, False
    classes = np.append(wanted.classes[wanted.objects][counted], got.classes[got.objects][spurious])
    # A class is held to whole objects, so that a faint box that comes or goes is no loss of it.
    return classes, np.ones(len(classes)), np.append(costs[counted], np.square(theirs[spurious]))


def match_objects(wanted: Boxes, got: Boxes) -> Iterator[tuple[int, int, float]]:
    """Match objects one to one. Yield their indices in `objects`, and their fit from 0 to 1."""
    ours, theirs = wanted.objects, got.objects
    grouped = np.flatnonzero(wanted.leaders >= 0)
    leaders = wanted.leaders[grouped]
    # Small shifts are as often towards the truth as away from it, so their cost is a square too.
    gaps = (1 - overlaps(wanted.corners[grouped], got.corners[theirs])) / (1 - SAME_OBJECT)
    fits = np.maximum(1 - gaps**2, 0) * (wanted.classes[grouped, None] == got.classes[theirs])
    # A near tie may let another of an object's boxes survive. That costs what it scored less.
    fits *= (wanted.scores[grouped] / wanted.scores[leaders])[:, None]
    best = np.zeros((len(ours), len(theirs)))
    np.maximum.at(best, np.searchsorted(ours, leaders), fits)

    p, s = wanted.scores[ours, None], got.scores[theirs]
    savings = best * p * s * (np.maximum(p, s) >= CONFIDENT)
    while savings.any():
        row, column = divmod(int(savings.argmax()), len(theirs))
        yield row, column, float(best[row, column])
        savings[row] = savings[:, column] = 0
