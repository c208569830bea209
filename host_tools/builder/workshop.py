"""Makes and judges the variants of one model. One that fails never stops the others."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec

from host_tools.builder.cache import Cache
from host_tools.builder.golden import GoldenSet
from host_tools.builder.judge import Judge
from host_tools.builder.options import BuildOptions, PathLike
from host_tools.builder.original import Original
from host_tools.builder.recheck import with_rechecks
from host_tools.builder.rescue import UNSTEERED_NOTE, plan_rehearsal, why_not_search
from host_tools.builder.shelf import Stored
from host_tools.builder.steps import Steps, launch_on_host
from host_tools.builder.variants import RECIPES, Recipe
from host_tools.builder.worker import Worker
from host_tools.converters.base import Converted, NotApplicableError, Source
from host_tools.targets import find_target
from sdk.accuracy.noise import Mismatch
from sdk.bundle.manifest import Accuracy, LeftOut, Variant
from sdk.children import report_progress
from sdk.errors import EdgeError, InputError, UnavailableError

_EXAMPLES = 4
_FINEST_FIRST = ("fp32", "fp16", "bf16", "int8")
NOISE_PROVES_NOTHING = "only real inputs can prove int8; add --samples"


class Workshop:
    def __init__(
        self,
        original: Original,
        options: BuildOptions,
        judge: Judge,
        worker: Worker,
        folder: Path,
        cache: Cache | None = None,
    ) -> None:
        self._original, self._options, self._judge = original, options, judge
        self._worker, self._folder = worker, folder
        self._cache = cache or Cache(worker.progress)
        self._target = find_target(options.target)
        self._steps = Steps(original, self._target, judge, worker, folder, self._cache)
        self.shelf = self._steps.shelf
        self._built: dict[str, Converted] = {}
        self._failures: dict[str, EdgeError] = {}
        self._results: dict[str, Variant | LeftOut] = {}
        if original.runtime == "litert":
            self._built[own_variant(original)] = Converted(original.path)

    def make(self, name: str) -> Variant | LeftOut:
        """The variant, judged. It is made once."""
        if name not in self._results:
            self._results[name] = self._needless(RECIPES[name]) or self._make(name)
        return self._results[name]

    def for_devices(self, variant: Variant, golden: GoldenSet) -> Variant | LeftOut:
        """With the verdicts of the other runtimes that may race it, and its golden figures."""
        converted = self._built[variant.name]
        file = dataclasses.replace(converted, path=self.shelf / variant.file.sha256)
        variant = with_rechecks(variant, file, self._steps, self._judge)
        recipe = RECIPES[variant.name]
        others = (each.runtime for each in variant.rechecks if each.verdict == "passed")
        launches = [
            self._steps.launch(
                converted.stand_in or file, dataclasses.replace(recipe, runtime=each)
            )
            for each in (recipe.runtime, *others)
        ]
        try:
            return golden.measured(variant, launches)
        except (Mismatch, EdgeError) as cause:
            reason = f"on the golden inputs, {self._steps.reason(str(cause))}"
            return LeftOut(variant.name, "inaccurate", reason, variant.size)

    def _needless(self, recipe: Recipe) -> LeftOut | None:
        is_named = recipe.name in self._options.variants
        if not recipe.rescues or is_named or not self._judge.calibration:
            return None
        reason = why_not_search(map(self.make, recipe.rescues))
        return LeftOut(recipe.name, "unavailable", reason) if reason else None

    def _make(self, name: str) -> Variant | LeftOut:
        recipe, named = RECIPES[name], name in self._options.variants
        is_coarse = recipe.precision in ("int8", "bf16") and self._original.precision != "int8"
        is_unprovable = is_coarse and self._judge.samples.synthetic
        unproven = NOISE_PROVES_NOTHING.replace("int8", recipe.precision)
        if is_unprovable and not (named or recipe.needs_samples):
            return LeftOut(name, "unproven", unproven)
        try:
            converted = self.convert(recipe)
            stored = self._steps.store(converted, recipe)
            shipped = dataclasses.replace(converted, path=self.shelf / stored.file.sha256)
            answers = self._steps.run(converted.stand_in or shipped, recipe, f"Checking {name}")
        except EdgeError as error:
            if isinstance(error, InputError) and name in self._options.variant_files:
                raise
            is_absent = isinstance(error, NotApplicableError | UnavailableError)
            return LeftOut(
                name, "unavailable" if is_absent else "failed", self._steps.reason(error)
            )
        accuracy = self._judge.verdict(answers)
        if is_unprovable and accuracy.verdict != "inaccurate":
            accuracy = msgspec.structs.replace(
                accuracy, verdict="unproven", samples_needed=None, reason=unproven
            )
        if accuracy.verdict == "passed" or (accuracy.verdict == "unproven" and named):
            return self._variant(recipe, converted, stored, accuracy)
        return LeftOut(name, accuracy.verdict, accuracy.reason or "", stored.size, accuracy)

    def _variant(
        self,
        recipe: Recipe,
        converted: Converted,
        stored: Stored,
        accuracy: Accuracy,
    ) -> Variant:
        return Variant(
            name=recipe.name,
            precision=max(recipe.precision, self._original.precision, key=_FINEST_FIRST.index),
            file=stored.file,
            accuracy=accuracy,
            golden_snr_db=accuracy.snr_db,
            weights=stored.weights,
            opset=stored.opset,
            ir_version=stored.ir_version,
            input_bindings=converted.input_bindings,
            output_bindings=converted.output_bindings,
            mapped_operators=converted.mapped_operators,
            notes=converted.notes,
        )

    def convert(self, recipe: Recipe) -> Converted:
        """The variant's file, not yet judged. It is made once, and so is its failure."""
        if recipe.name in self._failures:
            raise self._failures[recipe.name]
        if recipe.name not in self._built:
            try:
                self._built[recipe.name] = self._convert_anew(recipe)
            except EdgeError as error:
                self._failures[recipe.name] = error
                raise
        return self._built[recipe.name]

    def _convert_anew(self, recipe: Recipe) -> Converted:
        original = self._original
        is_ready_made = original.runtime == "litert"
        if is_ready_made and recipe.name != "edgetpu-int8":
            raise NotApplicableError(f"the model is a ready-made {own_variant(original)} file")
        if recipe.precision == "bf16" and original.precision == "int8":
            raise NotApplicableError("the model is quantized already")
        file = self._options.variant_files.get(recipe.name)
        if recipe.needs_samples and not (is_ready_made or file or self._judge.calibration):
            fix = "add --samples" if self._judge.samples.synthetic else "give more than one sample"
            raise NotApplicableError(f"it is calibrated on real inputs; {fix}")
        if recipe.built_from:
            # The user's own file may come with the one that it was made from.
            with contextlib.suppress(*([EdgeError] if file else [])):
                self.convert(RECIPES[recipe.built_from])
        base = Converted(original.path) if is_ready_made else self._steps.simplified
        if recipe.is_onnx:
            base = self._steps.fitted
        if recipe.converter is None:
            return base
        rehearsal = None
        if recipe.rescues:
            launch = launch_on_host(original, base, recipe.runtime, self._target)
            rehearsal = plan_rehearsal(launch, self._judge, self._options)
        source = Source(
            path=base.path,
            inputs=original.inputs,
            outputs=original.outputs if is_ready_made else self._steps.outputs_of(base.path),
            calibration=self._judge.calibration,
            examples=(self._judge.calibration or self._judge.samples.feeds)[:_EXAMPLES],
            target=self._target,
            folder=Path(tempfile.mkdtemp(dir=self._folder)),
            built={name: each for name, each in self._built.items() if name == recipe.built_from},
            progress=report_progress,
            rehearsal=rehearsal,
        )
        converted = self._run_converter(recipe, source, file)
        if rehearsal and callable(self._options.metric):
            return dataclasses.replace(converted, notes=(*converted.notes, UNSTEERED_NOTE))
        return converted

    def _run_converter(self, recipe: Recipe, source: Source, file: PathLike | None) -> Converted:
        call = (recipe.converter, source) if file is None else (recipe.adopter, source, Path(file))

        def convert() -> Converted | str:
            try:
                converted: Converted = self._worker.call(_call_converter, *call)
            except NotApplicableError as error:
                if not recipe.is_onnx:  # It may lack a tool, which is there next time.
                    raise
                return self._steps.reason(error)
            return converted

        result = self._cache.step(
            convert,
            Converted | str,
            given=_content_of(recipe, source),
            into=source.folder,
            title=f"Building {recipe.name}",
        )
        if isinstance(result, str):
            raise NotApplicableError(result)
        return result


def own_variant(original: Original) -> str:
    """The variant that a ready-made TFLite file is."""
    return "tflite-int8" if original.precision == "int8" else "tflite-fp32"


def _content_of(recipe: Recipe, source: Source) -> object:
    """All that decides a converter's result, or None if code that is not ours has a say."""
    rehearsal = source.rehearsal
    if recipe.uses_outside_tool or (rehearsal and rehearsal.criteria.metric):
        return None
    if rehearsal:
        launch = msgspec.structs.replace(rehearsal.launch, path="")
        rehearsal = dataclasses.replace(rehearsal, launch=launch)
    given = vars(source) | {"folder": None, "progress": None, "rehearsal": rehearsal}
    return "convert", recipe.converter, given


def _call_converter(name: str, *arguments: Any) -> Any:
    try:
        converter = resolve_name(name)
    except ImportError as cause:
        raise UnavailableError(f"its converter cannot be loaded: {cause}") from cause
    return converter(*arguments)
