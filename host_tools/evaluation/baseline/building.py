"""Pools the summaries of the samples into a baseline that gives away none of them."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import pstdev

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.baseline.kinds import input_kinds, output_kinds
from host_tools.evaluation.evaluator import Evaluator
from host_tools.models.original import Original
from sdk.bundle.baseline import Baseline, TensorBaseline, Usual
from sdk.bundle.reading import Reading
from sdk.drift.evidence import independent, input_novelty, values_of
from sdk.drift.figures import FIGURES, CallSummary, Figure, winsorised
from sdk.drift.shifts import FEWEST_SAMPLES, mean_shares
from sdk.drift.summaries import summarise
from sdk.interface import Interface, Tensors

# More samples would add little evidence, and more of the rest would only add bytes.
_MOST_SAMPLES, _SURVEYED = 512, 32
_MOST_TENSORS, _MOST_CLASSES = 4, 32
# Fewer will do if the model must run again, or if more would hold over this many values.
_DEAR_SAMPLES, _MOST_VALUES = 128, 2**27
# No quantile or class is stored that fewer samples than this stand behind.
_BEHIND_EACH = 5
_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
# The deviation of a bell curve, as a multiple of what is left after `winsorised`.
_WINSORISED = 1.21
# The samples' reach is the first of these, in deviations, that only `_STRAYS` of them exceed.
_REACHES, _STRAYS = (4, 6, 9), 0.002
_OFTEN_BLANK = 0.02
# A level must move by this share of the spread around it. Less may be a variant's rounding.
_OF_SPREAD = 0.25
# Values are stored to this many digits, so a relative change below `_ROUNDING` means nothing.
_DIGITS, _ROUNDING = 6, 1e-4


def record_baseline(
    evaluator: Evaluator,
    interface: Interface,
    readings: Sequence[Reading],
    original: Original,
) -> Baseline | None:
    """Return the baseline of a build, or None if it has no samples."""
    if evaluator.samples.synthetic:
        return None
    feeds, answers = evaluator.samples.feeds, evaluator.expected
    if original.draws_noise:
        # These answers had their noise held still, so live ones would not be like them.
        interface = replace(interface, outputs=())
    elif any(spec.name not in answers[0] for spec in interface.plain_outputs):
        # The accuracy check kept the scores before a final selection, which apps never see.
        feeds = feeds.select(_spread_evenly(len(feeds), _DEAR_SAMPLES))
        answers = evaluator.answers(replace(evaluator.reference, outputs=interface.outputs), feeds)
    return build_baseline(interface, feeds, answers, readings, original.structure.lookups)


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
    size = sum(values.size for side in (samples, answers) for values in side[0].values())
    count = np.clip(_MOST_VALUES // max(size, 1), _DEAR_SAMPLES, _MOST_SAMPLES)
    chosen = _spread_evenly(len(samples), int(count))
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
    figures: dict[str, Usual] = {}
    # Spreads come first, because a level is held against the spread of the values around it.
    for name in sorted(names, key=lambda each: not each.startswith("spread")):
        if names[name] >= FEWEST_SAMPLES:
            kind, *column = name.split()
            spread = figures.get(" ".join(["spread", *column]))
            least = _OF_SPREAD * spread.typical if spread and kind in ("level", "column") else 0
            figures[name] = _usual(FIGURES[kind], values_of(calls, index, name), least)
    blanks = sum(each.blank is not None for each in summaries)
    tensor = replace(tensor, figures=figures, is_often_blank=blanks > _OFTEN_BLANK * len(calls))
    decided = [each.classes for each in summaries if each.classes is not None]
    if len(decided) < FEWEST_SAMPLES:
        return tensor
    shares, holders = mean_shares(decided), Counter(n for each in decided for n in each)
    common = [n for n, _ in shares.most_common() if holders[n] >= _BEHIND_EACH][:_MOST_CLASSES]
    others = (share for number, share in shares.items() if number not in common)
    rare_share = max([_BEHIND_EACH / len(decided), *others])
    classes = tuple((number, round(shares[number], 3)) for number in sorted(common))
    return replace(tensor, classes=classes, rare_share=round(rare_share, 3))


def _usual(figure: Figure, values: Sequence[float], least: float) -> Usual:
    """A shift that is smaller than `least` does not matter."""
    scaled = np.array([figure.scaled(value) for value in values])
    deviation = _WINSORISED * pstdev(winsorised(scaled.tolist()))
    if not deviation and (scaled != np.median(scaled)).sum() >= _BEHIND_EACH:
        deviation = float(scaled.std())  # Such as a flag that is seldom set.
    # Each value is moved to a grid, so that none is a sample's own.
    step = 2 ** math.floor(math.log2(deviation / 4)) if deviation else 0

    def stored(value: float) -> float:
        return _digits(figure.unscaled(round(value / step) * step if step else value), _DIGITS)

    typical = figure.typical(values)
    typical = _digits(typical, 2) if figure.is_count else stored(figure.scaled(typical))
    centre = figure.scaled(typical)
    least = max(least, figure.least_shift, _ROUNDING * abs(centre), _ROUNDING**2)
    # A count varies much from frame to frame, and yet half as many on average matters.
    least_shift = least if figure.is_count else max(least, deviation)

    def reach(sign: int) -> float | None:
        unit = deviation * (1 + 2 / math.sqrt(len(values)))  # Few samples may understate it.
        for distance in (max(2 * least, each * unit) for each in _REACHES):
            if (sign * (scaled - centre) > distance).sum() <= _STRAYS * len(values):
                return _digits(figure.unscaled(centre + sign * distance), _DIGITS)
        return None

    edge = _BEHIND_EACH / len(values)
    quantiles = np.quantile(scaled, np.clip(_QUANTILES, edge, 1 - edge)).tolist()
    points = set(map(stored, quantiles))
    # Where most samples share one value, only a cut beside it can show a change.
    points |= {_digits(figure.unscaled(centre + x), _DIGITS) for x in (-least_shift, least_shift)}
    return Usual(
        typical=typical,
        deviation=_digits(deviation, 2),
        least_shift=_digits(least_shift, 2),
        cuts=tuple((x, round(float(np.mean(np.less(values, x))), 3)) for x in sorted(points)),
        low=reach(-1),
        high=reach(1),
    )


def _digits(value: float, count: int) -> float:
    return float(f"{value:.{count}g}")
