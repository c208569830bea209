"""Real models, each with samples from one condition and held-out inputs in several others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import MODELS
from benchmarks.models.detector import MODEL as DETECTOR
from benchmarks.models.detector import SIDE
from benchmarks.models.detector_scenes import Scenes, fashion_items
from benchmarks.models.samples import crop_pixels, photos, tokens, turned_lines
from host_tools.samples.images.preprocessing import find_preparation
from host_tools.samples.options import SampleOptions
from sdk.interface import Array, Tensors, TensorSpec
from sdk.processing.images import prepare_image

AS_SAMPLED, DARKER, BRIGHTER = "as sampled", "darker", "brighter"
_BATCH = 16
_SAMPLES = 400


@dataclass(frozen=True)
class Round:
    """Some held-out calls."""

    feeds: list[Tensors]
    # From the first output of each call to points out of 100, for each input or group of inputs.
    score: Callable[[Sequence[Array]], Array]


@dataclass(frozen=True)
class Study:
    title: str
    measure: str
    path: Path
    # For `deploy`: the samples, and the preparation where it is stated.
    options: Mapping[str, Any]
    # Each gives other inputs for each number below `rounds`.
    conditions: Mapping[str, Callable[[int], Round]]
    rounds: int
    # What must ship: "int8", "a lossy variant", or None for no demand.
    ships: str | None = None


def plain_session(path: Path) -> Callable[[Tensors], Array]:
    """The original in ONNX Runtime, giving its first output."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda feeds: np.asarray(session.run(None, feeds)[0])


def _faded(pixels: Array) -> Array:
    mean = pixels.mean(axis=(1, 2, 3), keepdims=True)
    return np.asarray(mean + 0.4 * (pixels - mean))


def _noisy(pixels: Array) -> Array:
    return pixels + 12 * np.random.default_rng(0).standard_normal(pixels.shape, np.float32)


def _lights(brighter: float = 1.5) -> dict[str, Callable[[Array], Array]]:
    return {
        AS_SAMPLED: lambda pixels: pixels,
        DARKER: lambda pixels: pixels / 2,
        BRIGHTER: lambda pixels: pixels * brighter,
        "low contrast": _faded,
        "noisy": _noisy,
    }


def _as_pixels(values: Array) -> Array:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def _in_calls(rows: Tensors, batch: int) -> list[Tensors]:
    starts = range(0, len(next(iter(rows.values()))), batch)
    return [{name: rows[name][start : start + batch] for name in rows} for start in starts]


def _top_1(labels: Array, outputs: Sequence[Array]) -> Array:
    return np.asarray(100.0 * (np.concatenate(outputs).argmax(axis=1) == labels))


@dataclass(frozen=True)
class _Camera:
    """Turns held-out pictures into calls."""

    input: str
    # Channels, height and width.
    size: tuple[int, int, int]
    preparation: Mapping[str, Any]
    # From a round's number to pixels with their channels last, and what is true of them.
    draw: Callable[[int], tuple[Array, Any]]
    score: Callable[[Any, Sequence[Array]], Array] = _top_1

    def prepared(self, pictures: Sequence[Array] | Array) -> Tensors:
        spec = TensorSpec(self.input, "float32", (1, *self.size))
        how = find_preparation(SampleOptions(**self.preparation), (spec,))
        assert how is not None
        return {self.input: np.concatenate([prepare_image(each, how) for each in pictures])}

    def round(self, light: Callable[[Array], Array], batch: int, number: int) -> Round:
        pixels, truth = self.draw(number)
        rows = self.prepared(_as_pixels(light(pixels.astype(np.float32))))
        return Round(_in_calls(rows, batch), partial(self.score, truth))

    def conditions(
        self, batches: bool = True, brighter: float = 1.5
    ) -> dict[str, Callable[[int], Round]]:
        lights = _lights(brighter)
        found = {name: partial(self.round, light, 1) for name, light in lights.items()}
        batched = {f"batches of {_BATCH}": partial(self.round, lights[AS_SAMPLED], _BATCH)}
        return {**found, **(batched if batches else {})}


def _fashion(at_dusk: bool) -> Study:
    """The example's samples are the first 2,000 test images. The other 8,000 are held out."""
    items, labels = fashion_items("t10k")
    pixels = _as_pixels(items[..., None] / (2 if at_dusk else 1))
    plain = {"fit": "stretch", "scale": 1 / 255}
    camera = _Camera("image", (1, 28, 28), plain, lambda _: (pixels[2000:], labels[2000:]))
    return Study(
        "Fashion at dusk" if at_dusk else "Fashion",
        "top-1 accuracy on the true labels",
        MODELS["fashion"]().path,
        {"samples": {"image": pixels[:2000], "labels": labels[:2000]}, **plain},
        camera.conditions(brighter=2 if at_dusk else 1.5),
        rounds=1,
        ships=None if at_dusk else "int8",
    )


def _detector() -> Study:
    from benchmarks.detection import true_map

    scenes, group = Scenes("t10k", SIDE, tries=12), 40

    @cache
    def draw(_: int) -> tuple[Array, list[Array]]:
        images, truths = scenes.draw(_SAMPLES)
        return _as_pixels(255 * images.transpose(0, 2, 3, 1)), truths

    def score(truths: list[Array], outputs: Sequence[Array]) -> Array:
        groups = [np.s_[start : start + group] for start in range(0, len(truths), group)]
        return np.array([true_map(np.concatenate(outputs[part]), truths[part]) for part in groups])

    plain = {"fit": "crop", "scale": 1 / 255}
    return Study(
        "YOLO-style detector",
        f"COCO's mAP on the true boxes, as the mean over groups of {group} scenes",
        DETECTOR,
        {"samples": {"images": draw(-1)[0]}, **plain},
        _Camera("images", (3, SIDE, SIDE), plain, draw, score).conditions(batches=False),
        rounds=3,
        ships="int8",
    )


def _lines_of_text(width: int) -> _Camera:
    @cache
    def draw(number: int) -> tuple[Array, Array]:
        return turned_lines(_SAMPLES, width, seed=number + 1)

    return _Camera("x", (3, 48, width), {"fit": "stretch", "scale": 2 / 255, "mean": 1}, draw)


def _ppocr(stated: bool) -> Study:
    """A stated preparation fixes the input's shape, so only the other study can vary that."""
    camera = _lines_of_text(192)
    lines, labels = camera.draw(-1)
    conditions = camera.conditions(batches=not stated)
    if stated:
        shapes = {"x": (1, *camera.size)}
        options = {"samples": {"x": lines, "labels": labels}, "shapes": shapes}
        options |= camera.preparation
    else:
        options = {"samples": {**camera.prepared(lines), "labels": labels}}
        for width in (96, 320):
            conditions[f"{width} wide"] = _lines_of_text(width).conditions()[AS_SAMPLED]
    return Study(
        "PP-OCR classifier" if stated else "PP-OCR classifier from floats",
        "top-1 accuracy on lines of text that are upright or upside down",
        MODELS["ppocr-cls"]().path,
        options,
        conditions,
        rounds=4,
    )


def _resnet() -> Study:
    path, imagenet = MODELS["resnet18"]().path, {"preprocess": "imagenet"}

    @cache
    def draw(number: int) -> tuple[Array, Array]:
        crops, origins = crop_pixels(320, 256, seed=number + 1)
        return crops, classes[origins]

    camera = _Camera("image", (3, 224, 224), imagenet, draw)
    classes = plain_session(path)(camera.prepared(list(map(np.asarray, photos())))).argmax(axis=1)
    return Study(
        "ResNet-18",
        "how often a crop of one of eight photos gets the class that the original gives the whole "
        "clean photo, since these have no labels",
        path,
        {"samples": {"image": crop_pixels(_SAMPLES, 256, seed=0)[0]}, **imagenet},
        camera.conditions(),
        rounds=3,
        ships="int8",
    )


def _halves(passages: Array, length: int, cut: float) -> Tensors:
    """Two rows of token ids for each passage: what comes before the cut, and what follows."""
    ids = np.zeros((2 * len(passages), length), np.int64)
    for pair, passage in zip(ids.reshape(-1, 2, length), passages, strict=True):
        start, *words, end = passage[passage != 0]
        place = round(cut * len(words))
        for row, part in zip(pair, (words[:place], words[place:]), strict=True):
            kept = [start, *part[: length - 2], end]
            row[: len(kept)] = kept
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _reciprocal_ranks(mask: Array, outputs: Sequence[Array]) -> Array:
    vectors = (np.concatenate(outputs) * mask[..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness = vectors[0::2] @ vectors[1::2].T
    ranks = [(each >= np.diag(each)[:, None]).sum(axis=1) for each in (likeness, likeness.T)]
    return np.asarray((100 / np.array(ranks)).mean(axis=0))


def _minilm() -> Study:
    sampled, held_out = np.split(tokens(500, 192)["input_ids"], [200])
    cuts = (0.5, 0.35)

    def retrieval(length: int, batch: int, number: int) -> Round:
        rows = _halves(held_out, length, cuts[number])
        return Round(_in_calls(rows, batch), partial(_reciprocal_ranks, rows["attention_mask"]))

    return Study(
        "MiniLM",
        "the mean reciprocal rank with which one part of a passage finds the other among 300",
        MODELS["minilm"]().path,
        {"samples": _halves(sampled, 32, cuts[0])},
        {
            AS_SAMPLED: partial(retrieval, 32, 1),
            f"batches of {_BATCH}": partial(retrieval, 32, _BATCH),
            "16 tokens, not 32": partial(retrieval, 16, 1),
            "80 tokens, not 32": partial(retrieval, 80, 1),
        },
        rounds=len(cuts),
        ships="a lossy variant",
    )


STUDIES: dict[str, Callable[[], Study]] = {
    "fashion": partial(_fashion, at_dusk=False),
    "fashion-dusk": partial(_fashion, at_dusk=True),
    "detector": _detector,
    "ppocr-cls": partial(_ppocr, stated=True),
    "ppocr-cls-floats": partial(_ppocr, stated=False),
    "resnet18": _resnet,
    "minilm": _minilm,
}
