"""The models, their later versions, and live pictures that no build has seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.models import retrained
from benchmarks.models.cache import cached
from benchmarks.models.detector import SIDE
from benchmarks.models.detector_scenes import Scenes, fashion_items
from benchmarks.models.samples import crop_pixels, turned_lines
from sdk.interface import Array

# Pictures with their channels last, and their classes if they have any.
_Drawn = tuple[Array, Array | None]


@dataclass(frozen=True)
class Case:
    # Its key in `STUDIES`, which has its file, its samples and its preprocessing.
    name: str
    title: str
    draw: Callable[[], _Drawn]
    fine_tuned: Callable[[], Path] | None = None
    # The ways in which its fine-tune is broken.
    faults: tuple[str, ...] = ()

    @property
    def pictures(self) -> Array:
        pictures: Array = np.load(self.folder() / "pictures.npy", mmap_mode="r")
        return pictures

    @property
    def labels(self) -> Array | None:
        path = self.folder() / "labels.npy"
        return np.load(path) if path.exists() else None

    def folder(self) -> Path:
        def make(folder: Path) -> None:
            pictures, labels = self.draw()
            np.save(folder / "pictures.npy", pictures)
            if labels is not None:
                np.save(folder / "labels.npy", labels)

        return cached(f"field-{self.name}-pictures", make)


def _clothes() -> _Drawn:
    items, labels = fashion_items("t10k")
    return items[2000:, ..., None], labels[2000:]


def _scenes() -> _Drawn:
    scenes = Scenes("t10k", SIDE, tries=12)
    scenes.draw(400)  # These are the samples.
    images = scenes.draw(1500)[0].transpose(0, 2, 3, 1)
    return np.rint(255 * images).astype(np.uint8, order="C"), None


def _lines() -> _Drawn:
    lines, labels = zip(*(turned_lines(400, 192, seed) for seed in range(1, 6)), strict=True)
    return np.concatenate(lines), np.concatenate(labels)


def _photos() -> _Drawn:
    return crop_pixels(300, 256, seed=1)[0], None


FASHION = Case("fashion", "The example", _clothes, retrained.fine_tuned_classifier, ("shifted",))
DETECTOR = Case(
    "detector", "YOLO-style detector", _scenes, retrained.fine_tuned_detector, ("shifted", "blind")
)
TEXT = Case(
    "ppocr-cls", "PP-OCR classifier", _lines, retrained.fine_tuned_text_classifier, ("shifted",)
)
RESNET = Case("resnet18", "ResNet-18", _photos)
CASES = (FASHION, DETECTOR, TEXT)


def _dark(picture: Array) -> Array:
    return picture // 3


def _blurred(picture: Array) -> Array:
    """Each pixel becomes the mean of 5x5."""
    padded = np.pad(picture.astype(np.uint16), ((2, 2), (2, 2), (0, 0)), "edge")
    rows = np.sum([padded[at : at + picture.shape[0]] for at in range(5)], 0, np.uint16)
    sums = np.sum([rows[:, at : at + picture.shape[1]] for at in range(5)], 0, np.uint16)
    return np.asarray(sums // 25, np.uint8)


def _fogged(picture: Array) -> Array:
    """Half of each pixel is a pale grey."""
    return picture // 2 + 100


@dataclass(frozen=True)
class Condition:
    apply: Callable[[Array], Array]
    # The figure that drift must name, since a flag with the wrong words would mislead.
    figure: str


CONDITIONS: Mapping[str, Condition] = {
    "dark": Condition(_dark, "brightness"),
    "blurred": Condition(_blurred, "sharpness"),
    "fogged": Condition(_fogged, "contrast"),
}
