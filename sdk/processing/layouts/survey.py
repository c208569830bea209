"""Finds a detector's head among a model's outputs, and tells how its columns are to be read.

No file says which layout it has, so the original's answers must: a layout is taken only when its
boxes and scores behave as such on every sample, and no other layout's do.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
from msgspec.structs import replace

from sdk.interface import Array, Head, Table, Tensors, format_shape
from sdk.processing.boxes import CONFIDENT
from sdk.processing.layouts.separate import LARGEST_SHARE, find_detr, find_ssd
from sdk.processing.layouts.statement import UnknownLayout

# Rounding may carry a score this far beyond 0 to 1.
_SLACK = 0.01
# The share of rows whose third and fourth values lie beyond their first two. Second corners always
# do, and a size seldom exceeds its centre's distance from the edge.
_ORDERED_IN_CORNERS, _ORDERED_IN_CENTRES = 0.95, 0.6
# The class scores of a cell with nothing in it sum to about 1 if objectness stands before them,
# and to about 0 if not.
_IDLE_WITH_OBJECTNESS, _IDLE_WITHOUT = (0.3, 4.0), 0.05


class NeedsClassNames(UnknownLayout):
    """The right class names would tell which layout it is."""


def find_head(expected: Sequence[Tensors], class_count: int = 0) -> Head:
    """Find the head, or raise `UnknownLayout`. `class_count` is the number of class names, or 0."""
    if found := find_ssd(expected) or find_detr(expected):
        return found
    surveys = _survey(expected)
    boxes = [survey for survey in surveys if survey.starts_with_boxes]
    heads = [
        _list_head(survey) if survey.is_list else _grid_head(survey, expected, class_count)
        for survey in boxes
        if survey.score_columns(4) and (survey.is_list or survey.is_sparse[4])
    ] or [head for survey in boxes if (head := _split_head(survey, surveys))]
    if len(heads) > 1:
        raise UnknownLayout(f"it could read {'; or '.join(map(str, heads))}")
    if not heads:
        shapes = ", ".join(f"'{name}' {format_shape(x.shape)}" for name, x in expected[0].items())
        raise UnknownLayout(f"there are no rows of a box and scores from 0 to 1 in {shapes}")
    largest = next(each.high[:4].max() for each in boxes if each.table == heads[0].boxes)
    return replace(heads[0], normalised=bool(0 < largest < LARGEST_SHARE))


class _Survey:
    """What a table's columns hold, over all the samples."""

    def __init__(self, table: Table, columns: int) -> None:
        self.table, self.columns = table, columns
        self.row_counts: list[int] = []
        self.low, self.high = np.full(columns, np.inf), np.full(columns, -np.inf)
        self._confident = np.zeros(columns)
        self._boxes = self._ordered = 0
        self.may_be_list = columns == 6 or (columns > 6 and not table.columns_first)

    def add(self, images: Array) -> None:
        self.row_counts += [images.shape[1]] * len(images)
        self.low = np.minimum(self.low, images.min(axis=(0, 1), initial=np.inf))
        self.high = np.maximum(self.high, images.max(axis=(0, 1), initial=-np.inf))
        self._confident += (images >= CONFIDENT).sum(axis=(0, 1))
        if self.columns >= 4:
            # The rows that only fill up a list, with one number throughout, have no say.
            boxes = images[..., :4][(images[..., 1:4] != images[..., :1]).any(axis=2)]
            self._boxes += len(boxes)
            self._ordered += int((boxes[:, 2:] >= boxes[:, :2]).all(axis=1).sum())
        if self.may_be_list:
            self.may_be_list = np.array_equal(images[..., 5], np.rint(images[..., 5]))

    @property
    def _ordered_share(self) -> float:
        is_empty = self.high[:4].max() <= 0
        return self._ordered / self._boxes if self._boxes else float(is_empty)

    @property
    def is_sparse(self) -> Array:
        """For each column, whether most rows are empty by it, as most cells of a grid are."""
        return self._confident < sum(self.row_counts) / 2

    @property
    def is_grid(self) -> bool:
        return min(self.row_counts) > self.columns

    @property
    def is_list(self) -> bool:
        """Whether the sixth column holds class numbers. Zeros and ones alone might be scores."""
        if not self.may_be_list or self.low[5] < -1:
            return False
        return bool(self.high[5] > 1 or self._ordered_share > _ORDERED_IN_CORNERS)

    @property
    def starts_with_boxes(self) -> bool:
        # Class scores alone would pass for boxes in shares of the image, but for being mostly 0.
        if self.columns < 4 or not (
            self.is_list or (self.is_grid and not self.is_sparse[:4].all())
        ):
            return False
        has_sizes = self.low[2:4].min() >= -_SLACK * self.high[2:4].max()
        return bool(has_sizes or self._ordered_share > _ORDERED_IN_CORNERS)

    @property
    def holds_scores(self) -> bool:
        is_unit = 0 < self.score_columns(0) == self.columns
        return self.is_grid and is_unit and bool(self.is_sparse.all())

    def score_columns(self, first: int) -> int:
        """How many columns in a row, from the `first` on, stay within 0 to 1."""
        is_unit = (self.low[first:] >= -_SLACK) & (self.high[first:] <= 1 + _SLACK)
        return int(np.argmin([*is_unit, False]))

    def has_corners(self) -> bool:
        if _ORDERED_IN_CENTRES < self._ordered_share <= _ORDERED_IN_CORNERS:
            raise UnknownLayout(f"the boxes of '{self.table.output}' may be corners or centres")
        return self._ordered_share > _ORDERED_IN_CORNERS


def _survey(expected: Sequence[Tensors]) -> list[_Survey]:
    """Survey each output that could be a table, in both orders of its axes."""
    first = expected[0]
    names = [name for name, x in first.items() if x.dtype.kind == "f" and x.ndim in (2, 3)]
    tables = [Table(name, columns_first) for name in names for columns_first in (False, True)]
    surveys = [_Survey(table, table.read(first).shape[2]) for table in tables]
    for answer in expected:
        for survey in list(surveys):
            if answer[survey.table.output].ndim not in (2, 3):
                surveys.remove(survey)
                continue
            images = survey.table.read(answer)
            is_alike = images.shape[2:] == (survey.columns,) and len(images) > 0
            if is_alike:
                survey.add(images)
            if not (is_alike and (survey.is_grid or survey.may_be_list)):
                surveys.remove(survey)
        if not surveys:
            break
    return surveys


def _list_head(survey: _Survey) -> Head:
    return Head(survey.table, survey.has_corners(), classes=0, extras=survey.columns - 6)


def _split_head(boxes: _Survey, surveys: Sequence[_Survey]) -> Head | None:
    if boxes.columns != 4:
        return None
    scores = [each for each in surveys if each.row_counts == boxes.row_counts and each.holds_scores]
    scores.sort(key=lambda each: -each.columns)
    if not scores:
        return None
    if len(scores) > 1 and scores[0].columns == scores[1].columns > 1:
        names = " or ".join(repr(each.table.output) for each in scores[:2])
        raise UnknownLayout(f"the class scores may be in {names}")
    tables = tuple(each.table for each in scores)
    return Head(boxes.table, boxes.has_corners(), scores[0].columns, scores=tables)


def _grid_head(survey: _Survey, expected: Sequence[Tensors], class_count: int) -> Head:
    name, width = survey.table.output, survey.score_columns(4)
    extras = survey.columns - 4 - width
    if extras == 1:
        raise UnknownLayout(f"the last column of '{name}' may be an angle, which turns the boxes")
    objectness = _shows_objectness(expected, survey.table, width)
    if class_count:
        surplus = width - class_count
        if surplus not in (0, 1) or objectness not in (None, bool(surplus)):
            raise NeedsClassNames(
                f"the {width} scores in '{name}' do not fit {class_count} class names"
            )
        objectness = bool(surplus)
    elif extras and survey.high[:4].max() < LARGEST_SHARE:
        # Keypoints are shares of the image too, then, and look like scores.
        raise NeedsClassNames(f"only class names could tell where the scores of '{name}' end")
    elif objectness is None:
        raise NeedsClassNames(f"only class names could tell if column 4 of '{name}' is objectness")
    return Head(survey.table, survey.has_corners(), width - objectness, objectness, extras)


def _shows_objectness(expected: Sequence[Tensors], table: Table, width: int) -> bool | None:
    """Whether the first of `width` scores is objectness, or a class. None if it cannot be told."""
    idle, fired, seconded = [], 0, 0
    for answer in expected:
        scores = table.read(answer)[..., 4 : 4 + width]
        idle.append(np.median(scores[..., 1:].sum(axis=2)))
        others = scores[scores[..., 0] >= CONFIDENT][:, 1:]
        fired += len(others)
        seconded += int((others >= CONFIDENT).any(axis=1).sum())
    usual = float(np.median(idle))
    # Where objectness fires, so does a class. Where a class fires, another seldom does.
    if usual < _IDLE_WITHOUT:
        return None if seconded > 0.8 * fired else False
    if _IDLE_WITH_OBJECTNESS[0] < usual < _IDLE_WITH_OBJECTNESS[1] and seconded >= 0.8 * fired:
        return True
    return None
