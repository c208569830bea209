"""int8 with the fewest layers in float, for a model that full int8 makes too inaccurate."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from host_tools.converters.base import Converted, NotApplicableError, Source
from host_tools.converters.int8_common import (
    SEVEN_BIT_NOTE,
    load_float_model,
    needs_seven_bit_weights,
    require_samples,
)
from host_tools.converters.int8_dynamic import DynamicInt8, suits_dynamic
from host_tools.converters.int8_static import StaticInt8
from host_tools.converters.mixed_ranking import Layer, rank_layers
from host_tools.converters.mixed_score import Score, Scorer

# Taking back a layer with less of the work than this is not worth a trial.
_WORTH_A_TRIAL = 0.02
_NAMES_SHOWN = 4


def to_mixed(source: Source) -> Converted:
    """Half of the calibration samples fit the candidates, and the other half score them."""
    require_samples(source)
    rehearsal = source.rehearsal
    assert rehearsal is not None
    if len(source.calibration) < 2:
        raise NotApplicableError("it needs two calibration samples or more; give 8 samples or more")
    model, seven_bits = load_float_model(source.path), needs_seven_bit_weights(source.target)
    kind = DynamicInt8 if suits_dynamic(model) else partial(StaticInt8, balance=True)
    source.progress("onnx-mixed: calibrating")
    plan = kind(model, source.calibration[::2], seven_bits, source.folder)
    scorer = Scorer(rehearsal, source.calibration, slice(1, None, 2))
    search = _Search(plan, scorer, rehearsal.trials, source)
    notes = search.run()
    finalist = plan.write(source.folder / "model.onnx", search.in_float)
    extra = (SEVEN_BIT_NOTE,) if seven_bits else ()
    return replace(finalist, notes=(*notes, *finalist.notes, *extra))


class _Search:
    def __init__(
        self, plan: StaticInt8 | DynamicInt8, scorer: Scorer, trials: int, source: Source
    ) -> None:
        self._plan, self._scorer, self._source = plan, scorer, source
        self._trials, self._used = trials, 0
        # The finalist's float layers.
        self.in_float: list[str] = []

    def run(self) -> list[str]:
        """Leaves the plan and `in_float` at the finalist, and returns notes about that."""
        score, notes = self._try((), "full int8"), []
        if isinstance(self._plan, StaticInt8):
            score, calibrator = self._choose_calibrator(self._plan, score)
            notes.append(f"static int8, with {calibrator} ranges")
        if not score.passes and len(self._plan.layers) > 1:
            layers = rank_layers(self._plan, self._scorer, self._source)
            count, passes = self._fewest_that_pass(layers)
            floats = self._take_back(layers[:count]) if passes else layers[:count]
            self.in_float, score = [layer.name for layer in floats], replace(score, passes=passes)
            notes.append(_describe(floats, len(layers)))
        if not score.passes:
            more = "; raise --trials" if self._used == self._trials else ""
            notes.append(f"none of {self._used} trials left a margin on calibration samples{more}")
        return notes

    def _try(self, in_float: Collection[str], label: str) -> Score:
        self._used += 1
        self._source.progress(f"onnx-mixed: trial {self._used} of at most {self._trials}, {label}")
        return self._scorer.score(self._plan.write(self._source.folder / "trial.onnx", in_float))

    def _choose_calibrator(self, plan: StaticInt8, first: Score) -> tuple[Score, str]:
        """They are equally fast, so the most accurate wins even if an earlier one passed."""
        tried = [(first, "min-max", plan.ranges)]
        # Ranking needs trials more than calibrators do.
        if spare := (self._trials - self._used + 1) // 3:
            for name, ranges in itertools.islice(plan.other_calibrations().items(), spare):
                plan.ranges = ranges
                tried.append((self._try((), f"{name} ranges"), name, ranges))
        score, name, plan.ranges = min(tried, key=lambda trial: trial[0].error)
        return score, name

    def _fewest_that_pass(self, layers: Sequence[Layer]) -> tuple[int, bool]:
        """How many of the worst layers must be float, by bisection, and whether that passed."""
        failing, passing = 0, len(layers)
        while passing - failing > 1 and self._used < self._trials:
            # Most models need few, so lean that way until one has passed.
            count = failing + max(1, (passing - failing) // (2 if passing < len(layers) else 4))
            names = [layer.name for layer in layers[:count]]
            if self._try(names, f"{count} of {len(layers)} layers in float").passes:
                passing = count
            else:
                failing = count
        if passing < len(layers):
            return passing, True
        return (failing + passing) // 2, False

    def _take_back(self, floats: Sequence[Layer]) -> Sequence[Layer]:
        """The ranking is a guess, so see whether its costliest picks can be int8 after all."""
        for layer in sorted(floats[:-1], key=lambda layer: -layer.cost):
            if self._used == self._trials or layer.cost < _WORTH_A_TRIAL:
                break
            rest = [other for other in floats if other is not layer]
            if self._try([other.name for other in rest], f"{len(rest)} layers in float").passes:
                floats = rest
        return floats


def _describe(floats: Sequence[Layer], total: int) -> str:
    names = ", ".join(layer.name for layer in floats[:_NAMES_SHOWN])
    more = f" and {len(floats) - _NAMES_SHOWN} more" if len(floats) > _NAMES_SHOWN else ""
    share = sum(layer.work for layer in floats)
    return (
        f"{len(floats)} of {total} layers, with {share:.0%} of the work, stay in float: "
        f"{names}{more}"
    )
