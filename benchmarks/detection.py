"""Sets `--task detect`, which sees no labels, against true mAP on the trained detector.

pycocotools scores each damaged or quantized version against the true boxes, after a suppression
that shares no code with the check.
"""

import contextlib
import io
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import sdk  # noqa: F401  It turns off ONNX Runtime's telemetry.
from benchmarks.models.detector import MODEL, unseen_scenes
from benchmarks.report import Row, at_least, at_most, markdown_table, print_report
from sdk.accuracy.check import DEFAULT_MAX_DROP, Criteria, judge
from sdk.accuracy.detection.drops import compare_detections
from sdk.interface import Array
from sdk.processing.layouts.survey import find_head
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig

_SCENES, _CALIBRATING, _CLASSES = 500, 32, 10


class Result(NamedTuple):
    version: str
    # Points of COCO's mAP, over overlaps of 0.5 to 0.95.
    true_drop: float
    our_drop: float
    verdict: str
    snr_db: float


def _answers(path: Path, images: Array) -> Array:
    runner = open_runner(
        RunnerConfig(path=str(path), runtime="onnxruntime", provider="cpu", threads=1)
    )
    return np.concatenate([runner.run({"images": image[None]})["output0"] for image in images])


def _rounded(steps: int, path: Path) -> Path:
    model = onnx.load(MODEL)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 4 and tensor.dims[0] > 1:
            weights = onnx.numpy_helper.to_array(tensor)
            step = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / steps
            tensor.raw_data = (np.rint(weights / step) * step).tobytes()
    onnx.save(model, path)
    return path


def _quantized(images: Array, path: Path, **options: Any) -> Path:
    from onnxruntime import quantization

    feeds = ({"images": image[None]} for image in images)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(MODEL, path, Reader(), activation_type=unsigned, **options)
    return path


def _versions(images: Array, calibrating: Array, right: Array) -> Iterator[tuple[str, Array]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for steps in (127, 63, 31, 20, 15, 10, 7, 5, 3):
            yield f"weights rounded to {steps} steps", _answers(_rounded(steps, path), images)
        convolutions = {"op_types_to_quantize": ["Conv"], "per_channel": True}
        recipes: dict[str, dict[str, Any]] = {
            "convolutions": {**convolutions, "reduce_range": True},
            "convolutions, 8-bit weights": convolutions,
            "convolutions, per tensor": {
                **convolutions,
                "per_channel": False,
                "reduce_range": True,
            },
            "every operator": {"per_channel": True, "reduce_range": True},
        }
        for name, options in recipes.items():
            yield f"int8, {name}", _answers(_quantized(calibrating, path, **options), images)

    def changed(channels: Any, change: Callable[[Array], Array]) -> Array:
        answers = right.copy()
        answers[:, channels] = change(answers[:, channels])
        return answers

    def noise(values: Array, size: float) -> Array:
        return np.random.default_rng(0).normal(0, size, values.shape)

    boxes, scores = np.s_[:4], np.s_[4:]
    for step in (1, 2, 4):
        yield f"boxes rounded to {step} px", changed(boxes, lambda x, s=step: np.rint(x / s) * s)
    yield "boxes moved by 1 px", changed(0, lambda x: x + 1)
    yield "boxes 10% larger", changed(np.s_[2:4], lambda x: x * 1.1)
    for size in (0.1, 0.3, 0.6):
        shaken = changed(scores, lambda x, s=size: x / (x + (1 - x) * np.exp(noise(x, s))))
        yield f"noise of {size} in the logits", shaken
    yield "scores cut off at 0.5", changed(scores, lambda x: np.minimum(x, 0.5))
    yield "one class silent", changed(5, np.zeros_like)
    yield "two classes swapped", changed(np.s_[4:6], lambda x: x[:, ::-1])
    yield "one cell in 2,000 fires", changed(4, lambda x: np.where(noise(x, 1) > 3.29, 0.9, x))


def _coco(rows: list[dict[str, Any]], images: int) -> Any:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(images)],
        "categories": [{"id": index} for index in range(_CLASSES)],
        "annotations": [
            {**row, "id": number, "iscrowd": 0, "area": row["bbox"][2] * row["bbox"][3]}
            for number, row in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


def true_map(answers: Array, truths: Sequence[Array]) -> float:
    """In points."""
    wanted = [
        {"image_id": image, "category_id": int(kind), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for image, rows in enumerate(truths)
        for x1, y1, x2, y2, kind in rows.tolist()
    ]
    found = []
    for image, answer in enumerate(answers):
        kinds, cells = np.nonzero(answer[4:] > 0.01)
        centres, sizes = answer[:2, cells].T, answer[2:4, cells].T
        boxes, scores = np.hstack([centres - sizes / 2, sizes]).tolist(), answer[4 + kinds, cells]
        found += [
            {"image_id": image, "category_id": int(kinds[i]), "bbox": boxes[i], "score": scores[i]}
            for i in cv2.dnn.NMSBoxesBatched(boxes, scores.tolist(), kinds.tolist(), 0.01, 0.7)
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        scoring = COCOeval(_coco(wanted, len(truths)), _coco(found, len(truths)), "bbox")
        scoring.params.areaRng = scoring.params.areaRng[:1]  # All sizes together.
        scoring.evaluate()
        scoring.accumulate()
    return 100 * float(scoring.eval["precision"][..., -1].mean())


def measure() -> tuple[float, list[Result]]:
    scenes, truths = unseen_scenes(_SCENES + _CALIBRATING)
    images, truths = scenes[:_SCENES], truths[:_SCENES]
    right = _answers(MODEL, images)
    best, expected = true_map(right, truths), [{"output0": answer[None]} for answer in right]
    head, results = find_head(expected), []
    for name, answers in _versions(images, scenes[_SCENES:], right):
        actual = [{"output0": answer[None]} for answer in answers]
        accuracy = judge(expected, actual, Criteria(head=head))
        drop = compare_detections(head, expected, actual).drop
        lost = best - true_map(answers, truths)
        results.append(Result(name, lost, drop.value, accuracy.verdict, accuracy.snr_db))
    return best, sorted(results, key=lambda result: result.true_drop)


def rows(results: Sequence[Result]) -> Iterator[Row]:
    ranks = np.argsort(np.argsort([(r.true_drop, r.our_drop) for r in results], axis=0), axis=0)
    what = f"Rank correlation with the true drop, over {len(results)} versions"
    yield at_least(what, np.corrcoef(ranks.T)[0, 1], 0.9, "{:.2f}")
    passed = [result.true_drop for result in results if result.verdict == "passed"]
    what = f"Most mAP lost by any of the {len(passed)} that pass"
    yield at_most(what, max(passed), 2 * DEFAULT_MAX_DROP, "{:.2f} points")
    refused = [result.true_drop for result in results if result.verdict != "passed"]
    yield Row(
        f"Least mAP lost by any of the {len(refused)} refused", "", f"{min(refused):.2f} points"
    )


def main() -> bool:
    best, results = measure()
    print(f"The detector has a mAP of {best:.1f} on {_SCENES} scenes.\n")
    header = ("Version", "True mAP lost", "detection_drop", "Verdict", "Signal to noise")
    cells = [
        (r.version, f"{r.true_drop:.2f}", f"{r.our_drop:.2f}", r.verdict, f"{r.snr_db:.0f} dB")
        for r in results
    ]
    print(markdown_table(header, cells), end="\n\n")
    return print_report("Detection", rows(results))


if __name__ == "__main__":
    logging.disable()  # The quantizer advises on every call.
    sys.exit(0 if main() else 1)
