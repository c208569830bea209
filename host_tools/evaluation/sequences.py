"""Checks a stateful model in closed loop, where each candidate runs on its own state.

An error that is small in one step can add up over a sequence, which single steps would not show.
"""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from host_tools.base.closed_loop import ClosedLoop, with_state_outputs
from host_tools.base.worker import Runnable
from host_tools.evaluation.evaluator import Evaluator
from host_tools.evaluation.probing.batches import BatchResult
from host_tools.evaluation.probing.extents import Extent, survey
from host_tools.evaluation.probing.probes import ProbeSamples
from host_tools.evaluation.probing.search import VariantTraits, bounded
from host_tools.evaluation.probing.stress import Random, stressed, stresses_for
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.samples.loading import Samples
from sdk.base.text import one_line
from sdk.bundle.guard import CheckedRange
from sdk.bundle.manifest import Accuracy
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import ChildError, InferenceError, InputError
from sdk.interface import Interface, Tensors
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.state import first_state, next_state

# A probe runs stretches of this many steps, each from the state that the original had there.
_PROBED_STEPS, _STRETCHES = 16, 32
# Stressed stretches calibrate too: about this many values of them.
_STRESSED_VALUES = 2**20
# Without samples, the one sequence of noise has about this many values, within these lengths.
_NOISE_VALUES, _NOISE_STEPS = 2**22, (8, 256)
_SINGLE_STEPS = (
    "the state is checked one step at a time, so an error that adds up may pass; give whole "
    "sequences with --samples"
)
_OTHER_START = (
    "the samples start from a state that is not zeros; a stream does so only if you give it that "
    "state, as in model.stream(start={...})"
)


class SequenceEvaluator(Evaluator):
    """An evaluator whose samples are the steps of sequences.

    `samples.feeds` gain the state that the original had at each step, so that each is a whole call
    for calibration and the golden inputs. `expected` lacks the state, which no app sees.
    """

    def __init__(self, interface: Interface, *arguments: Any, **keywords: Any) -> None:
        self._interface = interface
        self._fed = {each.input for each in interface.state}
        super().__init__(*arguments, **keywords)
        count = len(self.samples.sequences)
        how = "1 sequence of" if count == 1 else f"{count} sequences of up to"
        judged = f"judged in closed loop, on {how} {self._longest} steps"
        self.notes += (judged if self._longest > 1 else _SINGLE_STEPS,)
        firsts = (self._steps[each.start] for each in self.samples.sequences if len(each) > 1)
        if any(feeds[name].any() for feeds in firsts for name in self._fed):
            self.notes += (_OTHER_START,)

    @property
    def _longest(self) -> int:
        return max(map(len, self.samples.sequences))

    @property
    def expected_whole(self) -> TensorFile:
        return self._whole

    @property
    def steps(self) -> TensorFile:
        return self._steps

    @cached_property
    def extents(self) -> tuple[Extent, ...]:
        """The state is never stressed itself: it follows from the stressed inputs."""
        plain, feeds = self._interface.plain_inputs, self.samples.feeds
        return survey(plain, feeds, self._preparation, self._structure.lookups)

    @cached_property
    def calibration(self) -> TensorFile:
        """The calibration samples, then stressed stretches with the states that those lead to."""
        real = self.samples.feeds.select(self.calibrating)
        if not real or self._longest == 1:
            return super().calibration
        try:
            _, copies = self._run_original(self.reference, self._write(self._stressed_steps()))
        except (InferenceError, ChildError):  # Such inputs are not valid for this model.
            return super().calibration
        return self._write(chain(real, copies))

    def run(self, candidate: RunnerConfig, title: str = "") -> TensorFile:
        return self._in_loop(self._without_state(candidate), self._steps, title)

    def batches(self, candidate: Runnable, accuracy: Accuracy) -> BatchResult:
        """Batches larger than the samples' are not checked, and so go to the fallback."""
        return BatchResult()

    def probe_samples(self, accuracy: Accuracy) -> ProbeSamples:
        order, starts = self._stretches
        feeds = self._write(self._as_steps(self.samples.feeds.select(order), starts))
        usual = self.expected.select(order)
        return dataclasses.replace(super().probe_samples(accuracy), feeds=feeds, usual=usual)

    def state_ranges(self, traits: VariantTraits) -> tuple[CheckedRange, ...]:
        """Bound the state by the values that it took in the sequences that passed."""
        specs = [spec for spec in self.reference.inputs if spec.name in self._fed]
        ranges = []
        for extent in survey(specs, self.samples.feeds):
            box = extent.seen
            if box and traits.headroom:
                box = box.around_zero(max(1, traits.headroom / 2))
            elif self.samples.synthetic:
                box = None
            ranges.append(bounded(extent, box, [] if self.samples.synthetic else extent.sizes))
        return tuple(ranges)

    def _runnable(self, model: Runnable) -> Runnable:
        if not (isinstance(model, RunnerConfig) and model.inputs):  # It is a part of the model.
            return model
        return ClosedLoop(self._without_state(model), self._interface)

    def _without_state(self, config: RunnerConfig) -> RunnerConfig:
        # A final selection may read the state, and after a single step nothing else would.
        if self._structure.tail or self._longest == 1:
            return config
        hidden = self._interface.hidden_outputs
        return replace(config, outputs=tuple(x for x in config.outputs if x.name not in hidden))

    def _run_at_any_size(self, reference: RunnerConfig) -> TensorFile:
        """Run the original over the sequences, and give each sample the state that it had."""
        if self.samples.synthetic:
            self._run_noise(reference)
        else:
            self._run_sequences(reference, self.samples)
        shown = [spec.name for spec in self._without_state(reference).outputs]
        return self._write({name: answer[name] for name in shown} for answer in self._whole)

    def _run_noise(self, reference: RunnerConfig) -> None:
        # Single steps show which sizes the model takes.
        self._whole = super()._run_at_any_size(reference)
        self._steps, first = self.samples.feeds, self.samples.feeds[0]
        alone = tuple(range(index, index + 1) for index in range(len(self._steps)))
        self.samples = dataclasses.replace(self.samples, sequences=alone)
        plain = self._interface.plain_inputs
        count = int(np.clip(_NOISE_VALUES // sum(x.size for x in first.values()), *_NOISE_STEPS))
        noise = synthetic_inputs(plain, count, shapes={x.name: first[x.name].shape for x in plain})
        single = self._whole, self._steps
        feeds, sequences = self._write(noise), (range(count),)
        try:
            samples = dataclasses.replace(self.samples, feeds=feeds, sequences=sequences)
            self._run_sequences(reference, samples)
        except InputError:  # As a decoder does, whose mask must grow with its cache.
            self._whole, self._steps = single

    def _run_sequences(self, reference: RunnerConfig, samples: Samples) -> None:
        interface, starts = self._interface, {each.start for each in samples.sequences}
        started = (
            first_state(interface, feeds) | feeds if index in starts else feeds
            for index, feeds in enumerate(samples.feeds)
        )
        self._steps = self._write(self._as_steps(started, starts))
        title = f"Running the original on {len(self._steps)} steps"
        try:
            answers, feeds = self._run_original(reference, self._steps, title)
        except (InferenceError, ChildError) as cause:
            message = one_line(str(cause).replace(reference.path, "the file")).rstrip(".")
            raise InputError(
                f"The original model fails when it is fed its own state: {message}. Check the "
                "samples and --state, or add --state none if the model has no state."
            ) from cause
        self.samples = dataclasses.replace(samples, feeds=feeds)
        judged = [spec.name for spec in reference.outputs]
        self._whole = self._write({name: each[name] for name in judged} for each in answers)

    def _run_original(
        self, reference: RunnerConfig, steps: TensorFile, title: str = ""
    ) -> tuple[TensorFile, TensorFile]:
        """Return the answers, and the steps with the state that each was given."""
        answers = self._in_loop(with_state_outputs(reference, self._interface), steps, title)
        return answers, self._write(self._with_state(steps, answers))

    def _stressed_steps(self) -> Iterator[Tensors]:
        boxes = {each.input: each.wide for each in self.extents if each.wide is not None}
        stresses, random = stresses_for(self.extents), Random(0)
        size = sum(values.size for values in self.samples.feeds[0].values())
        repeats = int(np.clip(_STRESSED_VALUES // (size * _PROBED_STEPS * len(stresses)), 1, 4))
        stresses *= repeats
        for number, stress in enumerate(stresses if boxes else ()):
            at = self.calibrating[number * len(self.calibrating) // len(stresses)]
            end = next(steps.stop for steps in self.samples.sequences if at in steps)
            for feeds in self._as_steps(self.samples.feeds[at : min(end, at + _PROBED_STEPS)], {0}):
                yield stressed(feeds, stress, self.extents, boxes, random)

    def _with_state(self, steps: TensorFile, answers: TensorFile) -> Iterator[Tensors]:
        state: Tensors = {}
        for feeds, answer in zip(steps, answers, strict=True):
            whole = state | feeds
            if any(np.isnan(whole[name]).any() for name in self._fed):
                raise InferenceError("the state becomes NaN")
            yield {spec.name: whole[spec.name] for spec in self.reference.inputs}
            state = next_state(self._interface.state, answer)

    def _as_steps(self, samples: Iterable[Tensors], starts: set[int]) -> Iterator[Tensors]:
        """Keep the state only in the samples that start a sequence."""
        for index, feeds in enumerate(samples):
            yield {n: x for n, x in feeds.items() if index in starts or n not in self._fed}

    @cached_property
    def _stretches(self) -> tuple[Sequence[int], set[int]]:
        """Return the steps of some stretches, and the places among them at which one starts."""
        every = [
            steps[at : at + _PROBED_STEPS]
            for steps in self.samples.sequences
            for at in range(0, len(steps), _PROBED_STEPS)
        ]
        chosen = [every[i] for i in Random(1).permutation(len(every))[:_STRETCHES]]
        return list(chain(*chosen)), set(np.cumsum([0, *map(len, chosen)]).tolist())

    def _in_loop(self, config: RunnerConfig, steps: TensorFile, title: str) -> TensorFile:
        return self.answers(config, steps, title, loop=self._interface)

    def _write(self, samples: Iterable[Tensors]) -> TensorFile:
        return TensorFile.write(Path(tempfile.mkdtemp(dir=self._folder)) / "steps", samples)
