"""Finds all that an app needs to know of a detector's head, from a statement or from answers."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from sdk.interface import Array, Head, Keypoints, Masks, Preparation, Table, Tensors, format_shape
from sdk.processing.boxes import as_corners, read_list
from sdk.processing.layouts.separate import (
    LARGEST_SHARE,
    all_rows,
    are_shares,
    box_outputs,
    find_listing,
    query_head,
    score_tables,
)
from sdk.processing.layouts.statement import Statement, UnknownLayout
from sdk.processing.layouts.survey import find_head

# What label files call the class that an SSD's own numbers leave out.
_BACKGROUNDS = ("???", "background", "__background__")


class Evidence(NamedTuple):
    """The original's answers, to samples or to generated frames, and what else is known."""

    answers: Sequence[Tensors]
    names: Sequence[str] = ()
    preparation: Preparation | None = None

    @property
    def channels_last(self) -> bool:
        return self.preparation is not None and self.preparation.layout == "nhwc"


def surveyed_head(evidence: Evidence) -> Head:
    """Read the head from the answers alone. Raises `UnknownLayout` unless that is certain.

    The check compares boxes with boxes, so it can do without their unit and the order of x and y.
    """
    head = find_head(evidence.answers, len(evidence.names))
    if head.listing or head.one_to_one:
        return _completed(head, evidence)
    head = replace(head, normalised=_is_normalised(head, evidence.answers))
    name, first = head.boxes.output, evidence.answers[0]
    if head.scores and head.corners and (head.normalised or evidence.channels_last):
        raise UnknownLayout(f"the corners in '{name}' may begin with x, or with y as in TensorFlow")
    if head.scores and head.classes == 1 and len(first) > 2:
        raise UnknownLayout(f"another output may hold the classes of the boxes in '{name}'")
    if _may_end_in_an_angle(head, evidence.answers):
        raise UnknownLayout(f"the last column of '{name}' may be an angle, which turns the boxes")
    _check_placed(head, evidence)
    return _completed(head, evidence)


def stated_head(statement: Statement, evidence: Evidence) -> Head:
    """Return the head that was stated. Raises `UnknownLayout` if the answers contradict it."""
    is_apart = statement.kind in ("split", "detr", "rt-detr", "ssd")
    head = (_apart if is_apart else _in_one_table)(statement, evidence)
    if statement.box:
        head = replace(head, corners=statement.box != "cxcywh", y_first=statement.box == "yxyx")
    normalised = statement.normalised
    if normalised is None:
        normalised = _is_normalised(head, evidence.answers)
    return _completed(replace(head, normalised=normalised), evidence, statement.keypoints)


def _in_one_table(statement: Statement, evidence: Evidence) -> Head:
    first = evidence.answers[0]
    tables = [name for name, x in first.items() if x.dtype.kind == "f" and x.ndim in (2, 3)]
    name = _chosen(tables, statement, first)
    is_list, objectness = statement.kind == "end-to-end", statement.kind == "yolov5"
    is_wide = not is_list and first[name].shape[-1] > first[name].shape[-2]
    points, values = statement.keypoints or (0, 0)
    prototypes = _prototypes(evidence)
    named, known = len(evidence.names), points * values or (prototypes[1] if prototypes else 0)
    orders = (is_wide, not is_wide) if named and not is_list else (is_wide,)
    for columns_first in orders if statement.columns_first is None else (statement.columns_first,):
        table = Table(name, columns_first)
        rest = table.read(first).shape[2] - 4 - objectness
        scores = 2 if is_list else named or rest - known
        if scores > 0 and rest - scores == known:
            break
    else:
        wanted = "a score, a class number" if is_list else f"class scores ({named or 'any'})"
        parts = ["a box", *["objectness"] * objectness, wanted]
        parts += [f"masks or keypoints ({known})"] if known else []
        shape = format_shape(first[name].shape)
        raise UnknownLayout(f"'{name}' {shape} has no rows of just {', '.join(parts)}")
    columns = np.s_[4 : 5 if is_list else 4 + objectness + scores]
    if not all(are_shares(table.read(x)[..., columns]) for x in evidence.answers):
        raise UnknownLayout(f"the scores in '{name}' would not lie from 0 to 1")
    if is_list and np.any(all_rows(table, evidence.answers, np.s_[5:6]) % 1):
        raise UnknownLayout(f"the class numbers in '{name}' would not be whole")
    return Head(table, is_list, 0 if is_list else scores, objectness, known)


def _apart(statement: Statement, evidence: Evidence) -> Head:
    answers, kind = evidence.answers, statement.kind
    name = _chosen(box_outputs(answers), statement, answers[0])
    if kind == "ssd":
        if (listing := find_listing(answers, name)) is None:
            raise UnknownLayout(f"no outputs are plainly the scores and classes for '{name}'")
        return Head(Table(name), True, 0, listing=listing, y_first=True)
    tables = sorted(score_tables(answers, name), key=lambda each: each.read(answers[0]).shape[2])
    if not tables:
        raise UnknownLayout(f"no output has class scores for each box of '{name}'")
    scores = all_rows(tables[-1], answers)
    classes = scores.shape[1]
    if kind != "split":
        return query_head(name, tables[-1], classes, kind == "detr")
    if not are_shares(scores):
        raise UnknownLayout(f"the scores in '{tables[-1].output}' do not lie from 0 to 1")
    # A class that is likely in most rows of a grid stands for the background.
    usual = np.flatnonzero(np.median(scores, axis=0) > 0.5)
    background = int(usual[0]) if classes > 1 and len(usual) == 1 else None
    return Head(Table(name), True, classes, scores=(tables[-1],), background=background)


def _chosen(candidates: Sequence[str], statement: Statement, answer: Tensors) -> str:
    names = [name for name in candidates if statement.output in (None, name)]
    if len(names) == 1:
        return names[0]
    shapes = ", ".join(f"'{name}' {format_shape(x.shape)}" for name, x in answer.items())
    how_many = "several could hold the boxes, so add output=NAME" if names else "none fits"
    raise UnknownLayout(f"of the outputs {shapes}, {how_many}")


def _filled_rows(head: Head, answers: Sequence[Tensors], columns: slice) -> Array:
    if head.classes:
        return all_rows(head.boxes, answers, columns)
    tables = (head.boxes.read(x)[read_list(head, x)[0] > 0][:, columns] for x in answers)
    return np.concatenate(list(tables))


def _is_normalised(head: Head, answers: Sequence[Tensors]) -> bool:
    boxes = _filled_rows(head, answers, np.s_[:4])
    if not boxes.any():
        raise UnknownLayout(
            f"no sample shows whether the boxes of '{head.boxes.output}' are pixels or normalised"
        )
    return bool(np.nan_to_num(boxes).max() < LARGEST_SHARE)


def _may_end_in_an_angle(head: Head, answers: Sequence[Tensors]) -> bool:
    """An angle that stays from 0 to 1 looks like the only likely class after objectness."""
    if head.objectness and head.classes > 1 and not head.extras:
        return bool(np.median(all_rows(head.boxes, answers, np.s_[5:-1]).sum(axis=1)) < 0.01)
    return head.extras == 1


def _check_placed(head: Head, evidence: Evidence) -> None:
    """Refuse rows that are offsets from cells or anchors, as some exports of YOLOX give."""
    if (preparation := evidence.preparation) is None:
        return
    corners = as_corners(head, _filled_rows(head, evidence.answers, np.s_[:4]))
    corners /= 1 if head.normalised else (preparation.width, preparation.height) * 2
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    is_inside = (np.abs(centres - 0.5) < 0.6).all(axis=1) & (sizes < 1.5).all(axis=1)
    if is_inside.mean() < 0.8:
        raise UnknownLayout(f"many boxes of '{head.boxes.output}' would lie outside the image")


def _prototypes(evidence: Evidence) -> tuple[str, int] | None:
    """Return the output that could be the prototypes of masks, and how many it holds."""
    maps = [(name, x.shape) for name, x in evidence.answers[0].items() if x.ndim == 4]
    return (maps[0][0], maps[0][1][3 if evidence.channels_last else 1]) if len(maps) == 1 else None


def _completed(head: Head, evidence: Evidence, keypoints: tuple[int, int] | None = None) -> Head:
    """Add what the columns after the scores are, and where an SSD's class names begin."""
    if head.listing and evidence.names and evidence.names[0].lower() in _BACKGROUNDS:
        # Other tools' lists count the background themselves.
        return replace(head, listing=replace(head.listing, first_class=int(head.y_first)))
    if not head.extras:
        return head
    prototypes = _prototypes(evidence)
    if prototypes and prototypes[1] == head.extras and not keypoints:
        return replace(head, masks=Masks(prototypes[0], evidence.channels_last))
    values = keypoints[1] if keypoints else 3
    if head.extras % values:
        return head
    points = _filled_rows(head, evidence.answers, np.s_[-head.extras :]).reshape(-1, values)
    # Some exports normalise the boxes and leave the keypoints in pixels.
    are_small = bool(points[:, :2].max(initial=0) < LARGEST_SHARE)
    if keypoints or (are_shares(points[:, 2]) and not are_small):
        return replace(head, keypoints=Keypoints(values, head.normalised and are_small))
    return head
