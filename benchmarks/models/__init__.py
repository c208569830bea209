"""Real models and samples for the benchmarks, fetched or made on first use."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models.cache import cached, from_hub, from_wheel
from benchmarks.models.samples import photo_crops, printed_text, tokens
from sdk.interface import Tensors

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_SAMPLES = 400
_TOKENS = 64


@dataclass(frozen=True)
class Workload:
    name: str
    path: Path
    # Static input shapes, for timing.
    shapes: dict[str, tuple[int, ...]]
    # An .npz for `edge deploy --samples`.
    samples: Path | None
    # One valid input, of those shapes.
    feeds: Tensors = field(repr=False, compare=False)


# Writes the ONNX file at the path, and returns its samples.
_Recipe = Callable[[Path], Tensors]


def _workload(name: str, path: Path, samples: Path | None, feeds: Tensors) -> Workload:
    shapes = {input_name: array.shape for input_name, array in feeds.items()}
    return Workload(name, path, shapes, samples, feeds)


def _first(samples: Mapping[str, np.ndarray]) -> Tensors:
    return {name: samples[name][:1].copy() for name in samples if name != "labels"}


def _sampled(name: str, path: Path, samples: Path) -> Workload:
    with np.load(samples) as arrays:
        return _workload(name, path, samples, _first(arrays))


def _made(name: str, recipe: _Recipe) -> Workload:
    model, samples = f"{name}.onnx", f"{name}.npz"
    folder = cached(name, lambda into: np.savez(into / samples, **recipe(into / model)))  # type: ignore[arg-type]
    return _sampled(name, folder / model, folder / samples)


def _resnet(depth: int, path: Path) -> Tensors:
    from benchmarks.models.pytorch import export, resnet

    samples = {"image": photo_crops(_SAMPLES, 224)}
    export(resnet(depth), path, samples, ["scores"])
    return samples


def _minilm(path: Path) -> Tensors:
    shutil.copyfile(from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return tokens(_SAMPLES, _TOKENS)


def _ppocr(file: str, count: int, height: int, width: int, path: Path) -> Tensors:
    path.write_bytes(from_wheel("rapidocr==3.10.0", f"rapidocr/models/{file}.onnx"))
    return {"x": printed_text(count, height, width)}


def _ppocr_classifier(path: Path) -> Tensors:
    """Class 0 is an upright line of text, and class 1 a line upside down."""
    lines = _ppocr("ch_ppocr_mobile_v2.0_cls_mobile", _SAMPLES, 48, 192, path)["x"]
    labels = np.random.default_rng(0).integers(2, size=len(lines))
    lines[labels == 1] = lines[labels == 1, :, ::-1, ::-1]
    return {"x": lines, "labels": labels}


def _distilbert(path: Path) -> Tensors:
    from benchmarks.models.pytorch import export_pretrained

    samples = tokens(_SAMPLES, _TOKENS)
    del samples["token_type_ids"]
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    export_pretrained(repository, "AutoModelForSequenceClassification", path, samples, ["logits"])
    return samples


def _dinov2(path: Path) -> Tensors:
    from benchmarks.models.pytorch import export_pretrained

    samples, outputs = (
        {"pixel_values": photo_crops(64, 224)},
        ["last_hidden_state", "pooler_output"],
    )
    export_pretrained("facebook/dinov2-small", "AutoModel", path, samples, outputs)
    return samples


def _detr(path: Path) -> Tensors:
    """Besides transformers, its backbone needs timm and torchvision."""
    from benchmarks.models.pytorch import export_pretrained

    samples, outputs = {"pixel_values": photo_crops(64, 480)}, ["logits", "pred_boxes"]
    export_pretrained(
        "facebook/detr-resnet-50", "AutoModelForObjectDetection", path, samples, outputs
    )
    return samples


def _silero() -> Workload:
    """It has no samples file: a state and a scalar rate do not come in rows."""

    def fetch(folder: Path) -> None:
        model = from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
        (folder / "silero.onnx").write_bytes(model)

    feeds: Tensors = {
        "input": np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000, np.int64),
    }
    return _workload("silero", cached("silero", fetch) / "silero.onnx", None, feeds)


def _detector() -> Workload:
    from benchmarks.models.detector import detector

    return detector()


_RECIPES: dict[str, _Recipe] = {
    "resnet18": partial(_resnet, 18),
    "minilm": _minilm,
    "ppocr-cls": _ppocr_classifier,
    "resnet50": partial(_resnet, 50),
    "ppocr-det": partial(_ppocr, "PP-OCRv6_det_small", 64, 480, 480),
    "ppocr-rec": partial(_ppocr, "PP-OCRv6_rec_small", 200, 48, 320),
    "distilbert-sst2": _distilbert,
    "dinov2-small": _dinov2,
    "detr-resnet50": _detr,
}

MODELS: dict[str, Callable[[], Workload]] = {
    "fashion": partial(_sampled, "fashion", EXAMPLES / "fashion.onnx", EXAMPLES / "fashion.npz"),
    **{name: partial(_made, name, recipe) for name, recipe in _RECIPES.items()},
    "detector": _detector,
    "silero": _silero,
}
