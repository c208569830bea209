"""Sets the check's verdicts against task accuracy on real models, to fix its default limits.

Each model's weights are rounded to ever fewer steps, and every version is judged as a build judges
it, without labels. The limits belong where tasks begin to lose the point that --max-drop allows.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from benchmarks.models import MODELS
from benchmarks.report import Row, at_most, print_report
from host_tools.converters.int8.preparing import has_weights, load_float_model
from host_tools.evaluation.criteria import choose_criteria
from host_tools.graph.files.saving import save_model
from host_tools.samples.loading import Samples
from sdk.accuracy.check import DEFAULT_MAX_DROP, DEFAULT_MIN_SNR, judge
from sdk.accuracy.probe_check import probe_fault
from sdk.interface import Array, Tensors
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig

# Steps from zero to each channel's largest weight.
_STEPS = (8191, 2047, 511, 255, 127, 63, 31, 15, 11, 7, 5, 3)
# Rounding any further says nothing more.
_HOPELESS_DB = 10
_COPIES_IN_A_PROBE = 64


class Task(NamedTuple):
    model: str
    what: str
    feeds: list[Tensors]
    # From the outputs, and the original's, to a score from 0 to 1.
    score: Callable[[Sequence[Array], Sequence[Array]], float]
    # Where `feeds` are stressed copies of these, a probe of a few of them gives the verdict.
    unstressed: list[Tensors] | None = None


class Version(NamedTuple):
    snr_db: float
    points_lost: float
    is_refused: bool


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


def _classify_in_the_dark() -> Task:
    task = _classify("fashion")
    dark = [{"image": feeds["image"] / 4} for feeds in task.feeds]
    return Task("fashion", "top-1 accuracy in a quarter of the light", dark, task.score, task.feeds)


def _read_text() -> Task:
    def text(scores: Array) -> list[int]:
        best = scores[0].argmax(axis=1)
        return list(best[(best != 0) & (np.diff(best, prepend=0) != 0)])

    def lines(outputs: Sequence[Array], original: Sequence[Array]) -> float:
        return float(np.mean([text(a) == text(b) for a, b in zip(outputs, original, strict=True)]))

    return Task("ppocr-rec", "lines read as the original does", _rows("ppocr-rec", 100)[0], lines)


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

    return Task("ppocr-det", "IoU with the original's mask", _rows("ppocr-det", 8)[0], overlap)


def _answers(model: ir.Model, feeds: Sequence[Tensors]) -> list[Array]:
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, path := Path(folder, "model.onnx"))
        runner = open_runner(
            RunnerConfig(path=str(path), runtime="onnxruntime", provider="cpu", threads=1)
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


def _versions(task: Task) -> Iterator[Version]:
    path = MODELS[task.model]().path

    def named(outputs: Sequence[Array]) -> list[Tensors]:
        return [{"y": each} for each in outputs]

    original = _answers(load_float_model(path), task.feeds)
    best, expected = task.score(original, original), named(original)
    usual = (
        named(_answers(load_float_model(path), task.unstressed)) if task.unstressed else expected
    )
    criteria, _ = choose_criteria({}, Samples(task.feeds), usual, ())
    for steps in _STEPS:
        outputs = _answers(_coarsen(load_float_model(path), steps), task.feeds)
        accuracy = judge(expected, named(outputs), criteria)
        is_refused = accuracy.verdict == "inaccurate"
        if task.unstressed:
            probe = (side[:_COPIES_IN_A_PROBE] for side in (expected, named(outputs), usual))
            is_refused = probe_fault(*probe, criteria) is not None
        yield Version(accuracy.snr_db, 100 * (best - task.score(outputs, original)), is_refused)
        if accuracy.snr_db < _HOPELESS_DB:
            return


def rows(task: Task) -> Iterator[Row]:
    versions = list(_versions(task))
    curve = (f"{x.snr_db:.0f} dB {x.points_lost:+.2f}{'*' * x.is_refused}" for x in versions)
    yield Row("Points lost by each version (* is refused)", "", ", ".join(curve))
    passed = max(each.points_lost for each in versions if not each.is_refused)
    yield at_most("Most lost by one that is not refused", passed, DEFAULT_MAX_DROP, "{:.2f}")
    refused = min(each.points_lost for each in versions if each.is_refused)
    yield Row("Least lost by one that is", "", f"{refused:.2f}")
    quiet = max(each.points_lost for each in versions if each.snr_db >= DEFAULT_MIN_SNR)
    yield Row(f"Most lost by one with {DEFAULT_MIN_SNR:g} dB", "", f"{quiet:.2f}")


if __name__ == "__main__":
    classifiers = (_classify("fashion"), _classify_in_the_dark(), _classify("ppocr-cls"))
    verdicts = [
        print_report(f"Limits: {task.model}, {task.what}, {len(task.feeds)} inputs", rows(task))
        for task in (*classifiers, _retrieve(), _find_text(), _read_text())
    ]
    sys.exit(0 if all(verdicts) else 1)
