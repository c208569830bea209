"""Fashion-MNIST items scattered over a canvas, with the boxes that a detector should find."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

from sdk.interface import Array

DATA = Path("/usr/share/datasets/fashion-mnist")
_SMALLEST, _LARGEST = 22, 60
# Of the smaller of two items, no more than this is covered by the other.
_OVERLAP = 0.15


class Scenes:
    """A seeded supply of scenes from the "train" or "t10k" split."""

    def __init__(self, split: str, side: int, tries: int) -> None:
        self._items, self._classes = fashion_items(split)
        self._side, self._tries = side, tries
        self._rng = np.random.default_rng(0)

    def draw(self, count: int) -> tuple[Array, list[Array]]:
        """Images (count, 3, side, side) in 0..1, and for each its rows of x1, y1, x2, y2, class."""
        images, truths = zip(*(self._scene() for _ in range(count)), strict=True)
        return np.stack(images), list(truths)

    def _scene(self) -> tuple[Array, Array]:
        rng, side = self._rng, self._side
        shades = Image.fromarray(rng.integers(0, 70, (4, 4, 3), np.uint8))
        ground = shades.resize((side, side), Image.Resampling.BILINEAR)
        rows: list[tuple[int, ...]] = []
        for index in rng.integers(len(self._items), size=self._tries):
            size = int(rng.integers(_SMALLEST, _LARGEST + 1))
            item = Image.fromarray(self._items[index]).resize((size, size))
            item = item.crop(item.point([0] * 32 + [255] * 224).getbbox())
            left, top = (int(rng.integers(side - extent + 1)) for extent in item.size)
            box = (left, top, left + item.width, top + item.height)
            if all(_covered(box, row) <= _OVERLAP for row in rows):
                ground.paste(tuple(rng.integers(190, 256, 3).tolist()), box, item)
                rows.append((*box, self._classes[index]))
        image = np.asarray(ground).transpose(2, 0, 1) / np.float32(255)
        return image, np.array(rows, np.float32)


def fashion_items(split: str) -> tuple[Array, Array]:
    """The grey pixels and the classes of the "train" or "t10k" split."""
    if not DATA.is_dir():
        raise FileNotFoundError(f"{DATA} is missing. Install dataset-fashion-mnist.")
    return _read(f"{split}-images-idx3", 16).reshape(-1, 28, 28), _read(f"{split}-labels-idx1", 8)


def _read(name: str, header: int) -> Array:
    data = gzip.decompress((DATA / f"{name}-ubyte.gz").read_bytes())
    return np.frombuffer(data, np.uint8, offset=header)


def _covered(a: tuple[int, ...], b: tuple[int, ...]) -> float:
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return width * height / min((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
