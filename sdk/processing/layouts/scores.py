"""Finds a classifier's output, and what turns it into probabilities."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from sdk.interface import Array, Scores
from sdk.processing.layouts.heads import Evidence
from sdk.processing.layouts.separate import are_shares
from sdk.processing.layouts.statement import Statement, UnknownLayout

# So many different logits do not all lie from 0 to 1 by chance.
_ENOUGH_VALUES = 16
# A logit above this is a clear yes, if a sigmoid follows it.
_CLEAR_LOGIT = 2


def flat_outputs(evidence: Evidence) -> list[str]:
    """Return the outputs that are one row of scores, such as (1, C) or (1, C, 1, 1)."""

    def is_flat(values: Array, size: int) -> bool:
        is_row = values.ndim < 2 or (len(values) == 1 and values.squeeze().ndim < 2)
        is_score = values.dtype.kind == "f" or values.dtype == np.uint8
        return is_row and is_score and values.size == size > 0

    answers = evidence.answers
    return [key for key, x in answers[0].items() if all(is_flat(y[key], x.size) for y in answers)]


def find_scores(
    evidence: Evidence, statement: Statement | None, squashed: Mapping[str, bool], is_real: bool
) -> Scores:
    """`squashed` says whether an output ends in a sigmoid or a softmax, where the graph shows it.

    `is_real` says that the answers are to real samples. Raises `UnknownLayout`.
    """
    name = _output(evidence, statement)
    rows = np.stack([answer[name].ravel() for answer in evidence.answers])
    single = rows.shape[1] == 1
    if rows.dtype == np.uint8:
        is_softmax = not single and np.allclose(rows.sum(axis=1), 255, rtol=0.1)
        if statement.kind == "probabilities" if statement else is_softmax:
            return Scores(name, "none", 1 / 255)
        raise UnknownLayout(f"'{name}' holds integers whose scale is not recorded")
    if statement and statement.kind == "probabilities":
        if not are_shares(rows):
            raise UnknownLayout(f"the values of '{name}' do not lie from 0 to 1")
        return Scores(name, "none")
    if statement:
        return Scores(name, "sigmoid" if single or statement.kind == "multi-label" else "softmax")
    sums_to_one = not single and np.allclose(rows.sum(axis=1), 1, atol=0.02)
    if are_shares(rows) and (sums_to_one or squashed.get(name, True)):
        values = rows.size if is_real else rows.shape[1]
        if not (sums_to_one or name in squashed or values >= _ENOUGH_VALUES):
            raise UnknownLayout(f"the few values of '{name}' may be probabilities or logits")
        return Scores(name, "none")
    if is_real and not single and _shows_several_labels(rows):
        raise UnknownLayout(f"the logits in '{name}' may be for one class or for several labels")
    # A softmax also turns log-probabilities back into probabilities.
    return Scores(name, "sigmoid" if single else "softmax")


def _output(evidence: Evidence, statement: Statement | None) -> str:
    first, count = evidence.answers[0], len(evidence.names)
    stated = statement.output if statement else None
    flat = [key for key in flat_outputs(evidence) if stated in (None, key)]
    named = [key for key in flat if count in (first[key].size, max(first[key].size, 2))]
    if not flat:
        wanted = f"called {stated!r} " if stated else ""
        raise UnknownLayout(f"no output {wanted}is one row of class scores")
    if count and not named:
        raise UnknownLayout(f"no output has one score for each of the {count} class names")
    if len(found := named or flat) > 1:
        raise UnknownLayout(f"the class scores may be in {' or '.join(map(repr, found))}")
    return found[0]


def _shows_several_labels(rows: Array) -> bool:
    """Whether each logit is a clear yes or no, and often two say yes about equally, or none."""
    if len(rows) < 8 or np.median(rows.min(axis=1)) > -_CLEAR_LOGIT:
        return False
    second, best = np.sort(rows)[:, -2:].T
    are_level = (second > _CLEAR_LOGIT) & (best - second < np.ptp(rows, axis=1) / 4)
    undecided = np.abs(rows) < np.sqrt(np.square(rows, dtype=np.float64).mean()) / 4
    nothing, something = (best < -_CLEAR_LOGIT).mean(), (best > _CLEAR_LOGIT).mean()
    is_often_empty = min(nothing, something) >= 0.1 and nothing + something >= 0.9
    return bool((are_level.mean() >= 0.2 or is_often_empty) and undecided.mean() < 0.05)
