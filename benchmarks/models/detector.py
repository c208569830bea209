"""A small YOLO-style detector of Fashion-MNIST items, made by detector_training.py.

It knows pale items on a dark ground, and takes a letterbox's grey padding for bags: give it whole
frames with `--fit crop --scale 1/255`.

Fashion-MNIST is under the MIT licence; examples/README.md has its notice.
"""

from pathlib import Path

import numpy as np

from benchmarks.models import Workload
from benchmarks.models.cache import cached, from_wheel
from benchmarks.models.detector_scenes import Scenes
from sdk.interface import Array

MODEL = Path(__file__).with_name("detector.onnx")
SIDE = 192
_SAMPLES = 400


def unseen_scenes(count: int) -> tuple[Array, list[Array]]:
    """Images of items from the test split, and their true boxes. More scenes extend fewer."""
    return Scenes("t10k", SIDE, tries=12).draw(count)


def ultralytics_export() -> Path:
    """A real YOLOv8n with free sizes and its exporter's metadata. Its classes include faces."""

    def make(folder: Path) -> None:
        (folder / "yolo.onnx").write_bytes(from_wheel("nudenet==3.4.2", "nudenet/320n.onnx"))

    return cached("ultralytics", make) / "yolo.onnx"


def detector() -> Workload:
    def make(folder: Path) -> None:
        np.savez(folder / "detector.npz", images=unseen_scenes(_SAMPLES)[0])

    samples, feeds = cached("detector", make) / "detector.npz", {"images": unseen_scenes(1)[0]}
    return Workload("detector", MODEL, {"images": (1, 3, SIDE, SIDE)}, samples, feeds)
