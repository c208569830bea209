"""Sets signal to noise against task accuracy on real models, to fix the default of --min-snr.

Each model's weights are rounded to ever fewer steps. The default belongs where tasks begin to lose
the one point that --max-drop allows.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from benchmarks.models import MODELS
from host_tools.converters.int8.readying import has_weights, load_float_model
from host_tools.graph.saving import save_model
from sdk.accuracy.check import DEFAULT_MAX_DROP
from sdk.accuracy.golden import worst_snr
from sdk.interface import Array, Tensors
from sdk.runtimes import open_runner
from sdk.runtimes.base import Launch

# Steps from zero to each channel's largest weight.
_STEPS = (511, 255, 127, 63, 31, 15, 11, 7, 5, 3)
# Rounding any further says nothing more.
_HOPELESS_DB = 10


class Task(NamedTuple):
    model: str
    what: str
    feeds: list[Tensors]
    # From the outputs, and the original's, to a score from 0 to 1.
    score: Callable[[Sequence[Array], Sequence[Array]], float]


def _rows(model: str, count: int) -> tuple[list[Tensors], Array | None]:
    arrays = dict(np.load(MODELS[model]().samples))
    labels = arrays.pop("labels", None)
    count = min(count, *map(len, arrays.values()))
    return [{name: rows[i : i + 1] for name, rows in arrays.items()} for i in range(count)], labels


def _classify(model: str) -> Task:
    feeds, labels = _rows(model, 2000)

    def accuracy(outputs: Sequence[Array], _: Sequence[Array]) -> float:
        return float((np.concatenate(outputs).argmax(axis=1) == labels).mean())

    return Task(model, "top-1 accuracy", feeds, accuracy)


def _retrieve() -> Task:
    """The first 20 tokens of a passage must find the rest of it."""
    feeds = []
    for passage in _rows("minilm", 400)[0]:
        start, *words, end = passage["input_ids"][passage["attention_mask"] == 1]
        for part in (words[:20], words[20:]) if len(words) >= 35 else ():
            ids = np.array([[start, *part, end]])
            ones = np.ones_like(ids)
            feeds.append({"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones})

    def reciprocal_rank(outputs: Sequence[Array], _: Sequence[Array]) -> float:
        vectors = np.array([tokens[0].mean(axis=0) for tokens in outputs])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        likeness = vectors[0::2] @ vectors[1::2].T
        return float((1 / (likeness >= np.diag(likeness)[:, None]).sum(axis=1)).mean())

    return Task("minilm", "mean reciprocal rank", feeds, reciprocal_rank)


def _find_text() -> Task:
    def overlap(outputs: Sequence[Array], original: Sequence[Array]) -> float:
        found, wanted = (np.concatenate(side) > 0.3 for side in (outputs, original))
        return float((found & wanted).sum() / (found | wanted).sum())

    return Task("ppocr-det", "IoU with the original's mask", _rows("ppocr-det", 6)[0], overlap)


def _answers(model: ir.Model, feeds: Sequence[Tensors]) -> list[Array]:
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, path := Path(folder, "model.onnx"))
        runner = open_runner(
            Launch(path=str(path), runtime="onnxruntime", provider="cpu", threads=1)
        )
        return [next(iter(runner.run(feed).values())) for feed in feeds]


def _coarsen(model: ir.Model, steps: int) -> ir.Model:
    for node in model.graph:
        if node.op_type in ("Conv", "Gemm", "MatMul") and has_weights(node):
            value = node.inputs[1]
            weights = value.const_value.numpy()
            is_outputs_first = node.op_type == "Conv" or node.attributes.get_int("transB")
            axes = tuple(range(1, weights.ndim)) if is_outputs_first else 0
            step = np.maximum(np.abs(weights).max(axis=axes, keepdims=True) / steps, 1e-30)
            value.const_value = ir.tensor(np.rint(weights / step) * step, name=value.name)
    return model


def _curve(task: Task) -> Iterator[tuple[float, float]]:
    path = MODELS[task.model]().path
    original = _answers(load_float_model(path), task.feeds)
    best = task.score(original, original)
    for steps in _STEPS:
        outputs = _answers(_coarsen(load_float_model(path), steps), task.feeds)
        snr_db, _ = worst_snr(*([{"y": y} for y in side] for side in (original, outputs)))
        yield snr_db, 100 * (best - task.score(outputs, original))
        if snr_db < _HOPELESS_DB:
            return


def main() -> None:
    for task in (_classify("fashion"), _classify("ppocr-cls"), _retrieve(), _find_text()):
        curve = list(_curve(task))
        points = ", ".join(f"{snr_db:.1f} dB: {drop:+.2f}" for snr_db, drop in curve)
        print(f"{task.model}, points of {task.what} lost, {len(task.feeds)} inputs\n  {points}")
        if harmful := [snr_db for snr_db, drop in curve if drop > DEFAULT_MAX_DROP]:
            print(f"  the cleanest that loses over a point has {max(harmful):.1f} dB", flush=True)


if __name__ == "__main__":
    main()
