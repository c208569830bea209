"""What `--layout` says of a model's outputs, such as "yolov5" or "split,xyxy,normalised"."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from sdk.base.text import suggest
from sdk.errors import InputError

DETECTORS = ("yolov8", "yolov5", "end-to-end", "split", "detr", "rt-detr", "ssd")
CLASSIFIERS = ("logits", "probabilities", "multi-label")
_DETAILS: dict[str, tuple[str, Any]] = {
    "cxcywh": ("box", "cxcywh"),
    "xyxy": ("box", "xyxy"),
    "yxyx": ("box", "yxyx"),
    "pixels": ("normalised", False),
    "normalised": ("normalised", True),
    "normalized": ("normalised", True),
    "rows-first": ("columns_first", False),
    "columns-first": ("columns_first", True),
}


class UnknownLayout(Exception):
    """No layout fits the outputs, or several do."""


class Statement(NamedTuple):
    """What is left at None is read from the shapes and the answers."""

    kind: str
    box: str | None = None
    normalised: bool | None = None
    columns_first: bool | None = None
    # The output that holds the boxes, or a classifier's scores.
    output: str | None = None
    # How many keypoints a row has, and how many values each of them.
    keypoints: tuple[int, int] | None = None


def parse_statement(text: object) -> Statement:
    kind, *words = (word.strip() for word in str(text).split(","))
    kind, kinds = kind.lower(), (*DETECTORS, *CLASSIFIERS)
    if kind not in kinds:
        raise InputError(f"--layout is {text!r}. Begin it with one of: {', '.join(kinds)}.")
    details: dict[str, Any] = {}
    for word in filter(None, words):
        field, value = _detail(word)
        if details.setdefault(field, value) != value:
            raise InputError(f"In --layout, {word!r} contradicts an earlier word. Give only one.")
        is_idle = field in ("keypoints", "columns_first") and kind not in DETECTORS[:3]
        if is_idle or (field != "output" and kind in CLASSIFIERS):
            raise InputError(f"In --layout, {word!r} has no effect on {kind}. Leave it out.")
    return Statement(kind, **details)


def _detail(word: str) -> tuple[str, Any]:
    if word.lower() in _DETAILS:
        return _DETAILS[word.lower()]
    if named := re.fullmatch(r"output\s*=\s*(.+)", word, re.IGNORECASE):
        return "output", named[1]
    if sized := re.fullmatch(r"keypoints\s*=\s*([1-9][0-9]{0,3})x([23])", word.lower()):
        return "keypoints", (int(sized[1]), int(sized[2]))
    known = [*_DETAILS, "output=NAME", "keypoints=17x3"]
    raise InputError(f"--layout has the unknown word {word!r}. {suggest(word, known)}")
