"""Records in an interface how its outputs are read, or why that is not known.

A statement comes first, then the model's own metadata, and last the answers alone.
"""

from __future__ import annotations

import contextlib
from typing import Mapping, Sequence

from msgspec.structs import replace

from sdk.errors import InputError
from sdk.interface import Head, Interface, Tensors
from sdk.processing.layouts.heads import Evidence, stated_head, surveyed_head
from sdk.processing.layouts.metadata import lists_boxes, own_statements, own_task
from sdk.processing.layouts.scores import find_scores, flat_outputs
from sdk.processing.layouts.separate import all_rows
from sdk.processing.layouts.statement import CLASSIFIERS, DETECTORS, Statement, UnknownLayout

_ROTATED = (
    "its boxes are rotated (OBB), which no --layout covers. Call `infer_image`, and decode the "
    "rows yourself"
)


def with_layout(
    interface: Interface,
    metadata: Mapping[str, str],
    answers: Sequence[Tensors],
    statement: Statement | None = None,
    *,
    squashed: Mapping[str, bool] | None = None,
    is_real: bool = False,
) -> Interface:
    """Raises `InputError` if the answers contradict `statement`. See `find_scores` for the rest."""
    evidence = Evidence(answers, interface.class_names, interface.preparation)
    if statement is None and own_task(metadata) == "obb":
        return replace(interface, unknown_layout=_ROTATED)
    if any(len({answer[name].ndim for answer in answers}) > 1 for name in answers[0]):
        return replace(interface, unknown_layout="an output's number of axes varies")
    is_flat = len(flat_outputs(evidence)) == len(answers[0])
    classifies = statement.kind in CLASSIFIERS if statement else is_flat
    try:
        if classifies:
            scores = find_scores(evidence, statement, squashed or {}, is_real)
            return replace(interface, scores=scores)
        return replace(interface, head=detector_head(evidence, metadata, statement))
    except UnknownLayout as cause:
        if statement:
            raise InputError(
                f"--layout {statement.kind} does not fit this model: {cause}. Check the layout and "
                "the class names."
            ) from cause
        kinds = ", ".join(CLASSIFIERS if classifies else DETECTORS)
        why = f"{cause}. State the layout when you build or deploy it, with --layout ({kinds})"
    # A classifier may also give its features, and then the names say which output is which.
    if not classifies and len(evidence.names) > 2:
        with contextlib.suppress(UnknownLayout):
            return replace(interface, scores=find_scores(evidence, None, squashed or {}, is_real))
    return replace(interface, unknown_layout=why)


def detector_head(
    evidence: Evidence, metadata: Mapping[str, str], statement: Statement | None
) -> Head:
    """Raises `UnknownLayout` unless the head is certain."""
    if statement:
        return stated_head(statement, evidence)
    # A model that was edited after its export keeps metadata that no longer fits.
    for own in own_statements(metadata):
        with contextlib.suppress(UnknownLayout):
            head = stated_head(own, evidence)
            # YOLO26's distances may be negative, which turns the boxes of idle rows inside out.
            if (lists_boxes(metadata) and not head.classes) or _has_its_boxes(head, evidence):
                return head
    return surveyed_head(evidence)


def _has_its_boxes(head: Head, evidence: Evidence) -> bool:
    """Whether a head's boxes are corners if it says so: only those always end after they begin."""
    boxes = all_rows(head.boxes, evidence.answers, slice(4))
    is_ordered = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    return not boxes.any() or bool(is_ordered.mean() > 0.95) == head.corners
