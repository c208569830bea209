"""The main job: `edge deploy`, then `sdk.infer`, against a default ONNX Runtime session."""

import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import host_tools
import sdk
from benchmarks.models import MODELS
from benchmarks.report import Row, at_least, at_most, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from sdk.base.process import python_command
from tests.bundles import X, install
from tests.host_tools.builder.models import two_branch_detector


def default_session(model: Path) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(model)


def speed(what: str, name: str, target: float, **options: Any) -> Row:
    workload = MODELS[name]()
    with scratch_home():
        result = host_tools.deploy(workload.path, name=name, samples=workload.samples, **options)
        session = default_session(workload.path)
        calls = {
            "default": lambda: session.run(None, workload.feeds),
            "edgeship": lambda: sdk.infer(name, workload.feeds),
        }
        ratio = time_interleaved(calls)["edgeship"].speedup
        winner = sdk.load(name, follow=False).variant
    refused = [each.variant for each in result.variants if each.verdict == "inaccurate"]
    detail = f"{winner}; refused as inaccurate: {', '.join(refused)}" if refused else winner
    return at_least(f"{what} ({detail})", ratio, target)


def detector_scores() -> Row:
    with scratch_home() as folder:
        model = two_branch_detector(folder / "detector.onnx")
        [spec] = sdk.load(model).inputs
        inputs = np.random.default_rng(1).normal(size=(600, *spec.shape[1:])).astype(np.float32)
        host_tools.deploy(model, samples={spec.name: inputs[:400]})
        served, original = (
            np.concatenate([each.infer(row[None]) for row in inputs[400:]])
            for each in (sdk.load("detector"), sdk.load(model))
        )
        is_score = original.max(axis=0) <= 1
        error = float(np.abs(served - original)[:, is_score].max())
        what = f"Two-branch detector, worst error of a score ({sdk.load('detector').variant})"
    return at_most(what, error, 0.05, "{:.3f}")


def seconds_to_follow() -> Row:
    with scratch_home() as folder:
        install(folder / "home/local/store", 1)
        model, longest = sdk.load("scaler"), 0.0
        for factor in range(2, 12):
            install(folder / "home/local/store", factor)
            began = time.monotonic()
            while model.infer(X)[0, 0] != factor and time.monotonic() < began + 10:
                time.sleep(0.001)
            longest = max(longest, time.monotonic() - began)
    return at_most("A running app follows a switch, longest of 10", longest, 2, "{:.2f} s")


def example_seconds() -> Row:
    workload, seconds = MODELS["fashion"](), []
    arguments = ("deploy", str(workload.path), "--samples", str(workload.samples), "--no-cache")
    for _ in range(3):
        with scratch_home():
            began = time.monotonic()
            command = python_command("host_tools.cli.main", *arguments)
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.monotonic() - began)
    return at_most(
        "The example deployment, median of 3", statistics.median(seconds), 15, "{:.1f} s"
    )


def rows() -> Iterator[Row]:
    yield example_seconds()
    yield seconds_to_follow()
    yield detector_scores()
    yield speed("ResNet-18", "resnet18", 2.5)
    yield speed("MiniLM", "minilm", 1.8)
    yield speed("PP-OCR classifier", "ppocr-cls", 0.95)
    tflite = {"tflite": True, "shapes": MODELS["ppocr-cls"]().shapes}
    yield speed("PP-OCR classifier, TFLite in the race", "ppocr-cls", 1.5, **tflite)


if __name__ == "__main__":
    logging.disable()  # The loaded models would remark on their stores' removal.
    sys.exit(0 if print_report("Deployment", rows()) else 1)
