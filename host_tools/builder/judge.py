"""Judges candidates against a reference on a set of samples."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from host_tools.builder.cache import Cache
from host_tools.builder.criteria import choose_criteria
from host_tools.builder.options import BuildOptions
from host_tools.builder.samples import Samples
from host_tools.builder.worker import Worker
from sdk.accuracy.check import ROUNDING_SNR, Criteria, judge
from sdk.accuracy.drops import score_shape
from sdk.accuracy.tensor_file import TensorFile
from sdk.bundle.manifest import Accuracy
from sdk.errors import ChildError, InferenceError, InputError
from sdk.interface import Array
from sdk.runtimes.base import Launch
from sdk.text import one_line


class Judge:
    """Runs the reference once, and then any number of candidates.

    The tensors in `reference.outputs` are judged, by the accuracy options in `options`. With
    `calibrate`, some samples are set aside as `calibration`, and those never judge.
    """

    def __init__(
        self,
        reference: Launch,
        samples: Samples,
        options: BuildOptions,
        worker: Worker,
        folder: Path,
        *,
        class_names: Sequence[str] = (),
        calibrate: bool = False,
        cache: Cache | None = None,
    ) -> None:
        self.reference, self.samples = reference, samples
        self._worker, self._folder = worker, folder
        self._cache = cache or Cache(worker.progress)
        self.expected = self._run_reference(reference)
        self.calibrating, self._judging = samples.split(calibrate)
        self.calibration = samples.feeds.select(self.calibrating)
        self.criteria, self.notes = self._choose_criteria(options, class_names)

    def run(self, candidate: Launch, title: str = "") -> TensorFile:
        """The candidate's answers to every sample. Raises `EdgeError` if it does not run."""
        return self.answers(candidate, self.samples.feeds, title)

    def verdict(self, answers: TensorFile) -> Accuracy:
        expected, actual = (side.select(self._judging) for side in (self.expected, answers))
        return judge(expected, actual, self.criteria.select(self._judging))

    def _choose_criteria(
        self, options: BuildOptions, names: Sequence[str]
    ) -> tuple[Criteria, tuple[str, ...]]:
        criteria, notes = choose_criteria(options, self.samples, self.expected, names)
        folders = self.samples.guessed_classes
        if not (folders and criteria.scores and criteria.labels):
            return criteria, notes
        classes = max(2, score_shape(self.expected[0][criteria.scores].shape)[1])
        if classes == folders:
            return criteria, notes
        # Each class after a missing folder would get the number of the one before.
        unlabelled = dataclasses.replace(self.samples, labels=None)
        criteria, notes = choose_criteria(options, unlabelled, self.expected, names)
        note = f"the labels are not used: {folders} sub-folders cannot number {classes} classes"
        return criteria, (*notes, f"{note}; add --class-names")

    def answers(self, launch: Launch, feeds: TensorFile, title: str = "") -> TensorFile:
        """Answers are cached and verdicts never are, so new limits or a new metric always count."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return self._cache.step(
            lambda: self._worker.run(launch, feeds, folder / "answers"),
            TensorFile,
            given=("run", Path(launch.path), msgspec.structs.replace(launch, path=""), feeds),
            into=folder,
            title=title,
        )

    def _run_reference(self, reference: Launch) -> TensorFile:
        kind = "synthetic inputs" if self.samples.synthetic else "the samples"
        fix = "Add --samples, or --shape." if self.samples.synthetic else "Check both."
        try:
            title = f"Running the original on {len(self.samples.feeds)} samples"
            expected = self.run(reference, title)
            again = self.answers(reference, self.samples.feeds.select([0, 0]))
        except (InferenceError, ChildError) as cause:
            said = one_line(str(cause).replace(reference.path, "the file")).rstrip(".")
            if "load" in said.partition(":")[0]:
                raise InputError(f"{said}. Export it again, with standard operators.") from cause
            raise InputError(f"The original model fails on {kind}: {said}. {fix}") from cause
        if all(_is_void(values) for sample in expected for values in sample.values()):
            raise InputError(f"The original model gives only NaN or infinity on {kind}. {fix}")
        if judge(again[:1], again[1:], Criteria()).snr_db < ROUNDING_SNR:
            raise InputError(
                "The original model answers the same input differently each time, so nothing can "
                "be checked against it. Export it with its random numbers as an input."
            )
        return expected


def _is_void(values: Array) -> bool:
    return values.dtype.kind == "f" and values.size > 0 and not np.isfinite(values).any()
