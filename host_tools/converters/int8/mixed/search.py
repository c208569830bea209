"""Finds the int8 model with the fewest float layers, for a model that full int8 harms too much."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

import onnx_ir as ir

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.int8.dynamic import DynamicInt8, suits_dynamic
from host_tools.converters.int8.mixed.ranking import RankedLayer, rank_layers
from host_tools.converters.int8.mixed.score import Score, Scorer
from host_tools.converters.int8.preparing import (
    SEVEN_BIT_NOTE,
    load_float_model,
    needs_seven_bit_weights,
    require_samples,
)
from host_tools.converters.int8.static import StaticInt8
from sdk.bundle.tensor_file import TensorFile

# How much of the unevenness of channels moves into the weights. The best differs among models.
_BALANCES = (0.5, 0.75)
# Returning a layer with less of the work than this to int8 is not worth a trial.
_WORTH_A_TRIAL = 0.02
_NAMES_SHOWN = 4


def to_mixed(source: ConverterInput) -> Converted:
    """Run the search. Half of the calibration samples fit candidates, and half score them."""
    require_samples(source)
    assert source.search_plan is not None
    if len(source.search_plan.expected) < 2:
        raise NotApplicableError("it needs two calibration samples; give at least 8 samples")
    return _Search(source).run()


class _Search:
    _plan: StaticInt8 | DynamicInt8

    def __init__(self, source: ConverterInput) -> None:
        assert source.search_plan is not None
        self._source, self._seven_bits = source, needs_seven_bit_weights(source.target)
        real = len(source.search_plan.expected)
        fitting = chain(source.calibration[:real:2], source.calibration[real:])
        self._fitting = TensorFile.write(source.folder / "fitting", fitting)
        self._scorer = Scorer(source.search_plan, source.calibration, slice(1, real, 2))
        self._trials, self._used = source.search_plan.trials, 0

    def run(self) -> Converted:
        model, folder = load_float_model(self._source.path), self._source.folder
        self._source.progress("onnx-mixed: calibrating")
        if suits_dynamic(model):
            self._plan = DynamicInt8(model, self._fitting, self._seven_bits, folder)
            passes, notes = self._try((), "full int8").passes, ["dynamic int8"]
        else:
            passes, note = self._calibrate(model)
            notes = [note]
        floats: Sequence[RankedLayer] = ()
        if not passes and len(self._plan.layers) > 1:
            layers = rank_layers(self._plan, self._scorer, self._source)
            count, passes = self._fewest_that_pass(layers)
            floats = self._return_to_int8(layers[:count]) if passes else layers[:count]
            notes.append(_describe(floats, len(layers)))
        if not passes:
            more = "; raise --trials" if self._used == self._trials else ""
            notes.append(f"none of {self._used} trials left a margin on calibration samples{more}")
        finalist = self._plan.finish(folder, [layer.name for layer in floats])
        notes += [*finalist.notes, *(SEVEN_BIT_NOTE,) * self._seven_bits]
        return replace(finalist, notes=tuple(notes))

    def _try(self, in_float: Collection[str], label: str) -> Score:
        self._used += 1
        self._source.progress(f"onnx-mixed: trial {self._used} of at most {self._trials}, {label}")
        return self._scorer.score(self._plan.write(self._source.folder / "trial.onnx", in_float))

    def _calibrate(self, model: ir.Model) -> tuple[bool, str]:
        """Settle on the best plan with every layer in int8. They are all equally fast."""
        tried: list[tuple[Score, StaticInt8, str]] = []

        def is_settled_by(plan: StaticInt8, calibrator: str) -> bool:
            label = f"channels {plan.balance:.0%} evened out, {calibrator} ranges"
            self._plan = plan
            tried.append((self._try((), label), plan, label))
            tried.sort(key=lambda trial: (not trial[0].passes, trial[0].error))
            # Save most of the trials for choosing the float layers.
            return tried[0][0].passes or self._used >= self._trials // 3

        for balance in _BALANCES:
            arguments = (self._fitting, self._seven_bits, self._source.folder, balance)
            if is_settled_by(StaticInt8(model.clone(), *arguments), "min-max"):
                break
        else:
            for calibrator, plan in tried[0][1].other_calibrations().items():
                if is_settled_by(plan, calibrator):
                    break
        score, self._plan, label = tried[0]
        return score.passes, f"static int8, {label}"

    def _fewest_that_pass(self, layers: Sequence[RankedLayer]) -> tuple[int, bool]:
        """Bisect for how many of the worst layers must be float.

        Also return whether that passed.
        """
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

    def _return_to_int8(self, floats: Sequence[RankedLayer]) -> Sequence[RankedLayer]:
        """Try the costliest float layers in int8 again, since the ranking is only a guess."""
        for layer in sorted(floats[:-1], key=lambda layer: -layer.cost):
            if self._used == self._trials or layer.cost < _WORTH_A_TRIAL:
                break
            rest = [other for other in floats if other is not layer]
            if self._try([other.name for other in rest], f"{len(rest)} layers in float").passes:
                floats = rest
        return floats


def _describe(floats: Sequence[RankedLayer], total: int) -> str:
    names = ", ".join(layer.name for layer in floats[:_NAMES_SHOWN])
    more = f" and {len(floats) - _NAMES_SHOWN} more" if len(floats) > _NAMES_SHOWN else ""
    share = sum(layer.work for layer in floats)
    return (
        f"{len(floats)} of {total} layers, with {share:.0%} of the work, stay in float: "
        f"{names}{more}"
    )
