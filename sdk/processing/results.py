"""Turns a model's outputs into what an app wants: objects in its frame, or classes."""

from __future__ import annotations

from dataclasses import InitVar, dataclass, field
from functools import cached_property, partial
from typing import Callable, Sequence

import numpy as np

from sdk.errors import InferenceError
from sdk.interface import Array, Head, Scores, Tensors
from sdk.processing.boxes import activate, find_boxes, read_list
from sdk.processing.images import Placement


@dataclass(frozen=True)
class Detection:
    """One object that `Model.detect` found.

    `box` is x1, y1, x2, y2 in the frame's pixels, clipped to the frame. `score` is from 0 to 1.
    `name` is the class's name, or its number as text if the model has no names. From a pose model,
    `keypoints` has a row for each point: x and y, clipped likewise, and any score.
    From a segmentation model, `mask` is an array of booleans with the frame's height and width.
    Both are None otherwise.
    """

    box: tuple[float, float, float, float]
    score: float
    class_id: int
    name: str
    keypoints: Array | None = field(default=None, compare=False, repr=False)
    # Not a field, so that `dataclasses.asdict` gives only data.
    _draw_mask: InitVar[Callable[[], Array] | None] = None

    def __post_init__(self, _draw_mask: Callable[[], Array] | None) -> None:
        vars(self)["_draw_mask"] = _draw_mask

    @cached_property
    def mask(self) -> Array | None:
        """Drawn on first use, since it costs more than all the rest."""
        draw = vars(self)["_draw_mask"]
        return draw() if draw else None


@dataclass(frozen=True)
class Classification:
    """One class from `Model.classify`, with its probability as `score`.

    `name` is the class's name, or its number as text if the model has no names.
    """

    class_id: int
    name: str
    score: float


@dataclass(frozen=True)
class Geometry:
    """The width and height of a frame and of the model's input, and how one lies in the other."""

    frame: tuple[int, int]
    canvas: tuple[int, int]
    placement: Placement

    def to_frame(self, points: Array, normalised: bool) -> Array:
        """Convert an array whose last axis is x, y."""
        pixels = points * self.canvas if normalised else points
        return np.asarray((pixels - self.placement[2:]) / self.placement[:2])


def read_detections(
    head: Head,
    answer: Tensors,
    names: Sequence[str],
    geometry: Geometry,
    confidence: float,
    iou: float | None,
) -> list[Detection]:
    with np.errstate(invalid="ignore"):
        # A score of 0 marks a row that only fills up a list.
        found = next(find_boxes(head, answer, max(confidence, 1e-9), iou, every_class=False))
    # NaN is below every threshold, so a broken model would seem to see an empty scene.
    if not (_has_finite_scores(head, answer) and np.isfinite(found.corners).all()):
        raise InferenceError("The model gave NaN or infinity, so its objects are not known.")
    if not len(kept := found.objects):
        return []
    corners = geometry.to_frame(found.corners[kept].reshape(-1, 2, 2), head.normalised)
    corners = np.minimum(np.maximum(corners, 0), geometry.frame)
    # A box that lies in a letterbox's padding has nothing left.
    has_area = (corners[:, 1] > corners[:, 0]).all(axis=1)
    kept, boxes = kept[has_area], corners[has_area].reshape(-1, 4).tolist()
    keypoints: Sequence[Array | None] = [None] * len(kept)
    masks: Sequence[Callable[[], Array] | None] = [None] * len(kept)
    if head.extras and len(kept):
        extras = head.boxes.read(answer)[0, found.rows[kept], -head.extras :].astype(np.float32)
        if head.keypoints:
            rows = extras.reshape(len(kept), -1, head.keypoints.values)
            points = geometry.to_frame(rows[..., :2], head.keypoints.normalised)
            rows[..., :2] = points.clip(0, geometry.frame)
            keypoints = list(rows)
        elif head.masks:
            maps = answer[head.masks.output][0]
            maps = maps.transpose(2, 0, 1) if head.masks.channels_last else maps
            masks = [partial(_mask, maps, mix, box, geometry) for mix, box in zip(extras, boxes)]
    scores, classes = found.scores[kept].tolist(), found.classes[kept].astype(int).tolist()
    return [
        Detection(tuple(box), score, number, _name(names, number), points, mask)
        for box, score, number, points, mask in zip(boxes, scores, classes, keypoints, masks)
    ]


def _has_finite_scores(head: Head, answer: Tensors) -> bool:
    if not head.classes:
        return bool(np.isfinite(read_list(head, answer)).all())
    columns = np.s_[:] if head.scores else np.s_[4 : 4 + head.objectness + head.classes]
    scores = (*head.scores, head.boxes)[0].read(answer)[..., columns]
    return bool(np.isfinite(scores.max(initial=0)))


def read_classes(
    layout: Scores, answer: Tensors, names: Sequence[str], top: int | None
) -> list[Classification]:
    values = answer[layout.output].ravel().astype(np.float64) * layout.scale
    with np.errstate(invalid="ignore"):
        scores = activate(values, layout.activation)
    if np.isnan(scores).any():
        raise InferenceError(f"The model gave NaN in '{layout.output}', so no class has a score.")
    scores = scores.clip(0, 1)
    if len(scores) == 1 and len(names) != 1:  # One score is the second class's, of two.
        values = scores = np.array([1 - scores[0], scores[0]])
    # Large logits all round to a probability of 1, so it is they that are sorted.
    best = np.argsort(-values, kind="stable")[:top].tolist()
    return [Classification(number, _name(names, number), float(scores[number])) for number in best]


def _name(names: Sequence[str], number: int) -> str:
    return names[number] if 0 <= number < len(names) else str(number)


def _mask(prototypes: Array, mix: Array, box: Sequence[float], geometry: Geometry) -> Array:
    """Mix the prototypes, and read the result at the centre of each frame pixel in the box."""
    logits = np.einsum("c,chw->hw", mix, prototypes)  # BLAS would wake threads of its own.
    spans = [slice(*(int(np.ceil(box[end] - 0.5)) for end in (axis, axis + 2))) for axis in (0, 1)]
    for axis, span in enumerate(spans):  # Across and then down, with a turn before each.
        logits = logits.T
        scale, pad = geometry.placement[axis], geometry.placement[2 + axis]
        centres = (np.arange(span.start, span.stop) + 0.5) * scale + pad
        places = (centres * len(logits) / geometry.canvas[axis] - 0.5).clip(0, len(logits) - 1)
        before = places.astype(np.intp)
        after, shares = np.minimum(before + 1, len(logits) - 1), (places - before)[:, None]
        logits = logits[before] + (logits[after] - logits[before]) * shares.astype(np.float32)
    mask = np.zeros(geometry.frame[::-1], bool)
    mask[spans[1], spans[0]] = logits > 0
    return mask
