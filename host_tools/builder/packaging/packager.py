"""Prepares a variant that has passed for devices, by adding its rechecks, guard and replay."""

import dataclasses
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from host_tools.builder.packaging.guards import NoRangeError, RangeFinder, bounds_anything
from host_tools.builder.packaging.recheck import with_rechecks
from host_tools.builder.search import why_not_search
from host_tools.builder.variant_builder import VariantBuilder
from host_tools.builder.variants import RECIPES, VariantRecipe
from host_tools.converters.base import Converted
from host_tools.evaluation.golden.golden_set import GoldenSet
from sdk.accuracy.noise import Mismatch
from sdk.bundle.guard import CheckedRange, Fallback, Guard
from sdk.bundle.manifest import LeftOut, Variant, Verdict
from sdk.errors import ConversionError, EdgeError
from sdk.limits import KIB
from sdk.runtimes.runner import RunnerConfig

# A model this small is so cheap to send that its exact weights are the fallback.
_SMALL_BYTES = 128 * KIB


class Packager:
    def __init__(
        self,
        builder: VariantBuilder,
        golden: GoldenSet,
        wanted: Sequence[str],
        named: Sequence[str],
    ) -> None:
        """`wanted` are the variants to race, and `named` those that the user insists on."""
        self._builder, self._steps, self._golden = builder, builder.steps, golden
        self._wanted, self._named = wanted, named
        self._finder = RangeFinder(builder.evaluator, builder.original.size)
        self._results: dict[str, Variant | LeftOut] = {}
        self._probed: dict[object, tuple[CheckedRange, ...]] = {}

    def ship(self, recipe: VariantRecipe) -> Variant | LeftOut:
        if recipe.name not in self._results:
            made = self._needless(recipe) or self._builder.make(recipe)
            if isinstance(made, Variant):
                made = self._float_file_failed(recipe) or self._for_devices(made, recipe)
            self._results[recipe.name] = made
        return self._results[recipe.name]

    def fallbacks(self, racing: Sequence[Variant]) -> tuple[Variant, ...]:
        """Return the fallbacks that the guards of `racing` name, other than those that race."""
        guards = (each.guard for each in racing if each.guard)
        names = dict.fromkeys(each.variant for guard in guards for each in guard.fallbacks)
        results = (self._results[name] for name in names if name not in self._wanted)
        return tuple(each for each in results if isinstance(each, Variant))

    def _needless(self, recipe: VariantRecipe) -> LeftOut | None:
        if (
            not recipe.searches_after
            or recipe.name in self._named
            or not self._builder.evaluator.calibrating
        ):
            return None
        reason = why_not_search(self.ship(RECIPES[name]) for name in recipe.searches_after)
        return LeftOut(recipe.name, Verdict.UNAVAILABLE, reason) if reason else None

    def _float_file_failed(self, recipe: VariantRecipe) -> LeftOut | None:
        """Leave out an Arm fp16 variant if the float variant whose file it runs did not pass."""
        floats = self.ship(RECIPES[recipe.fp16_of]) if recipe.fp16_of else None
        if not isinstance(floats, LeftOut):
            return None
        reason = f"it runs the file of {floats.name}, which did not pass"
        return LeftOut(recipe.name, floats.verdict, reason, floats.size)

    def _for_devices(self, variant: Variant, recipe: VariantRecipe) -> Variant | LeftOut:
        file = self._builder.file_of(variant)
        variant = with_rechecks(variant, recipe, file, self._steps)
        others = (each.runtime for each in variant.rechecks if each.verdict == Verdict.PASSED)
        recipes = (recipe, *(dataclasses.replace(recipe, runtime=each) for each in others))
        configs = [self._steps.runner_config(file, each) for each in recipes]
        try:
            if recipe.is_lossy and not self._builder.original.is_ready_made:
                variant = self._guarded(variant, recipe, configs)
        except EdgeError as error:
            verdict = Verdict.INACCURATE if isinstance(error, NoRangeError) else Verdict.FAILED
            return LeftOut(variant.name, verdict, self._steps.reason(error), variant.size)
        try:
            return self._golden.measured(variant, configs)
        except (Mismatch, EdgeError) as cause:
            reason = f"on the golden inputs, {self._steps.reason(str(cause))}"
            return LeftOut(variant.name, Verdict.INACCURATE, reason, variant.size)

    def _guarded(
        self, variant: Variant, recipe: VariantRecipe, configs: Sequence[RunnerConfig]
    ) -> Variant:
        converted = self._builder.convert(recipe)
        ranges = self._ranges(variant, configs, converted)
        notes = self._finder.notes(ranges)
        # Without a guard, an app of the first release would run the file in fp32 under this name.
        if not (recipe.fp16_of or any(map(bounds_anything, ranges))):
            return variant
        chosen = self._with_same_weights(variant, recipe, ranges) or list(self._exact(recipe))
        if not chosen:
            raise ConversionError("it needs a float fallback, and no float variant has passed")
        fallbacks = tuple(Fallback(each.name, each.runtime) for each in chosen)
        guard = Guard(tuple(filter(bounds_anything, ranges)), fallbacks)
        return replace(variant, guard=guard, notes=(*variant.notes, *notes))

    def _ranges(
        self, variant: Variant, configs: Sequence[RunnerConfig], converted: Converted
    ) -> tuple[CheckedRange, ...]:
        """Find the checked ranges. Variants that share a stand-in are probed only once."""
        key = tuple((each.path, each.runtime, each.precision) for each in configs)
        if key not in self._probed:
            accuracy = variant.accuracy
            batch = min(self._builder.evaluator.batches(each, accuracy).rows for each in configs)
            self._probed[key] = self._finder.ranges(
                variant.name, configs, converted, accuracy, batch
            )
        return self._probed[key]

    def _with_same_weights(
        self, variant: Variant, recipe: VariantRecipe, ranges: Sequence[CheckedRange]
    ) -> list[VariantRecipe]:
        """Return the fallback with the variant's own weights, if it passes. It is cheap to send."""
        builder = self._builder
        if builder.convert(recipe).in_float is None or builder.original.size < _SMALL_BYTES:
            return []
        fallback = self.ship(recipe.in_float)
        if not isinstance(fallback, Variant):
            return []
        config = self._steps.runner_config(builder.file_of(fallback), recipe.in_float)
        holds = self._finder.holds_beyond(config, ranges, variant.accuracy)
        return [recipe.in_float] if holds else []

    def _exact(self, recipe: VariantRecipe) -> Iterator[VariantRecipe]:
        """Yield the exact fallbacks.

        Those that race come first, since devices fetch them anyway.
        """
        own, *others = recipe.fallbacks
        names = [own, *(name for name in others if name in self._wanted)]
        for name in sorted(names, key=lambda name: name not in self._wanted):
            if isinstance(self.ship(RECIPES[name]), Variant):
                yield RECIPES[name]
