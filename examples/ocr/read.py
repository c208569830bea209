"""Print the lines of text in a picture, with the deployed release `ocr`. It needs OpenCV.

python examples/ocr/read.py examples/ocr/label.png
"""

from __future__ import annotations

import itertools
import sys
from typing import Any, Iterator

import cv2
import numpy as np

import sdk

IS_TEXT, IS_SURE = 0.3, 0.9
# The detector marks only the core of each line. This widens it again.
GROWTH = 1.6


def read(release: sdk.Model, picture: Any) -> list[str]:
    # An update may arrive at any moment. In this block, the models and the dictionary still match.
    with release.snapshot() as ocr:
        # Class 0 is CTC's blank, and the last class is a space.
        characters = ["", *ocr.files["dict.txt"].read_text("utf-8-sig").splitlines(), " "]
        texts = []
        for line in find_lines(ocr["det"], picture):
            is_upside_down = ocr["cls"].infer_image(line, channels="bgr")[0, 1] > IS_SURE
            upright = cv2.rotate(line, cv2.ROTATE_180) if is_upside_down else line
            scores = ocr["rec"].infer_image(upright, channels="bgr")[0]
            if scores.shape[1] != len(characters):
                sys.exit(f"dict.txt must have {scores.shape[1] - 2} lines, to match rec.onnx.")
            steps = scores.argmax(axis=1)
            texts.append("".join(characters[index] for index, _ in itertools.groupby(steps)))
    return [text.strip() for text in texts if text.strip()]


def find_lines(detector: sdk.Model, picture: Any) -> Iterator[Any]:
    """Cut out each line of text and level it, from the top of the picture down."""
    scores = detector.infer_image(picture, channels="bgr")[0, 0]
    mask = (cv2.resize(scores, picture.shape[1::-1]) > IS_TEXT).astype(np.uint8)
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    for centre, sides, angle in sorted(map(cv2.minAreaRect, outlines), key=lambda box: box[0][1]):
        length, height = max(sides), min(sides)
        if height < 3:
            continue
        slope = (angle + (90 if sides[0] < sides[1] else 0) + 90) % 180 - 90
        margin = GROWTH * length * height / (length + height)
        size = round(length + margin), round(height + margin)
        level = cv2.getRotationMatrix2D(centre, slope, 1)
        level[:, 2] += np.divide(size, 2) - centre
        yield cv2.warpAffine(picture, level, size, borderMode=cv2.BORDER_REPLICATE)


if __name__ == "__main__":
    if len(sys.argv) != 2 or (picture := cv2.imread(sys.argv[1])) is None:
        sys.exit("Give the path of one picture, such as examples/ocr/label.png.")
    try:
        print(*read(sdk.load("ocr"), picture), sep="\n")
    except sdk.EdgeError as error:
        sys.exit(str(error))
