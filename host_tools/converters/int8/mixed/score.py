"""Scores a search's candidates by the user's accuracy check, with a margin.

The winner is checked on other samples, so one that only just passes here would often fail there.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np

from host_tools.converters.base import Converted, SearchPlan
from sdk.accuracy.check import channel_limits, measure_drops, noises_of
from sdk.accuracy.noise import Mismatch, Noise
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Array, Tensors
from sdk.runtimes.backends import open_runner

_MARGINS_DB = (1.0, 4.0)
# A drop grows about as the square of the error, so this asks for half the limit.
_STRESS = math.sqrt(2)


@dataclass(frozen=True)
class Score:
    passes: bool
    # The power of the error, as a share of what the limit allows.
    error: float


class Scorer:
    def __init__(
        self, search_plan: SearchPlan, calibration: Sequence[Tensors], part: slice
    ) -> None:
        self.feeds, self._expected = calibration[part], search_plan.expected[part]
        self.judged = list(self._expected[0])
        self._config, criteria = search_plan.runner_config, search_plan.criteria
        # On so few samples labels mostly show luck, and the expected drop needs none.
        labels = criteria.labels[part] if criteria.metric and criteria.labels else None
        self._criteria = dataclasses.replace(criteria, labels=labels)

    def score(self, candidate: Converted) -> Score:
        runner = open_runner(msgspec.structs.replace(self._config, path=str(candidate.path)))
        try:
            answers = TensorFile.write(
                candidate.path.with_name("answers"), map(runner.run, self.feeds)
            )
        finally:
            runner.close()
        error = self.error(self._expected, answers)
        passes = error < math.inf and self._is_quiet(answers) and self._keeps_the_task(answers)
        return Score(passes, error)

    def error(self, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> float:
        criteria = self._criteria
        try:
            margins = [margin for margin, _ in self._margins(expected, actual)]
        except Mismatch:
            return math.inf
        margins += [x.snr_db - limit for x, limit in channel_limits(expected, actual, criteria)]
        # Of the drops, only a detector's is smooth enough to tell small errors apart.
        drop = next(measure_drops(expected, actual, criteria)) if criteria.head else None
        spent = drop.estimate.value / max(criteria.max_drop, 1e-3) if drop else 0
        return float(max(10 ** (-min(margins) / 10), spent))

    def _margins(
        self, expected: Sequence[Tensors], actual: Sequence[Tensors]
    ) -> list[tuple[float, Noise]]:
        """Return the noise of each group of channels, with its margin over the limit in dB."""
        noises, limit = noises_of(expected, actual, self._criteria), self._criteria.snr_limit
        return [(noise.snr_db - limit(noise.output), noise) for noise in noises]

    def _is_quiet(self, answers: TensorFile) -> bool:
        """Whether the noise is within its limits, with more margin where samples differ."""
        channels = channel_limits(self._expected, answers, self._criteria)
        return all(each.snr_db >= limit + _MARGINS_DB[0] for each, limit in channels) and all(
            margin >= np.clip(2 * noise.standard_error_db if len(answers) > 1 else 0, *_MARGINS_DB)
            for margin, noise in self._margins(self._expected, answers)
        )

    def _keeps_the_task(self, answers: TensorFile) -> bool:
        criteria, folder = self._criteria, answers.path.parent
        drops = list(measure_drops(self._expected, answers, criteria))
        if any(each.by_class and each.by_class.worst(criteria.max_drop) for each in drops):
            return False
        estimates = [each.estimate for each in drops]
        if all(each.interval and each.interval[1] <= criteria.max_drop for each in estimates):
            return True
        if criteria.head and not criteria.head.classes:  # A list's rows do not pair up by place.
            return all(each.value <= criteria.max_drop / _STRESS**2 for each in estimates)
        # Few samples seldom prove that, so see whether larger errors are within the limit too.
        # Each counts twice, once mirrored, as it could as well have gone the other way.
        if criteria.labels is not None:
            criteria = dataclasses.replace(criteria, labels=[*criteria.labels] * 2)
        expected = TensorFile.write(folder / "twice", chain(self._expected, self._expected))
        amplified = TensorFile.write(folder / "amplified", _amplify(self._expected, answers))
        drops = list(measure_drops(expected, amplified, criteria))
        return all(each.estimate.value <= criteria.max_drop for each in drops)


def _amplify(expected: Iterable[Tensors], actual: Iterable[Tensors]) -> Iterator[Tensors]:
    for gain in (_STRESS, -_STRESS):
        for wanted, got in zip(expected, actual, strict=True):
            yield {name: _amplified(wanted[name], got[name], gain) for name in wanted}


def _amplified(wanted: Array, got: Array, gain: float) -> Array:
    if wanted.dtype.kind != "f" or not np.isfinite(wanted).all():
        return got
    amplified = wanted + gain * (got - wanted)
    are_probabilities = wanted.min(initial=0) >= 0 and wanted.max(initial=0) <= 1
    return np.asarray(amplified.clip(0, 1) if are_probabilities else amplified, wanted.dtype)
