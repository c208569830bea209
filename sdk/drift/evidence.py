"""How much a window of calls counts for, and how strongly it speaks against the samples."""

from __future__ import annotations

import math
from typing import Iterable, Sequence

from sdk.bundle.baseline import TensorBaseline, Usual
from sdk.drift.figures import CallSummary, Figure, figure_named

# One jump between two still scenes must not make all their frames look independent.
_LARGEST_STEP = 2.0


def values_of(calls: Iterable[CallSummary], tensor: int, name: str) -> list[float]:
    found = (call.tensors[tensor].figures.get(name) for call in calls)
    return [value for value in found if value is not None]


def novelty(values: Sequence[float], figure: Figure, usual: Usual) -> float:
    """How much each value differs from the one before: 0 in a still scene, 1 as samples do.

    It estimates one minus the autocorrelation, and errs on the low side.
    """
    if len(values) < 2 or not usual.deviation:
        return 0.0
    scaled = [figure.scaled(value) / usual.deviation for value in values]
    steps = (min((b - a) * (b - a) / 2, _LARGEST_STEP) for a, b in zip(scaled, scaled[1:]))
    return min(1.0, math.fsum(steps) / (len(values) - 1))


def input_novelty(calls: Sequence[CallSummary], tensors: Sequence[TensorBaseline]) -> float:
    """The novelty of the calls' inputs as a whole, which is that of their middle figure."""
    each = [
        novelty(values_of(calls, index, name), figure, usual)
        for index, tensor in enumerate(tensors)
        for name, usual in tensor.figures.items()
        if not tensor.is_output and usual.deviation and (figure := figure_named(name))
    ]
    return sorted(each)[(len(each) - 1) // 2] if each else 0.0


def independent(count: int, novelty: float) -> float:
    """How many independent calls `count` correlated ones are worth."""
    return max(1.0, count * novelty / (2 - novelty))


def evidence(share: float, calls: float, usual_share: float, samples: float) -> float:
    """The log of the likelihood ratio for two shares being different, against being the same.

    Both are estimates, so few samples give little evidence however many calls there are. Chance
    takes the result above x about once in e to the x times.
    """
    pooled = (share * calls + usual_share * samples) / (calls + samples)
    apart = calls * _entropy(share) + samples * _entropy(usual_share)
    return (calls + samples) * _entropy(pooled) - apart


def _entropy(share: float) -> float:
    return -sum(part * math.log(part) for part in (share, 1 - share) if part > 0)
