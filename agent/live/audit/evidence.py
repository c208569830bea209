"""Decides when audited calls prove a loss beyond the limit. It does no I/O and reads no clock.

The test bets against the variant, at odds that are fair if it loses exactly the limit. By Ville's
inequality, the chance that such bets *ever* multiply the stake by N is at most 1/N, however often
the total is looked at. A part of the stake is held back for each later call, so that months of
sound answers do not hide a loss that begins today.
"""

from __future__ import annotations

import math
from typing import Dict, List, Mapping, NamedTuple, Sequence, Tuple

from msgspec import Struct
from msgspec.structs import replace

# The chance that a variant within its limit is ever demoted.
FALSE_DEMOTION = 1e-4
FEWEST_CALLS = 20
# A class may lose this many times the limit. The hard ones always take most of a loss, and a
# camera may see little else.
_CLASS_FACTOR = 10
_RECENT_CALLS = 300
# The share of its wealth that each bet loses on a call that loses nothing. The bold bets catch a
# gross loss soon. A rare loss that is just over the limit would ruin them, so the cautious ones
# stake multiples of the limit.
_BOLD_STAKES, _CAUTIOUS_STAKES = (0.1, 0.3, 0.7), (0.2, 0.8, 3.0)
_BETS = len(_BOLD_STAKES) + len(_CAUTIOUS_STAKES)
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


class Bets(Struct):
    """The bets against one output, or one class in it."""

    limit: float
    wealths: Tuple[float, ...] = (0.0,) * _BETS
    # Sums in which older calls fade.
    calls: float = 0.0
    worth: float = 0.0
    lost: float = 0.0

    @property
    def wealth(self) -> float:
        return sum(self.wealths) / _BETS

    @property
    def loss(self) -> float:
        """The recent loss, in points."""
        return 100 * (min(self.lost / self.worth, 1) if self.worth else float(self.lost > 0))

    def add(self, call: Loss, stake: float) -> None:
        allowed = self.limit / 100
        # A crowded frame is still one call, and an almost empty one is less than that.
        scale = max(1.0, call.worth, self.worth / self.calls if self.calls else 0)
        excess = (call.lost / allowed - call.worth) / scale
        cautious = (min(each * allowed, max(_BOLD_STAKES)) for each in _CAUTIOUS_STAKES)
        self.wealths = tuple(
            min((wealth + stake) * min(1 + share * excess, _MOST_GAIN), _MOST_WEALTH)
            for wealth, share in zip(self.wealths, (*_BOLD_STAKES, *cautious))
        )
        kept = 1 - 1 / _RECENT_CALLS
        self.calls = kept * self.calls + 1
        self.worth, self.lost = kept * self.worth + call.worth, kept * self.lost + call.lost


class SavedEvidence(Struct, frozen=True):
    calls: int
    outputs: Dict[str, Bets]
    classes: List[Tuple[str, int, Bets]]


class Evidence:
    """The evidence against one variant. Give it each distinct input once."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        """`limits` are the points that each output may lose."""
        self.calls, self._limits = 0, dict(limits)
        self._outputs = {name: Bets(limit) for name, limit in limits.items()}
        self._classes: dict[tuple[str, int], Bets] = {}

    def saved(self) -> SavedEvidence:
        """Return what may go on disk. A class with few calls would give their answers away."""
        outputs = {name: replace(bets) for name, bets in self._outputs.items()}
        common = (each for each in self._classes.items() if each[1].calls >= FEWEST_CALLS)
        return SavedEvidence(self.calls, outputs, [(*key, replace(bets)) for key, bets in common])

    def resume(self, saved: SavedEvidence) -> None:
        """Go on from earlier evidence, unless that was held to other limits."""
        if {name: bets.limit for name, bets in saved.outputs.items()} == self._limits:
            self.calls, self._outputs = saved.calls, dict(saved.outputs)
            self._classes = {(name, number): bets for name, number, bets in saved.classes}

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
                    bets = self._classes.setdefault((output, number), Bets(limit))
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
            if is_proven and bets.loss > bets.limit:
                return Estimate(name, number, bets.loss, bets.limit)
        return None
