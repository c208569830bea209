"""A camera loop: print what a deployed classifier or YOLOv8-style detector sees in each frame.

    python examples/camera.py NAME              # the first camera
    python examples/camera.py NAME drive.mp4    # a video or image file

The model must have been deployed with its preparation, such as `--preprocess yolo`. Deploy it
again while this runs, and the version changes between two frames. It needs OpenCV.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any, Iterator

import cv2
import numpy as np

import sdk

CONFIDENT, SAME_OBJECT = 0.25, 0.5


def frames(source: str) -> Iterator[Any]:
    camera = cv2.VideoCapture(int(source)) if source.isdigit() else cv2.VideoCapture(source)
    try:
        is_read, frame = camera.read()
        if not is_read:
            sys.exit(f"Cannot read a frame from {source!r}. Give a camera's number, or a file.")
        while is_read:
            yield frame
            is_read, frame = camera.read()
    finally:
        camera.release()


def name_of(model: sdk.Model, index: int) -> str:
    return model.class_names[index] if model.class_names else f"class {index}"


def objects(model: sdk.Model, cells: Any, frame: Any) -> Iterator[str]:
    """Each of the cells has a box's centre and size in the input's pixels, then class scores."""
    cells = cells[cells[:, 4:].max(axis=1) >= CONFIDENT]
    scores, classes = cells[:, 4:].max(axis=1), cells[:, 4:].argmax(axis=1)
    starts, sizes = cells[:, :2] - cells[:, 2:4] / 2, cells[:, 2:4]
    boxes = model.placement(frame).to_frame(np.hstack([starts, starts + sizes]))
    rectangles = np.hstack([starts, sizes]).tolist()
    for index in np.ravel(cv2.dnn.NMSBoxes(rectangles, scores.tolist(), CONFIDENT, SAME_OBJECT)):
        corners = " ".join(f"{value:.0f}" for value in boxes[index])
        yield f"{name_of(model, classes[index])} {scores[index]:.2f} at {corners}"


def describe(model: sdk.Model, frame: Any) -> str:
    answer = model.infer_image(frame, channels="bgr")  # OpenCV's order.
    if isinstance(answer, dict) or answer.ndim not in (2, 3):
        sys.exit("This example reads one output: (1, classes) or (1, 4 + classes, cells).")
    if answer.ndim == 2:
        return name_of(model, int(answer.argmax()))
    return "; ".join(objects(model, answer[0].T, frame)) or "nothing"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a deployed model's name, or an .edge file")
    parser.add_argument("source", nargs="?", default="0", help="a camera's number, or a file")
    arguments = parser.parse_args()
    try:
        model = sdk.load(arguments.model)
        for number, frame in enumerate(frames(arguments.source)):
            with contextlib.suppress(sdk.BusyError):  # The next frame is better than a late one.
                print(f"frame {number} ({model.version}): {describe(model, frame)}", flush=True)
    except sdk.EdgeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
