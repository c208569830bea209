"""Points that a detector loses, by its boxes against the original's. It needs no labels.

Each object that either model is confident of is matched by class and overlap. With the scores p
and s, a pair costs (p - s)^2, and more as its boxes part, up to p^2 + s^2: the cost of a missed
box and a spurious one. The drop is that cost as a share of the original's own sum of p^2.

Counting misses at one threshold would charge a whole box for a score that moves from 0.26 to 0.24.
The square is what a moved score costs on average over all thresholds, as mAP is an average too.
"""

from __future__ import annotations

import math
from typing import Iterator, Sequence

import numpy as np

from sdk.accuracy.boxes import SAME_OBJECT, Found, find_boxes, overlaps
from sdk.accuracy.drops import Estimate, student_t
from sdk.accuracy.heads import CONFIDENT, Head
from sdk.interface import Tensors


def count_confident(head: Head, answers: Sequence[Tensors]) -> int:
    images = (found for answer in answers for found in find_boxes(head, answer))
    return sum(int((found.scores[found.objects] >= CONFIDENT).sum()) for found in images)


def detection_drop(head: Head, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> Estimate:
    """The interval is None where the original is confident of no box, or there is one sample."""
    tallies = np.zeros((len(expected), 3))
    for tally, wanted, got in zip(tallies, expected, actual):
        for pair in zip(find_boxes(head, wanted), find_boxes(head, got)):
            tally += _tally(*pair)
    costs, worths, objects = tallies.T
    count = len(tallies)
    if not objects.any():
        return Estimate(100.0 if costs.any() else 0.0, None, count)
    value = float(costs.sum() / worths.sum())
    if count < 2:
        return Estimate(100 * min(value, 1), None, count)
    # The boxes of a sample go wrong together, so samples are what is counted. One more, in which a
    # usual box is lost, keeps a few samples on which nothing changed from passing for proof.
    usual = worths.sum() / objects.sum()
    costs, worths = np.append(costs, usual), np.append(worths, usual)
    centre = float(costs.sum() / worths.sum())
    spread = float((costs - centre * worths).std(ddof=1) / worths.mean())
    half = student_t(count + 1) * spread / math.sqrt(count + 1)
    value, low, high = (100 * min(max(x, 0), 1) for x in (value, value - half, centre + half))
    return Estimate(value, (low, max(high, value)), count)


def _tally(wanted: Found, got: Found) -> tuple[float, float, int]:
    """What an image's differences cost, what its confident objects are worth, and their number."""
    ours, theirs = wanted.scores[wanted.objects], got.scores[got.objects]
    missed, spurious = ours >= CONFIDENT, theirs >= CONFIDENT
    worth, objects = float(np.square(ours[missed]).sum()), int(missed.sum())
    cost = 0.0
    for row, column, fit in match_objects(wanted, got):
        p, s = ours[row], theirs[column]
        cost += (p - s) ** 2 + 2 * p * s * (1 - fit)
        missed[row] = spurious[column] = False
    return cost + np.square(ours[missed]).sum() + np.square(theirs[spurious]).sum(), worth, objects


def match_objects(wanted: Found, got: Found) -> Iterator[tuple[int, int, float]]:
    """Places among each side's `objects`, one to one, and how well their boxes fit, from 0 to 1."""
    ours, theirs = wanted.objects, got.objects
    kept = np.flatnonzero(wanted.leaders >= 0)
    leaders = wanted.leaders[kept]
    # Small shifts are as often towards the truth as away from it, so their cost is a square too.
    gaps = (1 - overlaps(wanted.corners[kept], got.corners[theirs])) / (1 - SAME_OBJECT)
    fits = np.maximum(1 - gaps**2, 0) * (wanted.classes[kept, None] == got.classes[theirs])
    # A near tie may let another of an object's boxes survive. That costs what it scored less.
    fits *= (wanted.scores[kept] / wanted.scores[leaders])[:, None]
    best = np.zeros((len(ours), len(theirs)))
    np.maximum.at(best, np.searchsorted(ours, leaders), fits)

    p, s = wanted.scores[ours, None], got.scores[theirs]
    savings = best * p * s * (np.maximum(p, s) >= CONFIDENT)
    while savings.any():
        row, column = divmod(int(savings.argmax()), len(theirs))
        yield row, column, float(best[row, column])
        savings[row] = savings[:, column] = 0
