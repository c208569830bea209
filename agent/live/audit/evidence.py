"""Decides when audited calls prove a loss beyond the limit. It does no I/O and reads no clock.

The test bets against the variant, at odds that are fair if it loses exactly the limit. By Ville's
inequality, the chance that such bets *ever* multiply the stake by N is at most 1/N, however often
the total is looked at. A part of the stake is held back for each later call, so that months of
sound answers do not hide a loss that begins today.
"""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple, Sequence

# The chance that a variant within its limit is ever demoted.
FALSE_DEMOTION = 1e-4
FEWEST_CALLS = 20
# A class may lose this many times the limit. The hard ones always take most of a loss, and a
# camera may see little else.
_CLASS_FACTOR = 10
# The check passes a variant whose interval reaches twice the limit, so the audit lets one stay
# while its recent loss is under that.
_MARGIN = 2
_RECENT_CALLS = 300
# The share of its wealth that each bet loses on a call that loses nothing.
_STAKES = (0.03, 0.1, 0.3, 0.7)
# No call multiplies a bet by more than this, so that a few hard inputs prove nothing.
_MOST_GAIN = 5.0
_MOST_WEALTH = 1e12
_MOST_CLASSES = 64


class Loss(NamedTuple):
    """What one call's answer is worth by the check's measure, and how much of that is lost."""

    worth: float
    lost: float


class OutputLoss(NamedTuple):
    output: str
    whole: Loss
    by_class: Mapping[int, Loss] = {}


class Estimate(NamedTuple):
    """The recent loss of an output, or of one class in it. Losses and limits are in points."""

    output: str
    class_id: int | None
    loss: float
    limit: float


class _Bets:
    """The bets against one output, or one class in it."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._wealth = [0.0] * len(_STAKES)
        self._calls = self._worth = self._lost = 0.0

    @property
    def wealth(self) -> float:
        return sum(self._wealth) / len(_STAKES)

    @property
    def loss(self) -> float:
        """The recent loss, in points."""
        return 100 * (min(self._lost / self._worth, 1) if self._worth else float(self._lost > 0))

    def add(self, call: Loss, stake: float) -> None:
        allowed = self.limit / 100
        # A crowded frame is still one call, and an almost empty one is less than that.
        scale = max(1.0, call.worth, self._worth / self._calls if self._calls else 0)
        excess = (call.lost / allowed - call.worth) / scale
        self._wealth = [
            min((wealth + stake) * min(1 + share * excess, _MOST_GAIN), _MOST_WEALTH)
            for wealth, share in zip(self._wealth, _STAKES)
        ]
        kept = 1 - 1 / _RECENT_CALLS
        self._calls = kept * self._calls + 1
        self._worth, self._lost = kept * self._worth + call.worth, kept * self._lost + call.lost


class Evidence:
    """The evidence against one variant. Give it each distinct input once."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        """`limits` are the points that each output may lose."""
        self.calls = 0
        self._outputs = {name: _Bets(limit) for name, limit in limits.items()}
        self._classes: dict[tuple[str, int], _Bets] = {}

    def add(self, call: Sequence[OutputLoss]) -> None:
        self.calls += 1
        # Over all calls, these stakes add up to 1. Half of each goes to the call's classes.
        stake = 1 / math.log(self.calls + math.e - 1) - 1 / math.log(self.calls + math.e)
        stake /= 2 * len(self._outputs)
        for output, whole, by_class in call:
            self._outputs[output].add(whole, stake)
            limit = _CLASS_FACTOR * self._outputs[output].limit
            for number, loss in by_class.items():
                if loss.lost or (output, number) in self._classes:
                    bets = self._classes.setdefault((output, number), _Bets(limit))
                    bets.add(loss, stake / len(by_class))
        if len(self._classes) > _MOST_CLASSES:
            richest = sorted(self._classes.items(), key=lambda each: -each[1].wealth)
            self._classes = dict(richest[:_MOST_CLASSES])

    def worst(self) -> Estimate:
        """Return the output that is nearest its limit, or furthest beyond it."""
        name, bets = max(self._outputs.items(), key=lambda each: each[1].loss / each[1].limit)
        return Estimate(name, None, bets.loss, bets.limit)

    def proof(self) -> Estimate | None:
        """Return a loss that is proven to be beyond its limit, if there is one."""
        wholes = [((name, None), bets) for name, bets in self._outputs.items()]
        for (name, number), bets in (*wholes, *self._classes.items()):
            is_proven = self.calls >= FEWEST_CALLS and bets.wealth >= 1 / FALSE_DEMOTION
            if is_proven and bets.loss >= min(_MARGIN * bets.limit, (100 + bets.limit) / 2):
                return Estimate(name, number, bets.loss, bets.limit)
        return None
