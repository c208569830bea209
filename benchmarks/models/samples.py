"""Seeded samples for the benchmark models, one row each."""

import io
import json
import random
import re
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.models.cache import from_hub, from_wheel
from sdk.interface import Array, Tensors

PHOTOS = {
    "scikit-image==0.26.0": [
        "skimage/data/astronaut.png",
        "skimage/data/camera.png",
        "skimage/data/chelsea.png",
        "skimage/data/coffee.png",
        "skimage/data/motorcycle_left.png",
        "skimage/data/rocket.jpg",
    ],
    "scikit-learn==1.9.1": [
        "sklearn/datasets/images/china.jpg",
        "sklearn/datasets/images/flower.jpg",
    ],
}
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo_crops(count: int, side: int) -> Array:
    """Crops of eight unlabelled photos, prepared as for ImageNet.

    The crops overlap, so they show that two models agree, but not how accurate either is.
    """
    return _tensor(crop_pixels(count, side, seed=0)[0], _IMAGENET_MEAN, _IMAGENET_STD)


def photos() -> list[Image.Image]:
    return [
        Image.open(io.BytesIO(from_wheel(wheel, member))).convert("RGB")
        for wheel, members in PHOTOS.items()
        for member in members
    ]


def crop_pixels(count: int, side: int, seed: int) -> tuple[Array, list[int]]:
    """Square crops, and which of the `photos` each is from."""
    rng, crops, wholes = random.Random(seed), [], photos()
    chosen = rng.choices(range(len(wholes)), k=count)
    for photo in (wholes[index] for index in chosen):
        size = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (rng.randint(0, extent - size) for extent in photo.size)
        box = (left, top, left + size, top + size)
        crop = photo.resize((side, side), Image.Resampling.BICUBIC, box)
        crops.append(
            crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop
        )
    return np.stack([np.asarray(crop) for crop in crops]), chosen


def passages(count: int) -> list[str]:
    """Paragraphs of English prose from Python's language reference, which ships with Python."""
    paragraphs = {
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        if re.fullmatch(r" *[A-Z][a-z].*\.", paragraph, re.DOTALL) and len(paragraph.split()) >= 20
    }
    return random.Random(0).sample(sorted(paragraphs), count)


def tokens(count: int, length: int) -> Tensors:
    """`passages` as an uncased BERT takes them, cut or padded to `length` tokens."""
    tokenizer = from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    vocabulary = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    ids = np.zeros((count, length), np.int64)
    for row, passage in zip(ids, passages(count), strict=True):
        pieces = ["[CLS]", *list(_word_pieces(passage, vocabulary))[: length - 2], "[SEP]"]
        row[: len(pieces)] = [vocabulary[piece] for piece in pieces]
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _word_pieces(text: str, vocabulary: dict[str, int]) -> Iterator[str]:
    """Split each word into the longest pieces that the vocabulary has."""
    for word in re.findall(r"[a-z0-9]+|\S", text.lower()):
        while word != "##":
            starts = (word[:end] for end in range(len(word), 0, -1))
            piece = next((start for start in starts if start in vocabulary), None)
            yield piece or "[UNK]"
            word = "##" + word[len(piece or word) :]


def printed_text(count: int, height: int, width: int) -> Array:
    """`text_pixels` in -1..1."""
    return _tensor(text_pixels(count, height, width, seed=0), (0.5,) * 3, (0.5,) * 3)


def text_pixels(count: int, height: int, width: int, seed: int) -> Array:
    """Rendered `passages`, a line to every 48 rows, in varied sizes and colours."""
    rng, pages = random.Random(seed), []
    for passage in passages(count):
        paper, ink = (tuple(rng.choices(range(low, low + 90), k=3)) for low in (165, 0))
        page = Image.new("RGB", (width, height), paper)
        for top in range(0, height - 47, 48):
            line = " ".join(passage.split()[rng.randrange(12) :][:12])
            font = ImageFont.load_default(rng.randint(26, 38))
            ImageDraw.Draw(page).text((rng.randint(0, 8), top + 24), line, ink, font, anchor="lm")
        pages.append(page)
    return np.stack([np.asarray(page) for page in pages])


def turned_lines(count: int, width: int, seed: int) -> tuple[Array, Array]:
    """Lines of `text_pixels`, and for each a 1 if it is upside down."""
    lines = text_pixels(count, 48, width, seed)
    is_turned = np.random.default_rng(seed).integers(2, size=count)
    lines[is_turned == 1] = lines[is_turned == 1, ::-1, ::-1]
    return lines, is_turned


def _tensor(images: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    pixels = images / np.float32(255)
    pixels = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
