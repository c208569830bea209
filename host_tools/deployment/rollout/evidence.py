"""Decides whether canaries' live calls show that a version changes too many answers. No I/O.

The tests are likelihood ratios, averaged over the shares on one side of the limit. By Ville's
inequality, the chance that one *ever* reaches N by luck is at most 1/N, however often it is read.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from host_tools.deployment.comparing.verdict import ANY_CHANGE
from sdk.findings import Changes, LiveComparison

# The odds that stop a rollout at once, and those that let a wave pass without further waiting.
_STOP_ODDS, _PASS_ODDS = 1000, 20
FEWEST_CALLS = 20
# After this many calls, an app that has shown few distinct inputs is not waited for.
_ENOUGH_CALLS = 100
_GRID, _LEAST_SHARE = 50, 1e-6


class Compared(NamedTuple):
    """What one canary has found about one model of the version."""

    model: str
    found: LiveComparison


class Evidence:
    """The canaries' comparisons, added up. `limit` is in points."""

    def __init__(self, compared: Iterable[Compared], limit: float) -> None:
        self._limit = limit
        self._calls: dict[str, int] = defaultdict(int)
        self._outputs: dict[tuple[str, str], Changes] = defaultdict(Changes)
        for model, found in compared:
            if found.not_compared is None or found.calls:
                self._calls[model] += found.calls
            for output, changes in found.outputs.items():
                self._outputs[model, output] += changes

    @property
    def calls(self) -> int:
        """The calls that were compared."""
        return sum(self._calls.values())

    @property
    def distinct(self) -> int:
        """The distinct inputs that gave a decision, of the model that has had the fewest."""
        return min(map(self._distinct_of, self._calls), default=0)

    @property
    def change(self) -> float | None:
        """In points, for the output that changes most."""
        return max((100 * each.change for each in self._outputs.values()), default=None)

    def is_awaited(self) -> bool:
        """Whether more calls may yet turn the verdict."""
        return self._limit < ANY_CHANGE and not all(map(self._is_settled, self._calls))

    def reason_to_stop(self, *, is_final: bool) -> str | None:
        """Until the wait `is_final`, it takes proof. Then the measured share decides."""
        for (model, _), each in self._outputs.items():
            is_over = 100 * each.change > self._limit
            if is_over and (is_final or _odds(each, self._limit, above=True) >= _STOP_ODDS):
                return (
                    f"Over {each.calls:,} live call{'s' * (each.calls > 1)}, '{model}' changed "
                    f"{each.change:.1%} of the previous version's answers, and --max-change is "
                    f"{self._limit:g}. Check the order of its classes, and its preprocessing. To "
                    f"deploy it anyway, add --max-change {ANY_CHANGE:g}."
                )
        return None

    def _of(self, model: str) -> list[Changes]:
        return [each for (whose, _), each in self._outputs.items() if whose == model]

    def _distinct_of(self, model: str) -> int:
        return max((each.distinct for each in self._of(model)), default=0)

    def _is_settled(self, model: str) -> bool:
        outputs, distinct = self._of(model), self._distinct_of(model)
        if any(100 * each.change > self._limit for each in outputs):
            return False
        if distinct < FEWEST_CALLS:
            return self._calls[model] >= _ENOUGH_CALLS
        return all(_odds(each, self._limit, above=False) >= _PASS_ODDS for each in outputs)


def _odds(changes: Changes, limit: float, *, above: bool) -> float:
    """Return the evidence that the share which differs is above the limit, or else below it."""
    bound = min(max(limit / 100, _LEAST_SHARE), 1 - _LEAST_SHARE)
    changed, kept = changes.distinct_changed, changes.distinct - changes.distinct_changed
    shares = (bound + (above - bound) * (step + 0.5) / _GRID for step in range(_GRID))
    logs = (changed * math.log(q / bound) + kept * math.log((1 - q) / (1 - bound)) for q in shares)
    return sum(math.exp(min(each, 100)) for each in logs) / _GRID
