"""Checks candidate models against a reference model on a set of samples."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from host_tools.base.closed_loop import ClosedLoop
from host_tools.base.worker import BuildWorker, LoadError, Runnable
from host_tools.cache.steps import Cache
from host_tools.evaluation.criteria import choose_criteria
from host_tools.evaluation.options import AccuracyOptions
from host_tools.evaluation.probing.batches import BatchResult, check_batches
from host_tools.evaluation.probing.extents import Extent, survey
from host_tools.evaluation.probing.probes import ProbeSamples
from host_tools.evaluation.probing.search import VariantTraits
from host_tools.evaluation.probing.selection import check_selection
from host_tools.evaluation.sample_choice import (
    across_classes,
    add_stressed_copies,
    samples_by_class,
    with_every_class,
)
from host_tools.models.original import Structure
from host_tools.samples.class_names import ClassNames, place_names
from host_tools.samples.loading import Samples
from sdk.accuracy.check import (
    DEFAULT_MIN_SNR,
    FLOOR_SNR,
    ROUNDING_SNR,
    Criteria,
    judge,
    judge_classes,
)
from sdk.accuracy.drops import score_shape
from sdk.base.text import one_line
from sdk.bundle.guard import CheckedRange
from sdk.bundle.manifest import Accuracy, Verdict
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import ChildError, InferenceError, InputError
from sdk.interface import Array, Interface, Preparation
from sdk.runtimes.runner import RunnerConfig

_MAX_PROBE_SAMPLES = 512


class Evaluator:
    """Runs the reference once, and then any number of candidates.

    The tensors in `reference.outputs` are compared, within the limits in `options`. With
    `calibrate`, some samples are set aside for `calibration`. They count only in the check of each
    class, where they can fail a candidate.
    """

    def __init__(
        self,
        reference: RunnerConfig,
        samples: Samples,
        options: AccuracyOptions,
        worker: BuildWorker,
        folder: Path,
        *,
        structure: Structure | None = None,
        preparation: Preparation | None = None,
        class_names: ClassNames | None = None,
        calibrate: bool = False,
        cache: Cache | None = None,
    ) -> None:
        self.reference, self.samples = reference, samples
        self._structure, self._preparation = structure or Structure(), preparation
        self._worker, self._folder = worker, folder
        self._cache = cache or Cache(worker.progress)
        self.expected = self._run_reference(reference)
        selects = self._structure.tail is not None
        self.class_names, placed = place_names(class_names or ClassNames(), self.expected, selects)
        self.criteria, notes = self._choose_criteria(options, self.class_names)
        self.notes = (*placed, *notes)
        self._classes = samples_by_class(self.criteria, self.expected)
        count, (chosen, _) = len(self.samples.feeds), self.samples.split(calibrate)
        calibrating = with_every_class(chosen, self._classes, count) if chosen else set()
        self.calibrating = sorted(calibrating)
        self._held_out = sorted(set(range(count)) - calibrating)

    @property
    def expected_whole(self) -> TensorFile:
        """`expected` with any state's outputs too, for checks that run one call at a time."""
        return self.expected

    @property
    def steps(self) -> TensorFile:
        """The samples as a candidate is called with them."""
        return self.samples.feeds

    @cached_property
    def extents(self) -> tuple[Extent, ...]:
        inputs, feeds = self.reference.inputs, self.samples.feeds
        return survey(inputs, feeds, self._preparation, self._structure.lookups)

    @cached_property
    def calibration(self) -> TensorFile:
        """The calibration samples, followed by stressed copies of them."""
        real, usual = (x.select(self.calibrating) for x in (self.samples.feeds, self.expected))
        if not real:
            return real
        given: dict[str, Any] = {"samples": real, "usual": usual, "extents": self.extents}
        widened: TensorFile = self.examine(add_stressed_copies, [], TensorFile, **given)
        return widened

    def run(self, candidate: RunnerConfig, title: str = "") -> TensorFile:
        """Return the candidate's answers to every sample. Raises `EdgeError` if it fails."""
        return self.answers(candidate, self.samples.feeds, title)

    def verdict(self, answers: TensorFile, candidate: Runnable | None = None) -> Accuracy:
        """Score the answers. Given the `candidate` too, also check its final selection."""
        expected, actual = (side.select(self._held_out) for side in (self.expected, answers))
        accuracy = judge(expected, actual, self.criteria.select(self._held_out))
        failure = None
        is_exact = accuracy.snr_db >= 2 * ROUNDING_SNR
        if accuracy.verdict != Verdict.INACCURATE and self.calibrating and not is_exact:
            failure = judge_classes(self.expected, answers, self.criteria, accuracy.snr_db)
        if accuracy.verdict != Verdict.INACCURATE and candidate and not failure:
            failure = self._selection_failure(candidate, accuracy)
        return msgspec.structs.replace(failure, snr_db=accuracy.snr_db) if failure else accuracy

    def batches(self, candidate: Runnable, accuracy: Accuracy) -> BatchResult:
        if not any(each.batched for each in self.extents):
            return BatchResult()
        found: BatchResult = self.examine(
            check_batches, [candidate], BatchResult, samples=self.probe_samples(accuracy)
        )
        return found

    def probe_samples(self, accuracy: Accuracy) -> ProbeSamples:
        """Return the samples and criteria for probing a candidate that reached `accuracy`."""
        criteria = dataclasses.replace(self.criteria, labels=None, metric=None)
        if self.criteria.metric and criteria.min_snr is None:
            # Probes have no labels for the metric, so allow them up to twice the noise that passed
            # it.
            limit = min(DEFAULT_MIN_SNR, max(FLOOR_SNR, accuracy.snr_db - 3))
            criteria = dataclasses.replace(criteria, min_snr=limit)
        order = across_classes(self._held_out, self._classes)[:_MAX_PROBE_SAMPLES]
        feeds, usual = (side.select(order) for side in (self.samples.feeds, self.expected))
        return ProbeSamples(feeds, usual, self.extents, criteria)

    def state_ranges(self, traits: VariantTraits) -> tuple[CheckedRange, ...]:
        """Return the checked ranges of the inputs that are state, and so are not probed."""
        return ()

    def examine(
        self,
        check: Callable[..., Any],
        candidates: Sequence[Runnable],
        kind: Any,
        *,
        title: str = "",
        reference: RunnerConfig | None = None,
        **given: Any,
    ) -> Any:
        """Call `check` in the worker, with the reference and the `candidates` loaded."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        models = (reference or self.reference, *candidates)
        runnables = [self._runnable(each) for each in models]
        configs = [_by_content(each) for each in models if isinstance(each, RunnerConfig)]
        return self._cache.step(
            lambda: self._worker.run_with(check, runnables, folder=folder, **given),
            kind,
            given=(check.__name__, configs, given) if len(configs) == len(models) else None,
            into=folder,
            title=title,
        )

    def answers(
        self,
        config: RunnerConfig,
        feeds: TensorFile,
        title: str = "",
        loop: Interface | None = None,
    ) -> TensorFile:
        return cached_answers(self._cache, self._worker, self._folder, config, feeds, title, loop)

    def _runnable(self, model: Runnable) -> Runnable:
        return model

    def _selection_failure(self, candidate: Runnable, accuracy: Accuracy) -> Accuracy | None:
        tail, results = self._structure.tail, self._structure.results
        if tail is None:
            return None
        replace = msgspec.structs.replace
        if isinstance(candidate, RunnerConfig):
            candidate = replace(candidate, outputs=(*self.reference.outputs, *results))
        failure: Accuracy | None = self.examine(
            check_selection,
            [candidate, replace(self.reference, path=str(tail), inputs=(), outputs=())],
            Accuracy | None,
            reference=replace(self.reference, outputs=results),
            samples=self.probe_samples(accuracy),
        )
        return failure

    def _choose_criteria(
        self, options: AccuracyOptions, names: Sequence[str]
    ) -> tuple[Criteria, tuple[str, ...]]:
        given = (self.expected, names, self._structure.picks)
        criteria, notes = choose_criteria(options, self.samples, *given)
        folders = self.samples.guessed_classes
        if not (folders and criteria.scores and criteria.labels):
            return criteria, notes
        classes = max(2, score_shape(self.expected[0][criteria.scores].shape)[1])
        if classes == folders:
            return criteria, notes
        # Each class after a missing folder would get the number of the one before.
        unlabelled = dataclasses.replace(self.samples, labels=None)
        criteria, notes = choose_criteria(options, unlabelled, *given)
        note = f"the labels are not used: {folders} sub-folders cannot number {classes} classes"
        return criteria, (*notes, f"{note}; add --class-names")

    def _run_reference(self, reference: RunnerConfig) -> TensorFile:
        kind = "synthetic inputs" if self.samples.synthetic else "the samples"
        fix = (
            "Add --samples, or --shape."
            if self.samples.synthetic
            else "Check the model and the samples."
        )
        try:
            expected = self._run_at_any_size(reference)
            again = self.answers(reference, self.samples.feeds.select([0, 0]))
        except (InferenceError, ChildError) as cause:
            message = one_line(str(cause).replace(reference.path, "the file")).rstrip(".")
            if isinstance(cause, LoadError):
                raise InputError(f"{message}. Export it again, with standard operators.") from cause
            raise InputError(f"The original model fails on {kind}: {message}. {fix}") from cause
        if all(_is_void(values) for sample in expected for values in sample.values()):
            raise InputError(f"The original model gives only NaN or infinity on {kind}. {fix}")
        if judge(again[:1], again[1:], Criteria()).snr_db < ROUNDING_SNR:
            raise InputError(
                "The original model answers the same input differently each time, so nothing can "
                "be checked against it. Export it with its random numbers as an input. "
                "`edge deploy` takes ONNX's own random operators as they are."
            )
        return expected

    def _run_at_any_size(self, reference: RunnerConfig) -> TensorFile:
        """Run the reference. If it refuses synthetic samples, try their other sizes in turn."""
        title = f"Running the original on {len(self.samples.feeds)} samples"
        try:
            return self.answers(reference, self.samples.feeds, title)
        except InferenceError:
            for make in self.samples.other_sizes:
                with contextlib.suppress(InferenceError):
                    expected = self.answers(reference, feeds := make(), title)
                    self.samples = dataclasses.replace(self.samples, feeds=feeds)
                    return expected
            raise


def cached_answers(
    cache: Cache,
    worker: BuildWorker,
    scratch: Path,
    config: RunnerConfig,
    feeds: TensorFile,
    title: str = "",
    loop: Interface | None = None,
) -> TensorFile:
    """Run `feeds`. Answers are cached but verdicts are not, so new limits always apply.

    With `loop`, a feed that lacks that interface's state gets it from the answer before.
    """
    model = ClosedLoop(config, loop) if loop else config
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return cache.step(
        lambda: worker.run(model, feeds, folder / "answers"),
        TensorFile,
        given=("run", *_by_content(config), feeds, loop and loop.state),
        into=folder,
        title=title,
    )


def _is_void(values: Array) -> bool:
    return values.dtype.kind == "f" and values.size > 0 and not np.isfinite(values).any()


def _by_content(config: RunnerConfig) -> tuple[Path, RunnerConfig]:
    return Path(config.path), msgspec.structs.replace(config, path="")
