"""Rearranges a detector's answers so that signal to noise can be measured on them.

The columns after the scores, which the drop does not measure, become a tensor of their own and so
keep the usual limit. Of a list of boxes the scores are compared in order of size, since one near
tie would shift all its rows.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from sdk.accuracy.detection.drops import match_objects
from sdk.accuracy.noise import Mismatch, Noise, measure_noise
from sdk.interface import Array, Head, Tensors
from sdk.limits import MAX_DETECTIONS
from sdk.processing.boxes import find_boxes, read_list


def head_noise(head: Head, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> list[Noise]:
    """Measure a detector's noise, as `measure_noise` does for other models."""
    if (head.classes and not head.extras) or len(expected) != len(actual):
        return measure_noise(expected, actual)
    return measure_noise(_Side(head, expected, actual, 0), _Side(head, expected, actual, 1))


class _Side(Sequence[Tensors]):
    """Rearranges each answer when it is asked for, so that they stay on disk."""

    def __init__(
        self, head: Head, expected: Sequence[Tensors], actual: Sequence[Tensors], side: int
    ) -> None:
        self._head, self._expected, self._actual, self._side = head, expected, actual, side

    def __len__(self) -> int:
        return len(self._expected)

    def __getitem__(self, index: Any) -> Any:
        head, answers = self._head, (self._expected[index], self._actual[index])
        _check_readable(head, *answers)
        answer, name = answers[self._side], head.boxes.output
        if head.listing:
            others = {key: values for key, values in answer.items() if key not in head.outputs}
            return {**others, name: _sorted_scores(read_list(head, answer)[0])}
        table = head.boxes.read(answer)
        parts = {
            name: table[..., : -head.extras] if head.classes else _sorted_scores(table[..., 4])
        }
        if head.extras:
            rows = table if head.classes else _matched_rows(head, *answers, self._side)
            parts[f"{name} after its scores"] = rows[..., -head.extras :]
        return {**answer, **parts}


def _check_readable(head: Head, wanted: Tensors, got: Tensors) -> None:
    name = head.boxes.output
    if lacking := [output for output in head.outputs if output not in got]:
        raise Mismatch(f"it has no output '{lacking[0]}'")
    ours, theirs = wanted[name], got[name]
    # Only a list may be longer or shorter.
    fixed = slice(None, None, 1 if head.classes else 2)
    if theirs.ndim != ours.ndim or (
        head.boxes.read(got).shape[fixed] != head.boxes.read(wanted).shape[fixed]
    ):
        raise Mismatch(f"'{name}' has shape {theirs.shape} where the original gives {ours.shape}")
    if np.isfinite(ours).all() and not np.isfinite(theirs).all():
        raise Mismatch(f"'{name}' has NaN or infinity where the original has none")


def _sorted_scores(scores: Array) -> Array:
    filled = np.pad(scores, ((0, 0), (0, MAX_DETECTIONS)))
    return np.sort(filled)[:, -MAX_DETECTIONS:].ravel()


def _matched_rows(head: Head, wanted: Tensors, got: Tensors, side: int) -> Array:
    tables, matched = head.boxes.read((wanted, got)[side]), []
    for table, *found in zip(tables, find_boxes(head, wanted), find_boxes(head, got)):
        places = np.array([pair[side] for pair in match_objects(*found)], np.intp)
        matched.append(table[found[side].rows[found[side].objects[places]]])
    return np.concatenate(matched)
