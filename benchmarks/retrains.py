"""Whether `edge deploy` stops a broken retrain and passes an ordinary one, and at what cost."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import host_tools
from benchmarks.models import EXAMPLES, detector, retrained
from benchmarks.report import Row, print_report
from benchmarks.scratch import scratch_home
from host_tools.deployment.deploy import Deployment
from sdk.interface import Array

# Nine of ten frames are empty, as a camera's often are.
_SCENES, _EMPTY = 40, 360


def _deploy(model: Path, samples: Mapping[str, Array]) -> Deployment:
    return host_tools.deploy(model, name="model", samples=samples, variants=["onnx-fp32"])


def _row(what: str, model: Path, samples: Mapping[str, Array], *, is_broken: bool) -> Row:
    try:
        (found,) = _deploy(model, samples).shipment.comparisons
        host_tools.rollback("model")
    except host_tools.ComparisonError as error:
        (found,) = error.comparisons
    measured = found.not_compared or f"{found.change:.1f}% of {found.decisions:,} {found.unit}"
    if found.accuracy:
        measured += f", accuracy {found.accuracy.running:.1f}% to {found.accuracy.new:.1f}%"
    measured += f", {'stopped' if found.stop else 'deployed'} after {found.seconds:.1f} s"
    met = not found.not_compared and bool(found.stop) == is_broken
    return Row(what, "stopped" if is_broken else "deployed", measured, met)


def _classifier_rows(folder: Path) -> Iterator[Row]:
    labelled = dict(np.load(EXAMPLES / "fashion.npz"))
    tuned = retrained.fine_tuned_classifier()
    shifted = retrained.shifted(tuned, folder / "shifted.onnx")
    _deploy(retrained.CLASSIFIER, labelled)
    for kind, samples in (("", labelled), (", no labels", {"image": labelled["image"]})):
        yield _row(f"Classifier, fine-tuned{kind}", tuned, samples, is_broken=False)
        yield _row(f"Classifier, classes shifted{kind}", shifted, samples, is_broken=True)


def _detector_rows(folder: Path) -> Iterator[Row]:
    scenes = detector.unseen_scenes(_SCENES)[0]
    empty = np.zeros((_EMPTY, *scenes.shape[1:]), scenes.dtype)
    samples = {"images": np.concatenate([scenes, empty])}
    tuned = retrained.fine_tuned_detector()
    _deploy(detector.MODEL, samples)
    yield _row("Detector, fine-tuned", tuned, samples, is_broken=False)
    for what, spoil in (("classes shifted", retrained.shifted), ("blind", retrained.blind)):
        yield _row(f"Detector, {what}", spoil(tuned, folder / "bad.onnx"), samples, is_broken=True)


def main() -> int:
    rows: list[Row] = []
    for measure in (_classifier_rows, _detector_rows):
        with scratch_home() as folder:
            rows += measure(folder)
    return 0 if print_report("A retrain against the running version", rows) else 1


if __name__ == "__main__":
    sys.exit(main())
