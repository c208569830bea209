"""Finds the heads whose boxes are an output of their own: an SSD's lists, and DETR's queries."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from sdk.interface import Array, Head, Listing, Table, Tensors
from sdk.processing.layouts.statement import UnknownLayout

# Boxes that stay under this are in shares of the image, not in pixels.
LARGEST_SHARE = 4.0
# The places of the boxes, classes, scores and count among the outputs of a TFLite SSD, as
# TensorFlow 1 and TensorFlow 2 convert it.
_SSD_ORDERS = ((0, 1, 2, 3), (1, 3, 0, 2))
# No DETR has more queries. A longer table is a grid, whose boxes need suppression.
_MOST_QUERIES = 1000


def find_ssd(answers: Sequence[Tensors]) -> Head | None:
    """Recognise TensorFlow's four float outputs. Other tools' lists have integers or pixels."""
    first = answers[0]
    if len(first) != 4 or any(values.dtype.kind != "f" for values in first.values()):
        return None
    for name in box_outputs(answers):
        listing = find_listing(answers, name)
        if listing is not None and listing.count:
            filled = (x[name][0, : _count(x, listing.count)] for x in answers)
            if all(np.abs(boxes).max(initial=0) < LARGEST_SHARE for boxes in filled):
                return Head(Table(name), True, 0, listing=listing, y_first=True, normalised=True)
    return None


def find_listing(answers: Sequence[Tensors], boxes: str) -> Listing | None:
    """Tell the scores from the class numbers, which are whole."""
    first = answers[0]
    columns = [key for key in first if all(x[key].shape == x[boxes].shape[:-1] for x in answers)]
    images = len(Table(boxes).read(first))
    others = (key for key in first if key not in columns)
    counts = [key for key in others if all(x[key].size == images for x in answers)]
    if len(columns) != 2 or len(counts) > 1:
        return None
    count = counts[0] if counts else None
    filled = {
        key: np.concatenate([x[key].ravel()[: _count(x, count)] for x in answers])
        for key in columns
    }
    readings = [
        Listing(scores, classes, count)
        for scores, classes in (columns, columns[::-1])
        if are_shares(filled[scores]) and np.array_equal(filled[classes], np.rint(filled[classes]))
    ]
    if len(readings) == 2:  # Nothing was found in any sample, so only the types or order tell.
        names = list(first)
        orders = [[names[i] for i in order] for order in _SSD_ORDERS if len(names) == 4]
        readings = [
            each
            for each in readings
            if first[each.classes].dtype.kind in "iu"
            or [boxes, each.classes, each.scores, count] in orders
        ]
    return readings[0] if len(readings) == 1 else None


def find_detr(answers: Sequence[Tensors]) -> Head | None:
    """Recognise boxes in shares of the image, beside logits for each of them."""
    pairs = [(b, s) for b in box_outputs(answers) for s in score_tables(answers, b)]
    pairs = [
        (boxes, table)
        for boxes, table in pairs
        if not table.columns_first
        and 1 < table.read(answers[0]).shape[1] <= _MOST_QUERIES
        and are_shares(all_rows(Table(boxes), answers))
        and not are_shares(all_rows(table, answers))
    ]
    if len(pairs) != 1:
        return None
    name, table = pairs[0]
    boxes, logits = all_rows(Table(name), answers), all_rows(table, answers)
    if (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.95 and name != "pred_boxes":
        raise UnknownLayout(f"the boxes of '{name}' may be corners or centres")
    # Most queries find nothing. They say so in a last class, or else by low logits for all.
    classes, usual = logits.shape[1], np.median(logits.max(axis=1))
    ends_in_background = classes > 1 and (logits.argmax(axis=1) == classes - 1).mean() > 0.5
    if ends_in_background != (usual > 0):
        raise UnknownLayout(f"the logits in '{table.output}' may be for a softmax or a sigmoid")
    return query_head(name, table, classes, bool(ends_in_background))


def query_head(boxes: str, logits: Table, classes: int, has_background: bool) -> Head:
    return Head(
        Table(boxes),
        False,
        classes,
        scores=(logits,),
        activation="softmax" if has_background else "sigmoid",
        background=classes - 1 if has_background else None,
        one_to_one=True,
        normalised=True,
    )


def box_outputs(answers: Sequence[Tensors]) -> list[str]:
    def holds_boxes(values: Array) -> bool:
        is_table = values.ndim == 2 or (values.ndim == 3 and len(values) > 0)
        return is_table and values.dtype.kind == "f" and values.shape[-1] == 4

    return [name for name in answers[0] if all(holds_boxes(x[name]) for x in answers)]


def score_tables(answers: Sequence[Tensors], boxes: str) -> list[Table]:
    """Return the other outputs that have a row for each box, and always the same columns."""
    first, found = answers[0], []
    for name, values in first.items():
        if name == boxes or values.dtype.kind != "f" or values.ndim != first[boxes].ndim:
            continue
        for table in (Table(name), Table(name, True)):
            columns = table.read(first).shape[2]
            shapes = ((table.read(x).shape, Table(boxes).read(x).shape[:2]) for x in answers)
            if columns and all(shape == (*rows, columns) for shape, rows in shapes):
                found.append(table)
                break
    return found


def all_rows(table: Table, answers: Sequence[Tensors], columns: slice = np.s_[:]) -> Array:
    return np.concatenate([image[:, columns] for x in answers for image in table.read(x)])


def are_shares(values: Array) -> bool:
    """Whether all lie from 0 to 1, give or take rounding."""
    return bool(values.min(initial=0) >= -0.01 and values.max(initial=0) <= 1.01)


def _count(answer: Tensors, output: str | None) -> int | None:
    """Return how many rows of the first image are filled in."""
    return None if output is None else int(np.nan_to_num(answer[output]).clip(0, 2**15).flat[0])
