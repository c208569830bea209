"""Draw what a deployed detector finds in each frame of a camera or a file. It needs OpenCV.

    python examples/camera.py NAME 0 boxes.jpg            # the first camera
    python examples/camera.py NAME drive.mp4 boxes.jpg    # a video or an image

boxes.jpg is always the latest frame. Deploy again while this runs, and it follows the new version.
"""

import sys
from typing import Iterator

import cv2
import numpy as np

import sdk

name, source, output = sys.argv[1:] if len(sys.argv) == 4 else sys.exit(__doc__)
model, camera = sdk.load(name), cv2.VideoCapture(int(source) if source.isdigit() else source)
if not camera.isOpened():
    sys.exit(f"Cannot read a frame from {source!r}. Give a camera's number, or a file.")


def frames() -> Iterator[np.ndarray]:
    while (frame := camera.read()[1]) is not None:
        yield frame


for result in sdk.pipeline(model.detect, frames(), channels="bgr"):
    frame = result.input
    for found in result.output:
        x1, y1, x2, y2 = map(round, found.box)
        cv2.rectangle(frame, (x1, y1), (x2, y2), (0, 255, 0), 2)
        cv2.putText(frame, found.name, (x1, y1 - 6), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 255, 0))
        print(f"{found.name} {found.score:.2f} at {x1} {y1} {x2} {y2}", flush=True)
    cv2.imwrite(output, frame)  # With a screen: cv2.imshow(name, frame), then cv2.waitKey(1).
