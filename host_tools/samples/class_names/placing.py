"""Aligns class names with the original's outputs, so that name i belongs to score i."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from host_tools.samples.class_names.base import ClassNames, Names, are_characters
from sdk.errors import InputError
from sdk.interface import Array, Head, Tensors
from sdk.processing.boxes import read_list
from sdk.processing.layouts.statement import UnknownLayout
from sdk.processing.layouts.survey import find_head

# CTC's blank has an empty name, so joining the names of a decoded sequence gives its text.
BLANK = ""
BACKGROUND = "background"
# How many answers are examined. One answer of a text recogniser takes megabytes.
_ANSWERS = 16
_BOX = 4
# The number of anchors for each cell, in YOLO models that give one undecoded map.
_ANCHORS = (3, 5)


class PlacedNames(NamedTuple):
    names: Names = ()
    notes: tuple[str, ...] = ()


class _Misfit(Exception):
    """The names do not fit. The message says what the model has, such as "10 scores in 'y'"."""


def place_names(
    found: ClassNames, expected: Sequence[Tensors], selects: bool = False
) -> PlacedNames:
    """Check the names against the model's answers, and insert a missing blank or background.

    With `selects`, `expected` holds the inputs of the model's final ArgMax, TopK or NMS.
    """
    if not (names := found.names):
        return PlacedNames()
    answers = [
        {name: values for name, values in answer.items() if values.dtype.kind in "fiub"}
        for answer in expected[:_ANSWERS]
    ]
    try:
        return _place(names, answers, selects) if answers[0] else PlacedNames(names)
    except _Misfit as cause:
        counts = f"{len(names)} class names for {cause}"
        if not found.given:
            # A model that was cut, or given a new head, still carries the names of the old one.
            note = f"the model's own names are not used: it has {counts}; add --class-names"
            return PlacedNames(notes=(note,))
        raise InputError(
            f"There are {counts}. They run from {names[0][:40]!r} to {names[-1][:40]!r}. Give "
            "--class-names one for each class, in the model's order, with any blank or background "
            "and with no heading."
        ) from None


def _place(names: Names, answers: Sequence[Tensors], selects: bool) -> PlacedNames:
    count, outputs = len(names), answers[0]
    if placed := _with_ctc_symbols(names, answers):
        return placed
    if head := _head(answers, count):
        if not head.classes:
            return _for_class_numbers(names, [read_list(head, x)[1] for x in answers])
        # A selection may have dropped the background's scores, and still count it.
        if count == head.classes or (selects and count == head.classes + 1):
            return PlacedNames(names)
    elif any(count in _class_counts(values) for values in outputs.values()):
        return PlacedNames(names)
    if not selects and (placed := _with_background(names, answers)):
        return placed
    if head:
        raise _Misfit(f"{head.classes} classes in {head.outputs[-1]!r}")

    if any(_fits_beside_boxes(values, count) for values in outputs.values()):
        return PlacedNames(names)
    if numbers := _class_numbers(answers):
        return _for_class_numbers(names, min(numbers, key=_highest))
    maps = {values.shape for values in outputs.values() if values.squeeze().ndim > 1}
    if maps and (selects or len(maps) > 1) and (selects or not _scores_of_boxes(outputs)):
        # The raw maps of a detector pack anchors, boxes and classes in too many ways to tell.
        return PlacedNames(
            names, (f"no output shows whether {count} class names is the right count",)
        )
    raise _Misfit(" and ".join(_describe(*output) for output in list(outputs.items())[:4]))


def _with_ctc_symbols(names: Names, answers: Sequence[Tensors]) -> PlacedNames | None:
    """Add CTC's blank to a text recogniser's dictionary, and for PaddleOCR the space too."""
    for output, values in answers[0].items() if are_characters(names) else ():
        if values.ndim != 3 or values.squeeze().ndim < 2 or _scores_of_boxes(answers[0]):
            continue
        for axis in (2, 1):
            width = values.shape[axis]
            if width == len(names):
                break
            if BLANK in names or not 0 < width - len(names) <= (1 if " " in names else 2):
                continue
            # Most steps of a sequence lie between its characters.
            usual, share = _usual_winner(answers, output, axis)
            if width == len(names) + 2 and (usual == 0 or share <= 0.5):
                note = f"class 0 is CTC's blank, and class {width - 1} the space"
                return PlacedNames((BLANK, *names, " "), (note,))
            if width == len(names) + 1 and usual in (0, width - 1):
                return _inserted(names, usual, BLANK, "CTC's blank")
    return None


def _with_background(names: Names, answers: Sequence[Tensors]) -> PlacedNames | None:
    """Add the background class, which wins in most boxes. SSD has it first, and DETR last."""
    for output in _scores_of_boxes(answers[0]):
        if answers[0][output].shape[2] == len(names) + 1:
            usual, share = _usual_winner(answers, output, 2)
            if usual in (0, len(names)) and share > 0.5 and _is_confident(answers, output, usual):
                return _inserted(names, usual, BACKGROUND, "the background")
    return None


def _inserted(names: Names, place: int, name: str, meaning: str) -> PlacedNames:
    return PlacedNames((*names[:place], name, *names[place:]), (f"class {place} is {meaning}",))


def _usual_winner(answers: Sequence[Tensors], output: str, axis: int) -> tuple[int, float]:
    """Return the class that wins most often, and its share of the wins."""
    winners = np.concatenate([answer[output].argmax(axis).ravel() for answer in answers])
    wins = np.bincount(winners, minlength=1)
    return int(wins.argmax()), float(wins.max() / max(len(winners), 1))


def _is_confident(answers: Sequence[Tensors], output: str, place: int) -> bool:
    """Whether the class at `place` usually scores high, as a background class does.

    In a model without a background, an empty box scores low even in the class that wins.
    """
    scores = np.concatenate([answer[output][..., place].ravel() for answer in answers])
    are_logits = any(answer[output].min(initial=0) < 0 for answer in answers)
    are_logs = are_logits and _are_probabilities(np.exp(np.minimum(answers[0][output], 1)))
    return bool(are_logs or np.median(scores) > (0 if are_logits else 0.5))


def _head(answers: Sequence[Tensors], count: int) -> Head | None:
    for attempt in (count, 0):
        with contextlib.suppress(UnknownLayout):
            return find_head(answers, attempt)
    return None


def _class_counts(values: Array) -> set[int]:
    """Return the numbers of classes that this output could stand for.

    Classes lie along the last axis or the first after the batch. One score may mean two classes.
    """
    sizes = {*values.shape[1:2], *values.shape[-1:]}
    if values.size == max(values.shape[:1], default=1):
        return sizes | {1, 2}
    is_mask = values.ndim == 4 and 1 in sizes and values.squeeze().ndim > 1
    return sizes | {1, 2} if is_mask else sizes - {1}


def _scores_of_boxes(outputs: Tensors) -> list[str]:
    """Return the outputs that have a row for each box of another output."""
    tables = {name: x.shape for name, x in outputs.items() if x.ndim == 3 and x.shape[1] > 1}
    boxes = {name: shape[:2] for name, shape in tables.items() if shape[2] == _BOX}
    return [
        name
        for name, shape in tables.items()
        if any(rows == shape[:2] for other, rows in boxes.items() if other != name)
    ]


def _fits_beside_boxes(values: Array, count: int) -> bool:
    """Whether each cell of a grid can hold a box, perhaps objectness, and `count` scores."""
    widths = {_BOX + count, _BOX + 1 + count}
    if values.ndim == 4:
        return any(anchors * max(widths) in _class_counts(values) for anchors in _ANCHORS)
    if values.ndim not in (2, 3):
        return values.ndim == 5 and values.shape[-1] in widths
    rows, columns = values.shape[-2:]
    if rows < columns and values.ndim == 3:
        rows, columns = columns, rows
    elif columns > _BOX and (_are_probabilities(values) or values[..., _BOX].min(initial=0) < 0):
        return False  # The steps of a sequence, whose columns are all class scores.
    has_keypoints = count == 1 and (columns - _BOX - 1) % 3 == 0
    return bool(rows > columns > _BOX and (columns in widths or has_keypoints))


def _are_probabilities(values: Array) -> bool:
    return bool(np.allclose(values.sum(axis=-1), 1, atol=0.05))


def _class_numbers(answers: Sequence[Tensors]) -> list[list[Array]]:
    """Return the outputs and columns that may hold class numbers instead of scores."""
    found = []
    for name, first in answers[0].items():
        values = [answer[name] for answer in answers]
        # Scores can be whole too: quantized ones, or those of a saturated softmax.
        if first.dtype.kind in "iu" and (first.itemsize > 1 or first.squeeze().ndim != 1):
            found.append(values)
        elif first.dtype.kind == "f" and first.ndim > 1:
            if first.shape[-1] in (6, 7) and first.shape[-2] != 1:
                found += [[x[..., column] for x in values] for column in (1, 5)]
            elif any(x.shape == (*first.shape, _BOX) for x in answers[0].values()):
                found.append(values)
    return [each for each in found if all(np.array_equal(x, np.rint(x)) for x in each)]


def _for_class_numbers(names: Names, numbers: Sequence[Array]) -> PlacedNames:
    if (highest := _highest(numbers)) >= len(names):
        raise _Misfit(f"at least {highest + 1:.0f} classes, as the model answers {highest:.0f}")
    return PlacedNames(names)


def _highest(numbers: Sequence[Array]) -> float:
    return max(float(each.max(initial=0)) for each in numbers)


def _describe(name: str, values: Array) -> str:
    if values.squeeze().ndim > 1 and values.ndim > 2:
        return f"{name!r}, whose shape is {values.shape}"
    return f"{max(values.shape[1:] or values.shape or (1,))} scores in {name!r}"
