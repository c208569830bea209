"""From a 640x480 frame to ResNet-18's scores, against Pillow, numpy and a default session."""

import io
import logging
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import host_tools
import sdk
from benchmarks.models import MODELS
from benchmarks.models.cache import from_wheel
from benchmarks.models.samples import PHOTOS
from benchmarks.report import Row, at_least, at_most, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from sdk.interface import Array
from sdk.processing.images import prepare_image

_SAMPLES = 400
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def frames(count: int) -> Iterator[Image.Image]:
    """Overlapping crops of a few photos, each of 640x480."""
    photos = [
        Image.open(io.BytesIO(from_wheel(wheel, member))).convert("RGB")
        for wheel, members in PHOTOS.items()
        for member in members
    ]
    rng = random.Random(0)
    for photo in rng.choices(photos, k=count):
        unit = int(min(photo.width / 4, photo.height / 3) * rng.uniform(0.6, 1))
        left, top = rng.randint(0, photo.width - 4 * unit), rng.randint(0, photo.height - 3 * unit)
        yield photo.resize((640, 480), box=(left, top, left + 4 * unit, top + 3 * unit))


def with_pillow(frame: Array) -> Array:
    """With care: one resize, of the central window alone, and float32 throughout."""
    side = 0.875 * min(frame.shape[:2])
    top, left = ((extent - side) / 2 for extent in frame.shape[:2])
    window = (left, top, left + side, top + side)
    picture = Image.fromarray(frame).resize((224, 224), Image.Resampling.BILINEAR, window)
    values = (np.asarray(picture, np.float32) / 255 - _MEAN) / _STD
    return np.ascontiguousarray(values.transpose(2, 0, 1)[None])


def rows(photos: Path) -> Iterator[Row]:
    import onnxruntime

    photos.mkdir()
    *samples, unseen = frames(_SAMPLES + 1)
    for number, picture in enumerate(samples):
        picture.save(photos / f"{number:03}.jpg", quality=95)
    path, frame = MODELS["resnet18"]().path, np.asarray(unseen)
    host_tools.deploy(path, name="resnet18", samples=photos, preprocess="imagenet")
    model, session = sdk.load("resnet18", follow=False), onnxruntime.InferenceSession(path)
    preparation, tensor = model.preparation, with_pillow(frame)
    assert preparation is not None

    whole = time_interleaved(
        {
            "theirs": lambda: session.run(None, {"image": with_pillow(frame)}),
            "ours": lambda: model.infer_image(frame, channels="rgb"),
        }
    )
    ours, theirs = (f"{1e3 * whole[side].seconds:.2f} ms" for side in ("ours", "theirs"))
    what = f"Frame to scores ({model.variant}; {ours} against {theirs})"
    yield at_least(what, whole["ours"].speedup, 2.8)

    running = {"theirs": lambda: session.run(None, {"image": tensor})}
    alone = time_interleaved({**running, "ours": lambda: model.infer(tensor)})
    yield Row("The model alone", "", f"{alone['ours'].speedup:.2f}x")

    preparing = time_interleaved(
        {"theirs": lambda: with_pillow(frame), "ours": lambda: prepare_image(frame, preparation)}
    )
    ours, theirs = (f"{1e3 * preparing[side].seconds:.2f} ms" for side in ("ours", "theirs"))
    what = f"The preparation alone ({ours} against {theirs})"
    yield Row(what, "", f"{preparing['ours'].speedup:.2f}x")

    levels = np.abs(prepare_image(frame, preparation) - tensor)[0] * 255 * _STD[:, None, None]
    # Pillow rounds to whole levels after each of its two passes.
    yield at_most("Largest difference from Pillow", float(levels.max()), 1.01, "{:.2f} of 255")


if __name__ == "__main__":
    logging.disable()  # The loaded model would remark on its store's removal.
    with scratch_home() as folder:
        sys.exit(0 if print_report("Camera", rows(folder / "photos")) else 1)
