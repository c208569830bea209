"""Pools the summaries of the samples into a baseline that gives away none of them."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import pstdev

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.baseline.kinds import input_kinds, output_kinds
from host_tools.evaluation.evaluator import Evaluator
from sdk.bundle.baseline import Baseline, TensorBaseline, Usual
from sdk.bundle.reading import Reading
from sdk.drift.evidence import independent, input_novelty, values_of
from sdk.drift.figures import FIGURES, CallSummary, Figure, winsorised
from sdk.drift.shifts import FEWEST_SAMPLES, mean_shares
from sdk.drift.summaries import summarise
from sdk.interface import Interface, Tensors

# More samples would add little evidence, and more of the rest would only add bytes.
_MOST_SAMPLES, _MOST_RUN_AGAIN, _SURVEYED = 512, 128, 32
_MOST_TENSORS, _MOST_CLASSES = 4, 32
# No quantile or class is stored that fewer samples than this stand behind.
_BEHIND_EACH = 5
_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
# The deviation of a bell curve, as a multiple of what is left after `winsorised`.
_WINSORISED = 1.21
# The samples' reach is the first of these, in deviations, that only `_STRAYS` of them exceed.
_REACHES, _STRAYS = (4, 6, 9), 0.002
_OFTEN_BLANK = 0.02


def record_baseline(
    evaluator: Evaluator,
    interface: Interface,
    readings: Sequence[Reading],
    lookups: Collection[str],
) -> Baseline | None:
    """Return the baseline of a build, or None if it has no samples."""
    if evaluator.samples.synthetic:
        return None
    feeds, answers = evaluator.samples.feeds, evaluator.expected
    if any(spec.name not in answers[0] for spec in interface.plain_outputs):
        # The accuracy check kept the scores before a final selection, which apps never see.
        feeds = feeds.select(_spread_evenly(len(feeds), _MOST_RUN_AGAIN))
        answers = evaluator.answers(replace(evaluator.reference, outputs=interface.outputs), feeds)
    return build_baseline(interface, feeds, answers, readings, lookups)


def build_baseline(
    interface: Interface,
    samples: Sequence[Tensors],
    answers: Sequence[Tensors],
    readings: Sequence[Reading],
    lookups: Collection[str] = (),
) -> Baseline:
    """`answers` are the original's. `lookups` are the inputs that only index a table."""
    surveyed = [samples[index] for index in _spread_evenly(len(samples), _SURVEYED)]
    tensors = [
        *input_kinds(interface, surveyed, lookups)[:_MOST_TENSORS],
        *output_kinds(interface, readings, answers[0])[:_MOST_TENSORS],
    ]
    chosen = _spread_evenly(len(samples), _MOST_SAMPLES)
    summaries = (summarise(tensors, samples[index], answers[index]) for index in chosen)
    # Copies of one sample would put its figures into the baseline.
    calls = list({each.fingerprint: each for each in summaries}.values())
    if len(calls) < FEWEST_SAMPLES:
        return Baseline(len(calls))
    pooled = [_pooled(tensor, index, calls) for index, tensor in enumerate(tensors)]
    return Baseline(len(calls), _worth(calls, pooled), tuple(pooled))


def _spread_evenly(count: int, most: int) -> list[int]:
    return [index * count // min(count, most) for index in range(min(count, most))]


def _worth(calls: Sequence[CallSummary], tensors: Sequence[TensorBaseline]) -> int:
    """How many independent samples there are, judged by how alike neighbours are."""
    shuffled = [calls[index] for index in np.random.RandomState(0).permutation(len(calls))]
    in_order, by_chance = input_novelty(calls, tensors), input_novelty(shuffled, tensors)
    return round(independent(len(calls), min(1, in_order / by_chance) if by_chance else 1))


def _pooled(tensor: TensorBaseline, index: int, calls: Sequence[CallSummary]) -> TensorBaseline:
    summaries = [call.tensors[index] for call in calls]
    names = Counter(name for each in summaries for name in each.figures)
    figures = {
        name: _usual(FIGURES[name.partition(" ")[0]], values_of(calls, index, name))
        for name, count in names.items()
        if count >= FEWEST_SAMPLES
    }
    blanks = sum(each.blank is not None for each in summaries)
    tensor = replace(tensor, figures=figures, is_often_blank=blanks > _OFTEN_BLANK * len(calls))
    decided = [each.classes for each in summaries if each.classes is not None]
    if len(decided) < FEWEST_SAMPLES:
        return tensor
    shares, holders = mean_shares(decided), Counter(n for each in decided for n in each)
    common = [n for n, _ in shares.most_common() if holders[n] >= _BEHIND_EACH][:_MOST_CLASSES]
    others = (share for number, share in shares.items() if number not in common)
    rare_share = max([_BEHIND_EACH / len(decided), *others])
    classes = {number: round(shares[number], 3) for number in common}
    return replace(tensor, classes=classes, rare_share=round(rare_share, 3))


def _usual(figure: Figure, values: Sequence[float]) -> Usual:
    scaled = np.array([figure.scaled(value) for value in values])
    deviation = _WINSORISED * pstdev(winsorised(scaled.tolist()))
    # Each value is moved to a grid, so that none is a sample's own.
    step = 2 ** math.floor(math.log2(deviation / 4)) if deviation else 0

    def stored(value: float) -> float:
        return _digits(figure.unscaled(round(value / step) * step if step else value), 6)

    typical = figure.typical(values)
    typical = _digits(typical, 2) if figure.is_count else stored(figure.scaled(typical))
    centre, strays = figure.scaled(typical), _STRAYS * len(values)
    margin = max(2 * figure.least_shift, 1e-4 * abs(centre), 1e-12)

    def reach(sign: int) -> float | None:
        # Few samples may understate the deviation.
        unit = deviation * (1 + 2 / math.sqrt(len(values)))
        ends = (centre + sign * max(margin, each * unit) for each in _REACHES)
        end = next((each for each in ends if (sign * (scaled - each) > 0).sum() <= strays), None)
        return (
            None
            if end is None
            else _digits(figure.unscaled(min(end, 700) if figure.floor else end), 6)
        )

    edge = _BEHIND_EACH / len(values)
    quantiles = np.quantile(scaled, np.clip(_QUANTILES, edge, 1 - edge))
    # Where most samples share one value, only a cut beside it can show a change.
    beside = (centre + sign * max(margin / 2, deviation) for sign in (-1, 1))
    points = sorted({stored(each) for each in (*quantiles.tolist(), *beside)})
    cuts = tuple((cut, round(float(np.mean(np.less(values, cut))), 3)) for cut in points)
    return Usual(
        typical=typical, deviation=_digits(deviation, 2), cuts=cuts, low=reach(-1), high=reach(1)
    )


def _digits(value: float, count: int) -> float:
    return float(f"{value:.{count}g}")
