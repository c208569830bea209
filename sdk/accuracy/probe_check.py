"""The check on a probe: a few dozen stressed copies of the samples, such as darker ones.

It has the measures and limits of the check on the samples. A probe only bounds the range of a
variant that has passed there, so it needs no proof of its own, and gets a little room for chance.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from sdk.accuracy.channels import SLACK_DB
from sdk.accuracy.check import Criteria, channel_limits, measure_drops, noises_of
from sdk.accuracy.decisions import smooth_drop
from sdk.accuracy.drops import Estimate
from sdk.accuracy.noise import Mismatch
from sdk.interface import Tensors

# The most that chance excuses: in dB, and as a share of the limit in points.
_CHANCE_DB, _CHANCE_SHARE = 1.5, 0.5
# An answer of fewer values has no spread of its own, and is held to the samples' variation.
_FEWEST_VALUES = 16


def probe_fault(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    usual: Sequence[Tensors],
    criteria: Criteria,
) -> str | None:
    """Return why a probe fails, or None. `usual` answers the samples that were copied."""
    try:
        return next(_faults(expected, actual, usual, criteria), None)
    except Mismatch as mismatch:
        return str(mismatch)


def _faults(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    usual: Sequence[Tensors],
    criteria: Criteria,
) -> Iterator[str]:
    first = expected[0]
    small = {name for name in criteria.regressions(first) if first[name].size < _FEWEST_VALUES}
    small = {name for name in small if first[name].dtype.kind == "f"}
    for noise in noises_of(expected, actual, criteria):
        limit = criteria.snr_limit(noise.output)
        chance = min(noise.standard_error_db, _CHANCE_DB) if len(expected) > 1 else 0
        if noise.snr_db + chance < limit and noise.output not in small:
            yield f"signal to noise of {noise.snr_db:.1f} dB in {noise.where}"
    for channel, limit in channel_limits(expected, actual, criteria, usual):
        slack = SLACK_DB if _are_scores(channel.output, usual) else 0
        if channel.snr_db + _CHANCE_DB + slack < limit:
            yield f"signal to noise of {channel.snr_db:.1f} dB in {channel.where}"
    for found in measure_drops(expected, actual, criteria, usual):
        estimate, decision = found.estimate, found.decision
        if decision is not None and decision.picks_one:
            estimate = smooth_drop(decision, expected, actual, usual)
        if _is_beyond(estimate, criteria.max_drop):
            yield f"{found.measure.replace('_', ' ')} of {estimate.value:.2f} points"
        if worst := found.by_class and found.by_class.worst(criteria.max_drop):
            yield f"class {worst.number} loses {worst.drop:.0f} points"


def _are_scores(name: str, usual: Sequence[Tensors]) -> bool:
    """Tell probabilities, which lie near 0 and 1, from coordinates, which spread between."""
    values = np.concatenate([answer[name].ravel()[:4096] for answer in usual])
    is_decided = np.abs(values - 0.5) > 0.35
    return bool(values.min() >= 0 and values.max() <= 1 and is_decided.mean() > 0.6)


def _is_beyond(estimate: Estimate, limit: float) -> bool:
    error = (estimate.value - estimate.interval[0]) / 2 if estimate.interval else 0
    return estimate.value - min(error, _CHANCE_SHARE * limit) > limit + 1e-9
