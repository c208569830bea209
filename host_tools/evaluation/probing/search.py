"""Finds the range of inputs in which a lossy variant still passes the check."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from host_tools.evaluation.probing.extents import Box, Extent
from host_tools.evaluation.probing.probes import Change, Prober, ProbeSamples, Run
from host_tools.evaluation.probing.stress import (
    SHIFTED,
    STRONGER,
    Random,
    Stress,
    fainter,
    floor_of,
    offset,
    other_size,
    resizable_axes,
    resized,
    stressed,
    stresses_for,
)
from sdk.bundle.guard import CheckedRange
from sdk.guard.checked_range import amplitudes, nonzeros

Boxes = Mapping[str, Box]

# The shares to try of the margin between the samples and the calibrated bounds.
_SHARES = (1, 0.5, 0.25, 0)
# The amplitudes to try, from the samples' median downwards in steps of 3 dB.
_FAINTER = 2 ** (-np.arange(17) / 2)
_STEPS_AT_ONCE = 4
# The factors by which an input is grown and shrunk, the most extreme first.
_GROWTHS = ((4, 2), (1 / 16, 1 / 4, 1 / 2))
_MAX_VALUES, _MIN_COPIES = 2**23, 8
# Each input's amplitude takes a search of its own.
_MAX_SIGNALS = 4
# The share of the samples that a bound may cut off before it is worth avoiding.
_RARE = 0.01
_WIDEST_TABLE = 64


@dataclass(frozen=True)
class VariantTraits:
    """What is known of a variant before it is probed."""

    # The rows in the largest batch of samples that passed, or 0.
    batch: int
    # See the fields of the same names in `Converted`.
    shares_scales: bool = False
    headroom: float | None = None


class RangeResult(Struct, frozen=True):
    ranges: tuple[CheckedRange, ...] = ()
    # If no range passed, this says why.
    fault: str = ""


class _OffsetBounds(NamedTuple):
    """See the fields of the same names in `CheckedRange`."""

    most_floor: float | None = None
    least_ceiling: float | None = None


class _StressResult(NamedTuple):
    # The greatest amplitude of each signal that passed.
    strongest: Mapping[str, float]
    offset_bounds: _OffsetBounds
    # Empty if every stress passed.
    fault: str = ""


def find_range(
    original: Run, *variants: Run, samples: ProbeSamples, traits: VariantTraits, folder: Path
) -> RangeResult:
    search = _Search(Prober(original, variants, samples, folder), traits)
    return search.run_on_synthetic() if samples.criteria.synthetic else search.run()


def fallback_fault(
    original: Run,
    fallback: Run,
    *,
    samples: ProbeSamples,
    ranges: Sequence[CheckedRange],
    folder: Path,
) -> str:
    """Probe the fallback well beyond the range. Return why it failed, or "" if it passed."""
    prober = Prober(original, [fallback], samples, folder)
    far = {x.input: x.seen.towards(x.wide, 8) for x in samples.extents if x.seen and x.wide}
    changes = [(stress.label, change) for stress, change in _stresses(samples.extents, far)]
    by_input = {each.input: each for each in ranges}
    for extent in samples.extents:
        if (checked := by_input[extent.input]).least_amplitude:
            faint = partial(fainter, extent=extent, amplitude=checked.least_amplitude / 2)
            changes.append((f"fainter '{extent.input}'", partial(faint, darker=True)))
    return next(filter(None, (_fault(prober, label, change) for label, change in changes)), "")


class _Search:
    def __init__(self, prober: Prober, traits: VariantTraits) -> None:
        self._prober, self._traits, self._extents = prober, traits, prober.samples.extents
        self._signals = [each for each in self._extents if each.amplitudes is not None]
        self._nonzeros = {each.input: each.nonzeros for each in self._extents if each.nonzeros}

    def run_on_synthetic(self) -> RangeResult:
        """Bound only overflow and batching, since synthetic inputs say nothing of real ones."""
        headroom, ranges = self._traits.headroom or math.inf, []
        # Only real rows can show whether sharing a scale harms them.
        batch = 0 if self._traits.shares_scales else self._traits.batch
        for extent in self._extents:
            seen = extent.seen if extent.wide and headroom < math.inf else None
            box = seen and seen.around_zero(max(1, headroom / 2))
            checked = bounded(extent, box, [(0, None) for _ in extent.sizes])
            ranges.append(self._with_batch(checked, extent, batch))
        return RangeResult(tuple(ranges))

    def run(self) -> RangeResult:
        for boxes in self._boxes():
            result = self._stress(boxes)
            if not result.fault:
                break
        else:
            return RangeResult(fault=result.fault)
        batch, floors = self._faintest(boxes)
        sizes, ranges = self._sizes(), []
        for extent in self._extents:
            checked = bounded(extent, boxes.get(extent.input, extent.seen), sizes[extent.input])
            if extent.amplitudes is not None:
                checked = replace(
                    checked,
                    least_amplitude=_short(floors.get(extent.input, extent.amplitudes.min())),
                    most_amplitude=_short(
                        max(result.strongest[extent.input], 1.25 * extent.amplitudes.max())
                    ),
                    flat=bool((extent.amplitudes == 0).mean() >= _RARE / 2),
                    most_floor=result.offset_bounds.most_floor,
                    least_ceiling=result.offset_bounds.least_ceiling,
                )
            checked = replace(checked, nonzeros=self._nonzeros.get(extent.input))
            ranges.append(self._with_batch(checked, extent, batch))
        return RangeResult(tuple(ranges))

    def _boxes(self) -> Iterator[Boxes]:
        """Yield the bounds to try, the widest first. fp16 is safe far out, until it overflows."""
        pairs = {x.input: (x.seen, x.wide) for x in self._extents if x.seen and x.wide}
        reach = min(self._traits.headroom or 0, 2**12) / 2
        for factor in (reach, math.sqrt(reach)) if reach > 2 else ():
            yield {name: wide.around_zero(factor) for name, (_, wide) in pairs.items()}
        has_margin = any(not np.array_equal(seen, wide) for seen, wide in pairs.values())
        for share in _SHARES if has_margin else (1,):
            yield {name: seen.towards(wide, share) for name, (seen, wide) in pairs.items()}

    def _stress(self, boxes: Boxes) -> _StressResult:
        strongest, bounds = {each.input: 0.0 for each in self._signals}, _OffsetBounds()
        for stress, change in _stresses(self._extents, boxes):
            if fault := _fault(self._prober, stress.label, change):
                # The guard can keep out a shift that fails, without narrowing the boxes.
                narrower = self._bound_offset(boxes) if stress is SHIFTED else None
                if narrower is None:
                    return _StressResult(strongest, bounds, fault)
                bounds = narrower
                continue
            for feeds in self._prober.feeds:
                for each in self._signals:
                    found = amplitudes(feeds[each.input], each.batched).max()
                    strongest[each.input] = max(strongest[each.input], float(found))
        return _StressResult(strongest, bounds)

    def _bound_offset(self, boxes: Boxes) -> _OffsetBounds | None:
        """Find bounds within which a smaller shift passes. This needs exactly one signal input."""
        if len(boxes) > 1 or not self._signals or self._signals[0].columns is not None:
            return None
        (extent,), prober = self._signals, self._prober
        box = boxes[extent.input]
        step = float(np.max(box.high - box.low)) / 255
        ladders = []
        for sign in (1, -1):
            seen, tried = (
                max(floor_of(feeds[extent.input], extent, sign) for feeds in each)
                for each in (prober.samples.feeds, prober.feeds)
            )
            ladders.append([seen + step + share * max(tried - seen, 0) for share in _SHARES])
        bounds = []
        for sign, ladder in zip((1, -1), ladders, strict=True):
            shift = partial(offset, extent=extent, box=box, sign=sign)
            floor = next((x for x in ladder if not prober.fault(partial(shift, floor=x))), None)
            if floor is None:
                return None
            bounds.append(None if floor == ladder[0] else _short(sign * floor))
        return _OffsetBounds(*bounds)

    def _faintest(self, boxes: Boxes) -> tuple[int, dict[str, float]]:
        """Return the largest batch that passes, and each signal's least amplitude."""
        batch, signals = self._traits.batch, self._signals[:_MAX_SIGNALS]
        if batch and boxes and self._traits.shares_scales:
            # A row is at its worst beside the loudest one that the range admits.
            loud = partial(
                stressed, stress=STRONGER, extents=self._extents, boxes=boxes, random=Random(0)
            )
            if not self._prober.fault(dict, beside=loud):
                floors = {each.input: self._least_amplitude(each, loud) for each in signals}
                if all(_share_under(each, floors[each.input]) < _RARE for each in signals):
                    return batch, floors
            batch = 0
        return batch, {each.input: self._least_amplitude(each) for each in signals}

    def _least_amplitude(self, extent: Extent, beside: Change | None = None) -> float:
        assert extent.amplitudes is not None and extent.seen is not None
        # A sound's silence is also its mean, and a picture's black is not.
        is_centred = len(extent.sizes) <= 3 and np.allclose(-extent.seen.low, extent.seen.high, 0.5)
        pivots = (True,) if is_centred else (True, False)

        def passes(amplitude: float) -> bool:
            fade = partial(fainter, extent=extent, amplitude=amplitude)
            probes = (partial(fade, darker=darker) for darker in pivots)
            return not any(self._prober.fault(change, beside=beside) for change in probes)

        ladder = np.median(extent.amplitudes) * _FAINTER
        passing, failing = 0, len(ladder)
        while failing - passing > 1:
            # Step down before bisecting, since on a very faint input both models may agree again.
            has_failed = failing < len(ladder)
            middle = (passing + failing) // 2 if has_failed else passing + _STEPS_AT_ONCE
            passing, failing = (middle, failing) if passes(ladder[middle]) else (passing, middle)
        if failing == len(ladder) and passes(0):
            return 0.0
        # A table's row of similar values is ordinary, and the accuracy check has covered such rows.
        is_table = len(extent.sizes) == 2 and extent.sizes[1][1] <= _WIDEST_TABLE
        ordinary = np.quantile(extent.amplitudes, _RARE / 4) if is_table else math.inf
        return float(min(ladder[passing], ordinary))

    def _sizes(self) -> dict[str, list[tuple[int, int | None]]]:
        bounds = {each.input: list(each.sizes) for each in self._extents}
        for growths in _GROWTHS:
            found = self._prepared_extreme(is_largest=growths[0] > 1)
            for name, by_axis in (
                found or next(filter(None, map(self._resize, growths)), {})
            ).items():
                for axis, size in by_axis.items():
                    least, most = bounds[name][axis]
                    bounds[name][axis] = min(least, size), max(most, size)
        return {name: list(sizes) for name, sizes in bounds.items()}

    def _prepared_extreme(self, is_largest: bool) -> dict[str, dict[int, int]]:
        """Return the largest or smallest size that an app's frame can get, if it passes."""
        sizes = {
            each.input: {
                axis: most if is_largest else least for axis, least, most in each.free_sides
            }
            for each in self._extents
            if each.free_sides
        }
        count = _MIN_COPIES if is_largest else None
        passes = sizes and not self._prober.fault(partial(resized, sizes=sizes), count)
        return sizes if passes else {}

    def _resize(self, growth: float) -> dict[str, dict[int, int]]:
        """Return the resized axes if they pass. A file may leave open a height that is fixed."""
        count = max(_MIN_COPIES, int(len(self._prober.samples.feeds) / max(growth, 1)))
        values = self._prober.samples.input_values
        tried = []
        for some in (slice(None), slice(-1, None)) if values * growth <= _MAX_VALUES else ():
            sizes = {
                each.input: {
                    axis: other_size(each, axis, growth ** (1 / len(axes))) for axis in axes
                }
                for each in self._extents
                if (axes := resizable_axes(each)[some])
            }
            if sizes and sizes not in tried:
                if not self._prober.fault(partial(resized, sizes=sizes), count):
                    self._admit_nonzeros()
                    return sizes
                tried.append(sizes)
        return {}

    def _admit_nonzeros(self) -> None:
        """Widen the allowed counts of nonzero values to include those of the last probe."""
        for each in (each for each in self._extents if each.nonzeros):
            found = [n for x in self._prober.feeds for n in nonzeros(x[each.input], each.batched)]
            found += self._nonzeros[each.input]
            self._nonzeros[each.input] = min(found), max(found)

    def _with_batch(self, checked: CheckedRange, extent: Extent, batch: int) -> CheckedRange:
        if not extent.batched:
            return checked
        is_free = batch and not self._traits.shares_scales
        most = None if is_free else max(batch, extent.sizes[0][1])
        return replace(checked, sizes=((1, most), *checked.sizes[1:]), batched=True)


def _stresses(extents: Sequence[Extent], boxes: Boxes) -> list[tuple[Stress, Change]]:
    change = partial(stressed, extents=extents, boxes=boxes, random=Random(1))
    return [(each, partial(change, stress=each)) for each in stresses_for(extents) if boxes]


def _fault(prober: Prober, label: str, change: Change) -> str:
    fault = prober.fault(change)
    return fault and f"on {label} copies of the samples, {fault}"


def bounded(
    extent: Extent, box: Box | None, sizes: Sequence[tuple[int, int | None]]
) -> CheckedRange:
    checked = CheckedRange(extent.input, tuple(sizes))
    if box is None:
        return checked
    low, high = np.broadcast_arrays(*box)
    if extent.columns is None or np.ptp(low) == np.ptp(high) == 0:
        low, high = low.min(), high.max()
    # One step of int8 further, since an app's own arithmetic may round the other way.
    step = (high - low) / 255
    lows, highs = np.array([low - step, high + step], np.float32).reshape(2, -1).tolist()
    return replace(checked, low=tuple(lows), high=tuple(highs), axis=extent.columns or -1)


def _share_under(extent: Extent, amplitude: float) -> float:
    return 0.0 if extent.amplitudes is None else float((extent.amplitudes < amplitude).mean())


def _short(value: float) -> float:
    return float(f"{value:.4g}")
