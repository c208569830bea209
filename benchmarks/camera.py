"""From a camera frame to ResNet-18's scores and to YOLOv8n's boxes, against users' own code."""

import io
import logging
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
from msgspec.structs import replace
from PIL import Image

import host_tools
import sdk
from benchmarks.models import MODELS
from benchmarks.models.cache import from_wheel
from benchmarks.models.detector import ultralytics_export
from benchmarks.models.samples import PHOTOS
from benchmarks.peers import opencv
from benchmarks.report import Row, at_least, at_most, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from sdk.bundle.archive import open_bundle
from sdk.interface import Array, Interface
from sdk.processing.images import place_image, prepare_image
from sdk.processing.results import Geometry, read_detections

_SAMPLES = 400
# The export's own size, YOLO's usual one, and one that does not divide the frame's.
_SIDES = (320, 640, 416)
_HD = (1280, 720)
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def frames(count: int, size: tuple[int, int] = (640, 480)) -> Iterator[Image.Image]:
    """Overlapping crops of a few photos, each stretched to `size`."""
    photos = [
        Image.open(io.BytesIO(from_wheel(wheel, member))).convert("RGB")
        for wheel, members in PHOTOS.items()
        for member in members
    ]
    rng = random.Random(0)
    for photo in rng.choices(photos, k=count):
        unit = int(min(photo.width / 4, photo.height / 3) * rng.uniform(0.6, 1))
        left, top = rng.randint(0, photo.width - 4 * unit), rng.randint(0, photo.height - 3 * unit)
        yield photo.resize(size, box=(left, top, left + 4 * unit, top + 3 * unit))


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


def by_hand(session: Any, frame: Array) -> object:
    canvas, scale, padding = opencv.letterbox(frame, _SIDES[0])
    (output,) = session.run(None, {"images": opencv.blob(canvas)})
    return opencv.decode(output, frame, scale, padding)


def video_rows(model: sdk.Model, session: Any, video: list[Array]) -> Iterator[Row]:
    """Time whole passes over frames in memory, with the pipeline's start and end included."""
    loops: dict[str, Callable[[], object]] = {
        "theirs": lambda: [by_hand(session, frame) for frame in video],
        "plain": lambda: [model.detect(frame, channels="bgr") for frame in video],
        "ours": lambda: [each.output for each in sdk.pipeline(model.detect, video, channels="bgr")],
    }
    timings = time_interleaved(loops)
    ours, theirs = (f"{len(video) / timings[side].seconds:.0f}" for side in ("ours", "theirs"))
    what = f"Frames to boxes in a pipeline ({ours} a second against {theirs})"
    yield at_least(what, timings["ours"].speedup, 1.6)
    yield Row("The same frames in a loop around `detect`", "", f"{timings['plain'].speedup:.2f}x")


def detection_rows(folder: Path) -> Iterator[Row]:
    import onnxruntime

    (photos := folder / "frames").mkdir()
    for number, picture in enumerate(frames(_SAMPLES // 2, _HD)):
        picture.save(photos / f"{number:03}.jpg", quality=95)
    path = ultralytics_export()
    host_tools.deploy(path, name="yolo", samples=photos)
    host_tools.build(path, bundle := folder / "yolo.edge", variants=["onnx-fp32"])
    model, session = sdk.load("yolo", follow=False), onnxruntime.InferenceSession(path)
    # The frame with the most objects is the most work to decode.
    video = [np.asarray(picture)[..., ::-1].copy() for picture in frames(32, _HD)]
    frame = max(video, key=lambda each: len(model.detect(each, channels="bgr")))

    whole = time_interleaved(
        {
            "theirs": lambda: by_hand(session, frame),
            "ours": lambda: model.detect(frame, channels="bgr"),
        }
    )
    ours, theirs = (f"{1e3 * whole[side].seconds:.2f} ms" for side in ("ours", "theirs"))
    what = f"1280x720 frame to boxes ({model.variant}; {ours} against {theirs})"
    yield Row(what, "", f"{whole['ours'].speedup:.2f}x")
    yield from video_rows(model, session, video)
    with open_bundle(bundle) as opened:
        interface = opened.manifest.interface
    for side in _SIDES:
        yield from _around_the_model(frame, side, interface, session)


def _around_the_model(frame: Array, side: int, interface: Interface, session: Any) -> Iterator[Row]:
    """Time the preprocessing and the decoding of one real answer, without the model between."""
    head, names = interface.head, interface.class_names
    assert head is not None and interface.preparation is not None
    preparation = replace(interface.preparation, height=side, width=side)
    canvas, scale, padding = opencv.letterbox(frame, side)
    (output,) = session.run(None, {"images": opencv.blob(canvas)})

    def decode() -> object:
        geometry = Geometry(_HD, (side, side), place_image(frame, preparation))
        return read_detections(head, {head.boxes.output: output}, names, geometry, 0.25, None)

    def prepare(module: ModuleType | None) -> object:
        sys.modules["cv2"] = module  # type: ignore[assignment]
        try:
            return prepare_image(frame, preparation, channels="bgr")
        finally:
            sys.modules["cv2"] = cv2

    steps: dict[str, Callable[[], object]] = {
        "their preprocessing": lambda: opencv.blob(opencv.letterbox(frame, side)[0]),
        "their decoding": lambda: opencv.decode(output, frame, scale, padding),
        "with OpenCV": partial(prepare, cv2),
        "with numpy alone": partial(prepare, None),
        "decoding": decode,
    }
    ms = {name: 1e3 * each.seconds for name, each in time_interleaved(steps, rounds=7).items()}
    theirs = ms["their preprocessing"], ms["their decoding"]
    for way in ("with OpenCV", "with numpy alone"):
        what = (
            f"Preprocessing + decoding at {side}, {way} ({ms[way]:.2f} + {ms['decoding']:.2f} ms "
            f"against {theirs[0]:.2f} + {theirs[1]:.2f})"
        )
        yield at_least(what, sum(theirs) / (ms[way] + ms["decoding"]), 1)


if __name__ == "__main__":
    logging.disable()  # The loaded model would remark on its store's removal.
    with scratch_home() as folder:
        results = [*rows(folder / "photos"), *detection_rows(folder)]
        sys.exit(0 if print_report("Camera", results) else 1)
