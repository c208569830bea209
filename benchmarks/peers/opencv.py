"""A YOLOv8 detector's steps as careful users write them, with OpenCV and none of edgeship."""

from typing import Any

import cv2
import numpy as np

from sdk.interface import Array


def letterbox(frame: Array, side: int) -> tuple[Array, float, tuple[int, int]]:
    """Return the BGR canvas, the scale, and the padding at the left and the top."""
    height, width = frame.shape[:2]
    scale = side / max(height, width)
    size = round(width * scale), round(height * scale)
    left, top = (side - size[0]) // 2, (side - size[1]) // 2
    borders = top, side - size[1] - top, left, side - size[0] - left
    resized = cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR)
    canvas = cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=(114, 114, 114))
    return canvas, scale, (left, top)


def blob(canvas: Array) -> Array:
    return np.asarray(cv2.dnn.blobFromImage(canvas, 1 / 255, swapRB=True))


def decode(
    output: Array,
    frame: Array,
    scale: float,
    padding: tuple[int, int],
    confidence: float = 0.25,
    iou: float = 0.5,
) -> list[tuple[Any, float, int]]:
    """Return the corners, score and class of each object, best first. No loop visits the cells."""
    best = output[0, 4:].max(axis=0)
    cells, scores = output[0][:, best >= confidence], best[best >= confidence]
    classes = cells[4:].argmax(axis=0)
    rectangles = np.concatenate([cells[:2] - cells[2:4] / 2, cells[2:4]]).T
    found = []
    for number in np.unique(classes):
        own = np.flatnonzero(classes == number)
        kept = own[np.ravel(cv2.dnn.NMSBoxes(rectangles[own], scores[own], 0, iou)).astype(int)]
        starts = (rectangles[kept, :2] - padding) / scale
        corners = np.hstack([starts, starts + rectangles[kept, 2:] / scale])
        corners = corners.clip(0, frame.shape[1::-1] * 2).tolist()
        found += zip(corners, scores[kept].tolist(), [int(number)] * len(kept), strict=True)
    return sorted(found, key=lambda each: -each[1])
