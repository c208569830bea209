"""Makes and checks the variants of one model. A variant that fails never stops the others."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec

from host_tools.base.paths import PathLike
from host_tools.base.worker import BuildWorker
from host_tools.builder.options import BuildOptions
from host_tools.builder.search import UNSTEERED_NOTE, plan_search
from host_tools.builder.steps import BuildSteps
from host_tools.builder.stored_file import StoredFile
from host_tools.builder.variants import EMULATED_FP16, RECIPES, VariantRecipe
from host_tools.cache.steps import Cache
from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.evaluation.evaluator import Evaluator
from host_tools.models.original import Original, host_runner_config
from sdk.base.process import report_progress
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import Accuracy, LeftOut, Variant, Verdict
from sdk.errors import EdgeError, InputError, UnavailableError
from sdk.hardware.targets import Target
from sdk.runtimes.model_formats import ONNX

_EXAMPLES = 4
_FINEST_FIRST = ("fp32", "fp16", "bf16", "int8")
NOISE_PROVES_NOTHING = "only real inputs can prove int8; add --samples"


class VariantBuilder:
    def __init__(
        self,
        original: Original,
        options: BuildOptions,
        target: Target,
        evaluator: Evaluator,
        worker: BuildWorker,
        folder: Path,
        cache: Cache | None = None,
    ) -> None:
        self.original, self._options, self.evaluator = original, options, evaluator
        self._worker, self._folder = worker, folder
        self._cache = cache or Cache(worker.progress)
        self._target, self._files = target, options.get("variant_files", {})
        self.steps = BuildSteps(original, self._target, evaluator, worker, folder, self._cache)
        self._built: dict[str, Converted] = {}
        self._failures: dict[str, EdgeError] = {}
        if original.is_ready_made:
            self._built[own_variant(original)] = Converted(original.path)

    def file_of(self, variant: Variant) -> Converted:
        """Return the file that the host runs to get a built variant's answers."""
        return self._runnable(self._built[variant.name], variant.file)

    def _runnable(self, converted: Converted, stored: Blob) -> Converted:
        as_stored = dataclasses.replace(converted, path=self.steps.blobs.path(stored))
        return converted.stand_in or as_stored

    def make(self, recipe: VariantRecipe) -> Variant | LeftOut:
        """Convert a variant, and check its accuracy on the samples."""
        name, named = recipe.name, recipe.name in self._options.get("variants", ())
        if self.original.draws_noise and name != "onnx-fp32":
            reason = "a model that draws noise ships only as onnx-fp32"
            return LeftOut(name, Verdict.UNAVAILABLE, reason)
        is_coarse = recipe.precision in ("int8", "bf16") and self.original.precision != "int8"
        is_unprovable = is_coarse and self.evaluator.samples.synthetic
        unproven = NOISE_PROVES_NOTHING.replace("int8", recipe.precision)
        if is_unprovable and not (named or recipe.needs_samples):
            return LeftOut(name, Verdict.UNPROVEN, unproven)
        try:
            converted = self.convert(recipe)
            stored = self.steps.store(converted, recipe)
            file = self._runnable(converted, stored.file)
            accuracy = self.steps.check(file, recipe, f"Checking {name}")
        except EdgeError as error:
            if isinstance(error, InputError) and name in self._files:
                raise
            is_absent = isinstance(error, NotApplicableError | UnavailableError)
            verdict = Verdict.UNAVAILABLE if is_absent else Verdict.FAILED
            return LeftOut(name, verdict, self.steps.reason(error))
        if is_unprovable and accuracy.verdict != Verdict.INACCURATE:
            accuracy = msgspec.structs.replace(
                accuracy, verdict=Verdict.UNPROVEN, samples_needed=None, reason=unproven
            )
        if accuracy.verdict == Verdict.PASSED or (accuracy.verdict == Verdict.UNPROVEN and named):
            return self._variant(recipe, converted, stored, accuracy)
        return LeftOut(name, accuracy.verdict, accuracy.reason or "", stored.size, accuracy)

    def _variant(
        self,
        recipe: VariantRecipe,
        converted: Converted,
        stored: StoredFile,
        accuracy: Accuracy,
    ) -> Variant:
        return Variant(
            name=recipe.name,
            precision=max(recipe.precision, self.original.precision, key=_FINEST_FIRST.index),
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

    def convert(self, recipe: VariantRecipe) -> Converted:
        """Return the variant's unchecked file. The result, or the failure, is remembered."""
        if recipe.name in self._failures:
            raise self._failures[recipe.name]
        if recipe.name not in self._built:
            try:
                self._built[recipe.name] = self._convert_anew(recipe)
            except EdgeError as error:
                self._failures[recipe.name] = error
                raise
        return self._built[recipe.name]

    def _convert_anew(self, recipe: VariantRecipe) -> Converted:
        original = self.original
        is_ready_made = original.is_ready_made
        if is_ready_made and recipe.name != "edgetpu-int8":
            raise NotApplicableError(f"the model is a ready-made {own_variant(original)} file")
        if recipe.precision == "bf16" and original.precision == "int8":
            raise NotApplicableError("the model is quantized already")
        file = self._files.get(recipe.name)
        has_samples = (
            self.evaluator.calibrating
            if recipe.calibrates
            else not self.evaluator.samples.synthetic
        )
        if recipe.needs_samples and not (is_ready_made or file or has_samples):
            fix = (
                "add --samples" if self.evaluator.samples.synthetic else "give more than one sample"
            )
            raise NotApplicableError(f"it {recipe.use_of_samples}; {fix}")
        if recipe.fp16_of:
            return self._with_emulation(RECIPES[recipe.fp16_of])
        if recipe.in_float_of:
            in_float = self._built[recipe.in_float_of].in_float
            assert in_float is not None
            return in_float
        if recipe.built_from:
            # The user's own file may come with the one that it was made from.
            with contextlib.suppress(*([EdgeError] if file else [])):
                self.convert(RECIPES[recipe.built_from])
        base = Converted(original.path) if is_ready_made else self.steps.simplified
        if recipe.format == ONNX:
            base = self.steps.fitted
        if recipe.converter is None:
            return base
        search_plan = None
        if recipe.searches_after:
            config = host_runner_config(original, base, recipe.runtime, self._target)
            search_plan = plan_search(config, self.evaluator, self._options)
        source = ConverterInput(
            path=base.path,
            inputs=original.inputs,
            outputs=original.outputs if is_ready_made else self.steps.outputs_of(base.path),
            calibration=self.evaluator.calibration,
            examples=(self.evaluator.calibration or self.evaluator.samples.feeds)[:_EXAMPLES],
            target=self._target,
            folder=Path(tempfile.mkdtemp(dir=self._folder)),
            built={name: each for name, each in self._built.items() if name == recipe.built_from},
            progress=report_progress,
            search_plan=search_plan,
        )
        converted = self._run_converter(recipe, source, file)
        if search_plan and callable(self._options.get("metric")):
            return dataclasses.replace(converted, notes=(*converted.notes, UNSTEERED_NOTE))
        return converted

    def _with_emulation(self, float_recipe: VariantRecipe) -> Converted:
        """Reuse the float variant's file, so that it is sent once, with a stand-in that rounds."""
        if not set(self.original.outputs) <= set(self.original.judged):
            raise NotApplicableError("it would run the final ArgMax, TopK or NMS in fp16 too")
        floats = self.convert(float_recipe)
        return dataclasses.replace(floats, stand_in=self.convert(EMULATED_FP16), notes=())

    def _run_converter(
        self, recipe: VariantRecipe, source: ConverterInput, file: PathLike | None
    ) -> Converted:
        call = (recipe.converter, source) if file is None else (recipe.adopter, source, Path(file))

        def convert() -> Converted | str:
            try:
                converted: Converted = self._worker.call(_call_converter, *call)
            except NotApplicableError as error:
                # A missing tool may be installed later, so do not cache that.
                if recipe.format != ONNX:
                    raise
                return self.steps.reason(error)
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
    """Return the name of the variant that a ready-made file is."""
    return f"{original.format.name}-{'int8' if original.precision == 'int8' else 'fp32'}"


def _content_of(recipe: VariantRecipe, source: ConverterInput) -> object:
    """Return the cache key of a conversion, or None if outside code affects its result."""
    search_plan = source.search_plan
    if recipe.uses_outside_tool or (search_plan and search_plan.criteria.metric):
        return None
    if search_plan:
        config = msgspec.structs.replace(search_plan.runner_config, path="")
        search_plan = dataclasses.replace(search_plan, runner_config=config)
    given = vars(source) | {"folder": None, "progress": None, "search_plan": search_plan}
    return "convert", recipe.converter, given


def _call_converter(name: str, *arguments: Any) -> Any:
    try:
        converter = resolve_name(name)
    except ImportError as cause:
        raise UnavailableError(f"its converter cannot be loaded: {cause}") from cause
    return converter(*arguments)
