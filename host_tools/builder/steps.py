"""The steps that all variants share: simplify, fit to the target, store, and run."""

import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from host_tools.base.worker import BuildWorker
from host_tools.builder.stored_file import StoredFile
from host_tools.builder.variants import RECIPES, VariantRecipe
from host_tools.cache.steps import Cache
from host_tools.converters.base import Converted, NotApplicableError
from host_tools.evaluation.evaluator import Evaluator
from host_tools.graph.checking.same_answers import BUILD_STEP_DB, require_same_answers
from host_tools.models.original import Original, host_runner_config
from sdk.accuracy.noise import Mismatch
from sdk.base.text import one_line
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import Accuracy
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import ConversionError, EdgeError
from sdk.hardware.targets import Target, find_target
from sdk.interface import TensorSpec
from sdk.runtimes.model_formats import ONNX
from sdk.runtimes.paired_files import weights_line
from sdk.runtimes.runner import RunnerConfig

_STEPS = "host_tools.builder.onnx_steps"


def store_unchanged(converted: Converted, blobs: BlobDirectory) -> StoredFile:
    """Copy a variant's files into `blobs`. If there are two, the first names the second."""
    if converted.weights is None:
        return StoredFile(blobs.stage(converted.path, copy=True))
    weights = blobs.stage(converted.weights, copy=True)
    draft = blobs.folder / "draft"
    draft.write_bytes(converted.path.read_bytes() + weights_line(weights.sha256))
    return StoredFile(blobs.stage(draft), weights)


class BuildSteps:
    def __init__(
        self,
        original: Original,
        target: Target,
        evaluator: Evaluator,
        worker: BuildWorker,
        folder: Path,
        cache: Cache,
    ) -> None:
        self.blobs = BlobDirectory(folder / "blobs")
        self.blobs.folder.mkdir()
        self._original, self._target, self._evaluator = original, target, evaluator
        self._worker, self._folder, self._cache = worker, folder, cache
        self._answers: dict[tuple[Path, str, str], TensorFile] = {}

    @cached_property
    def simplified(self) -> Converted:
        source, path = self._original.path, self._folder / "simple.onnx"
        try:
            simple = self._cache.step(
                lambda: Converted(path, notes=self._step("simplify_file", source, path)),
                Converted,
                given=("simplify", source),
                into=self._folder,
                title="Simplifying the graph",
                # A note may tell of an optimizer that ran out of time or memory.
                cacheable=lambda made: not made.notes,
            )
            self._require_same_answers(path)
        except EdgeError as error:
            note = f"the graph is not simplified: {self.reason(error)}"
            return Converted(source, notes=(note,))
        return Converted(path, notes=tuple(map(self.reason, simple.notes)))

    @cached_property
    def fitted(self) -> Converted:
        """The simplified graph, within the target's opset and IR version."""
        base = self.simplified
        path, notes = self._cache.step(
            lambda: self._step("fit_to_target", base.path, self._target, self._folder / "fit.onnx"),
            tuple[Path | None, tuple[str, ...]],
            given=("fit", base.path, self._target),
            into=self._folder,
        )
        path = path or base.path
        if notes:
            try:
                self._require_same_answers(path)
            except EdgeError as error:
                opset = self._target.max_opset
                raise NotApplicableError(
                    f"{notes[0]} for the target, and then fails ({self.reason(error)}); "
                    f"export the model with opset {opset}"
                ) from error
        return Converted(path, notes=(*base.notes, *notes))

    def _require_same_answers(self, path: Path) -> None:
        plain = RECIPES["onnx-fp32"]
        stored = self.store(Converted(path), plain, find_target("local"))
        answers = self.run(Converted(self.blobs.path(stored.file)), plain)
        try:
            require_same_answers(self._evaluator.expected, answers, BUILD_STEP_DB)
        except Mismatch as mismatch:
            raise ConversionError(str(mismatch)) from mismatch

    def store(
        self, converted: Converted, recipe: VariantRecipe, target: Target | None = None
    ) -> StoredFile:
        if recipe.format != ONNX:
            return store_unchanged(converted, self.blobs)
        target = target or self._target

        def store() -> tuple[StoredFile, list[Path]]:
            stored = self._step("store_onnx", converted, target, self.blobs)
            return stored, [self.blobs.path(blob) for blob in stored.blobs]

        given = ("store", converted.path, target.max_opset, target.max_ir_version)
        kind, folder = tuple[StoredFile, list[Path]], self.blobs.folder
        return self._cache.step(store, kind, given=given, into=folder)[0]

    def outputs_of(self, path: Path) -> tuple[TensorSpec, ...]:
        outputs: tuple[TensorSpec, ...] = self._cache.step(
            lambda: self._step("outputs_of", path),
            tuple[TensorSpec, ...],
            given=("outputs", path),
            into=self._folder,
        )
        return outputs

    def run(self, file: Converted, recipe: VariantRecipe, title: str = "") -> TensorFile:
        """Run a file on the samples. Files are named by content, so equal ones run only once."""
        key = (file.path, recipe.runtime, recipe.precision)
        if key not in self._answers:
            self._answers[key] = self._evaluator.run(self.runner_config(file, recipe), title)
        return self._answers[key]

    def check(self, file: Converted, recipe: VariantRecipe, title: str = "") -> Accuracy:
        return self._evaluator.verdict(
            self.run(file, recipe, title), self.runner_config(file, recipe)
        )

    def runner_config(self, file: Converted, recipe: VariantRecipe) -> RunnerConfig:
        config = host_runner_config(self._original, file, recipe.runtime, self._target)
        # Some runtimes take the precision as a setting, not from the file.
        return msgspec.structs.replace(config, precision=recipe.precision)

    def _step(self, name: str, *arguments: Any) -> Any:
        return self._worker.call(f"{_STEPS}:{name}", *arguments)

    def reason(self, error: EdgeError | str) -> str:
        """Return the error without paths, times or addresses, since it goes into the manifest."""
        folders = "|".join(re.escape(str(path)) for path in (self._folder, tempfile.gettempdir()))
        text = re.sub(rf"(?:{folders})[\\/][^\s'\":,)]*", "<file>", str(error))
        return one_line(re.sub(r"\d{4}-\d\d-\d\d[ T][\d:.]+|0x[0-9a-f]{6,}", "", text))
