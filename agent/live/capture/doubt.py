"""Tells whether a model was uncertain of an answer, by the readings of the accuracy check."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from sdk.accuracy.agreement import decision_of
from sdk.bundle.reading import Reading, Rule
from sdk.interface import Tensors
from sdk.processing.boxes import CONFIDENT, find_boxes

# A decision is close if the winner's probability leads by less.
_LEAD = 0.2
# Every mask has close decisions on its edges, so this share of what it marks must be close.
_CLOSE_SHARE = 0.25
# A box is close if its score is this near the line from which apps see it.
_NEAR_SCORE = 0.1


def doubt(readings: Sequence[Reading], outputs: Tensors) -> str | None:
    """Return why the answer is uncertain, or None if it is not or has no scores."""
    for reading in readings:
        if reading.rule == Rule.BOXES and reading.head:
            for found in find_boxes(reading.head, outputs, CONFIDENT - _NEAR_SCORE):
                scores = found.scores[found.objects]
                close = int((scores < CONFIDENT + _NEAR_SCORE).sum())
                if close and close >= _CLOSE_SHARE * len(scores):
                    return f"{close} of {len(scores)} objects had a score near {CONFIDENT}"
        elif reading.rule in (Rule.HIGHEST, Rule.LOWEST, Rule.LABELS):
            close, decisions = _close_decisions(reading, outputs)
            if close and close >= _CLOSE_SHARE * decisions:
                which = "the decision" if decisions == 1 else f"{close} of {decisions} decisions"
                return f"{which} had a lead of under {_LEAD}"
    return None


def _close_decisions(reading: Reading, outputs: Tensors) -> tuple[int, int]:
    """Count the close decisions, and all that are close or say more than "nothing here"."""
    decision = decision_of(reading)
    for table in decision.tables([outputs]):
        shares = decision.probabilities(table)
        if reading.rule == Rule.LABELS:
            is_close, is_marked = np.abs(2 * shares - 1) < _LEAD, shares > 0.5
        else:
            best = np.partition(shares, -2, axis=2)[..., -2:]
            is_close, winners = best[..., 1] - best[..., 0] < _LEAD, shares.argmax(axis=2)
            is_marked = winners != (reading.background if reading.positions else None)
        return int(is_close.sum()), int((is_close | is_marked).sum())
    return 0, 0
