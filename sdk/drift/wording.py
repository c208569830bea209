"""Puts shifts into plain words. The words are coarse, so they give away no call's figures."""

from __future__ import annotations

import math
from collections import Counter
from typing import Iterator, Sequence

from sdk.base.text import printable
from sdk.bundle.baseline import Baseline, TensorBaseline, TensorKind
from sdk.bundle.reading import Rule
from sdk.drift.figures import figure_named
from sdk.drift.shifts import RARE_CLASSES, Shift
from sdk.findings import Change

_MOST_CHANGES, _MOST_OF_A_KIND, _LONGEST_NAME = 8, 3, 40
# A shift is large at this factor, or where it has no factor, at this many times the least.
_MUCH_FACTOR, _MUCH_SIZE = 2.5, 3.0
_FACTORS: dict[float, str] = {
    1 / 100: "a hundredth",
    1 / 20: "a twentieth",
    1 / 10: "a tenth",
    1 / 5: "a fifth",
    1 / 4: "a quarter",
    1 / 3: "a third",
    1 / 2: "half",
    2 / 3: "two thirds",
    3 / 2: "1.5 times",
    2: "twice",
    **{times: f"{times} times" for times in (3, 4, 5, 10, 20)},
    50: "many times",
}
_UNCHANGING = "the input never changes"
_BLANKS = {
    "black": "the pictures are black",
    "blank": "the pictures are blank",
    "silent": "the audio is silent",
}


def describe(shifts: Sequence[Shift], baseline: Baseline, names: Sequence[str]) -> list[Change]:
    """Return the largest shifts, those of inputs first. `names` are the class names."""
    return list(_changes(shifts, baseline, names))[:_MOST_CHANGES]


def blank_change(tensor: TensorBaseline, blank: str, baseline: Baseline) -> Change:
    if blank == "nan":
        return _change(tensor, "blank", f"{_named(tensor)} holds NaN or infinity")
    return _change(tensor, "blank", _placed(_BLANKS[blank], tensor, baseline))


def frozen_change(tensor: TensorBaseline) -> Change:
    is_picture = tensor.kind == TensorKind.PICTURE
    return _change(tensor, "frozen", "the picture is frozen" if is_picture else _UNCHANGING)


def _changes(shifts: Sequence[Shift], baseline: Baseline, names: Sequence[str]) -> Iterator[Change]:
    said: Counter[tuple[int, str]] = Counter()
    for shift in sorted(shifts, key=lambda each: (each.tensor, -each.size)):
        tensor, (kind, _, number) = baseline.tensors[shift.tensor], shift.figure.partition(" ")
        said[shift.tensor, kind] += 1
        if said[shift.tensor, kind] > _MOST_OF_A_KIND:
            continue
        if kind == "class":
            text = _share_words(shift, tensor, _class_words(tensor, int(number), names))
        elif shift.figure == RARE_CLASSES:
            text = _share_words(shift, tensor, "are classes that the samples seldom had")
        else:
            text = f"column {number} is {_words(shift)}" if number else _words(shift)
        figure = "confidence" if kind == "doubt" else shift.figure
        yield _change(tensor, figure, _placed(text, tensor, baseline))


def _change(tensor: TensorBaseline, figure: str, text: str) -> Change:
    return Change(_side(tensor), tensor.name[:_LONGEST_NAME], figure, printable(text))


def _side(tensor: TensorBaseline) -> str:
    return "output" if tensor.is_output else "input"


def _named(tensor: TensorBaseline) -> str:
    return f"{_side(tensor)} '{tensor.name[:_LONGEST_NAME]}'"


def _placed(text: str, tensor: TensorBaseline, baseline: Baseline) -> str:
    """Name the tensor, unless the words can mean only one."""
    if tensor.kind in (TensorKind.VALUES, TensorKind.TOKENS, TensorKind.TEXT):
        return f"{_named(tensor)} is {text}"
    is_alone = sum(each.kind == tensor.kind for each in baseline.tensors) == 1
    return text if is_alone else f"{text} in {_named(tensor)}"


def _words(shift: Shift) -> str:
    figure = figure_named(shift.figure)
    assert figure is not None
    if figure.is_count and not shift.recent:
        return "finds no boxes" if shift.figure == "boxes" else "finds nothing"
    factor = max(shift.recent, 1e-9) / max(shift.usual, 1e-9)
    nearest = min(_FACTORS, key=lambda each: abs(math.log(each / factor)))
    moved = abs(figure.scaled(shift.recent) - figure.scaled(shift.usual))
    is_much = shift.size >= _MUCH_SIZE if figure.floor is None else moved >= math.log(_MUCH_FACTOR)
    words = figure.rose if shift.recent > shift.usual else figure.fell
    return words.format(much="much " * is_much, times=_FACTORS[nearest])


def _class_words(tensor: TensorBaseline, number: int, names: Sequence[str]) -> str:
    name = f"'{names[number][:_LONGEST_NAME]}'" if 0 <= number < len(names) else None
    if tensor.reading is not None and tensor.reading.rule == Rule.LABELS:
        return f"say yes to {name or f'label {number}'}"
    return f"are {name or f'class {number}'}"


def _share_words(shift: Shift, tensor: TensorBaseline, what: str) -> str:
    unit = "boxes" if tensor.kind == TensorKind.BOXES else "answers"
    way = "up" if shift.recent > shift.usual else "down"
    kind, _, number = shift.figure.partition(" ")
    is_bound = kind == "class" and int(number) not in dict(tensor.classes)
    usual = f"at most {math.ceil(100 * shift.usual)}%" if is_bound else f"{shift.usual:.0%}"
    return f"{round(shift.recent * 20) / 20:.0%} of {unit} {what}, {way} from {usual}"
