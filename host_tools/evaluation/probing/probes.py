"""Runs the original and a variant on changed copies of some samples, and compares them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from host_tools.evaluation.probing.extents import Extent
from sdk.accuracy.check import Criteria
from sdk.accuracy.probe_check import probe_fault
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import InferenceError, InputError
from sdk.interface import Tensors

Run = Callable[[Tensors], Tensors]
Change = Callable[[Tensors], Tensors]
REFUSALS = (InferenceError, InputError)


@dataclass(frozen=True)
class ProbeSamples:
    """The samples from which probes are made, and the criteria that the probes must pass."""

    # Samples of every class, in an order that mixes them, and the original's answers.
    feeds: TensorFile
    usual: TensorFile
    extents: tuple[Extent, ...]
    # The criteria have no labels, since a changed sample may no longer match its label.
    criteria: Criteria

    @property
    def input_values(self) -> int:
        """How many values the largest inputs hold together."""
        return sum(math.prod(most for _, most in each.sizes) for each in self.extents)

    def first(self, count: int) -> "ProbeSamples":
        return ProbeSamples(self.feeds[:count], self.usual[:count], self.extents, self.criteria)


class Prober:
    def __init__(
        self, original: Run, variants: Sequence[Run], samples: ProbeSamples, folder: Path
    ) -> None:
        """`variants` are the same file, loaded on each runtime that may race it."""
        self._original, self._variants, self.samples = original, variants, samples
        self._folder = folder
        # The inputs of the last probe.
        self.feeds: Sequence[Tensors] = ()

    def fault(self, change: Change, count: int | None = None, beside: Change | None = None) -> str:
        """Probe with `change`, and return why the variant failed, or "" if it passed.

        With `beside`, each copy shares a batch with a second copy that `beside` has changed.
        """
        samples = self.samples.first(count or len(self.samples.feeds))
        feeds = TensorFile.write(self._folder / "feeds", map(change, samples.feeds))
        valid: list[int] = []

        def answers() -> Iterator[Tensors]:
            for index, (each, usual) in enumerate(zip(feeds, samples.usual, strict=True)):
                if (answer := valid_answer(self._original, each, usual)) is not None:
                    valid.append(index)
                    yield answer

        expected = TensorFile.write(self._folder / "expected", answers())
        if 2 * len(valid) < len(feeds):
            return "the original fails there"
        self.feeds, usual = feeds.select(valid), samples.usual.select(valid)
        for variant in self._variants:
            run = variant if beside is None else self._batched_with(variant, beside)
            try:
                actual = TensorFile.write(self._folder / "actual", map(run, self.feeds))
            except REFUSALS:
                return "it fails to run"
            if fault := probe_fault(expected, actual, usual, samples.criteria):
                return fault
        return ""

    def _batched_with(self, variant: Run, beside: Change) -> Run:
        names = [each.input for each in self.samples.extents if each.batched]

        def run(feeds: Tensors) -> Tensors:
            other = beside(feeds)
            answer = variant(feeds | {x: np.concatenate([feeds[x], other[x]]) for x in names})
            return {name: x[: len(x) // 2] if x.ndim else x for name, x in answer.items()}

        return run


def valid_answer(original: Run, feeds: Tensors, usual: Tensors) -> Tensors | None:
    """None where a stressed copy is no valid input: the original fails on it, or overflows."""
    try:
        answer = original(feeds)
    except REFUSALS:
        return None
    floats = (name for name, values in usual.items() if values.dtype.kind == "f")
    finite = (name for name in floats if np.isfinite(usual[name]).all())
    return answer if all(np.isfinite(answer[name]).all() for name in finite) else None
