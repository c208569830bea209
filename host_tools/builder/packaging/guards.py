"""Gives a lossy variant its guard: the range in which it is checked, and its float fallbacks."""

from collections.abc import Sequence

from host_tools.converters.base import Converted
from host_tools.evaluation.evaluator import Evaluator
from host_tools.evaluation.probing.probes import ProbeSamples
from host_tools.evaluation.probing.search import (
    RangeResult,
    VariantTraits,
    fallback_fault,
    find_range,
)
from sdk.bundle.guard import CheckedRange
from sdk.bundle.manifest import Accuracy
from sdk.errors import ConversionError
from sdk.guard.checked_range import RangeCheck
from sdk.runtimes.runner import RunnerConfig

# Fewer copies make a probe's verdict a matter of luck. Small models can afford more.
_COPIES, _VALUES_IN_A_PROBE = (32, 64), 2**21
# The limits for huge inputs or answers, of which even 32 copies would take gigabytes.
_MIN_COPIES, _MAX_VALUES_IN_A_PROBE = 8, 2**26
# The shares of samples outside the range that earn a note, and that make the variant useless.
_MANY_OUTSIDE, _TOO_MANY_OUTSIDE = 0.01, 0.25


class NoRangeError(ConversionError):
    """A variant passes on the samples, but on too few inputs beyond them to be of use."""


class RangeFinder:
    def __init__(self, evaluator: Evaluator, model_size: int) -> None:
        self._evaluator, self._model_size = evaluator, model_size

    def ranges(
        self,
        name: str,
        configs: Sequence[RunnerConfig],
        converted: Converted,
        accuracy: Accuracy,
        batch: int,
    ) -> tuple[CheckedRange, ...]:
        """Return each input's range in which all of `configs` pass. Raises `NoRangeError`.

        `batch` is the largest batch that passed on all of them.
        """
        traits = VariantTraits(batch, converted.shares_scales, converted.headroom)
        checked: RangeResult = self._evaluator.examine(
            find_range,
            configs,
            RangeResult,
            title=f"Probing {name} beyond the samples",
            samples=self._probe_samples(accuracy),
            traits=traits,
        )
        if checked.fault:
            raise NoRangeError(checked.fault)
        return (*checked.ranges, *self._evaluator.state_ranges(traits))

    def notes(self, ranges: Sequence[CheckedRange]) -> tuple[str, ...]:
        """Describe the samples that would go to the fallback. Raises `NoRangeError` if many do."""
        feeds = self._evaluator.samples.feeds
        reasons = list(filter(None, map(RangeCheck(ranges).outside, feeds)))
        share = len(reasons) / len(feeds)
        constants = tuple(
            f"input '{each.input}' is {each.low[0]:g} throughout the samples, so the float "
            "fallback answers every call in which it is not"
            for each in ranges
            if len(each.low) == 1 and each.low == each.high and each.sizes
        )
        if share <= _MANY_OUTSIDE:
            return constants
        found = f"{share:.0%} of the samples lie outside the range where it passes ({reasons[0]})"
        if share > _TOO_MANY_OUTSIDE:
            raise NoRangeError(found)
        return (*constants, f"{found}, and its float fallback answers such calls")

    def holds_beyond(
        self, fallback: RunnerConfig, ranges: Sequence[CheckedRange], accuracy: Accuracy
    ) -> bool:
        """Whether a fallback with rounded weights passes outside the `ranges`."""
        samples = self._probe_samples(accuracy)
        return not self._evaluator.examine(
            fallback_fault, [fallback], str, samples=samples, ranges=ranges
        )

    def _probe_samples(self, accuracy: Accuracy) -> ProbeSamples:
        samples = self._evaluator.probe_samples(accuracy)
        values = 1 + samples.input_values + sum(answer.size for answer in samples.usual[0].values())
        # A text model has small inputs but much work, so the model's size counts too.
        count = _VALUES_IN_A_PROBE // max(values, self._model_size // 256)
        count = min(max(count, _COPIES[0]), _COPIES[1], _MAX_VALUES_IN_A_PROBE // values)
        return samples.first(max(count, _MIN_COPIES))


def bounds_anything(checked: CheckedRange) -> bool:
    has_sizes = any(least > 1 or most is not None for least, most in checked.sizes)
    return bool(has_sizes or checked.low or checked.nonzeros)


def describe_range(checked: CheckedRange) -> str:
    parts = []
    if checked.low:
        columns = ", with bounds for each column" if len(checked.low) > 1 else ""
        parts.append(f"from {min(checked.low):.3g} to {max(checked.high):.3g}{columns}")
    if checked.least_amplitude:
        parts.append(f"with an amplitude of at least {checked.least_amplitude:.2g}")
    if any(least != most for least, most in checked.sizes):
        sizes = (f"{a} to {b}" if b and a != b else str(b or "any") for a, b in checked.sizes)
        parts.append(f"of shape ({', '.join(sizes)})")
    return f"'{checked.input}' {', '.join(parts)}".strip()
