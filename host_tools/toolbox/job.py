"""Runs the build's own steps for one variant, on behalf of `quantize` and `convert`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from host_tools.base.outputs import check_model_output, refuse_if_input
from host_tools.base.worker import BuildWorker
from host_tools.builder.layout import check_layout
from host_tools.builder.options import BuildOptions, input_files
from host_tools.builder.packaging.guards import (
    NoRangeError,
    RangeFinder,
    bounds_anything,
    describe_range,
)
from host_tools.builder.setup import set_up_builder
from host_tools.builder.variants import VariantRecipe
from host_tools.converters.base import Converted
from host_tools.graph.files.loading import files_of, load_model
from host_tools.models.identify import IdentifiedModel, Model, identify
from host_tools.models.original import open_original
from host_tools.models.state import state_of
from host_tools.toolbox.sources import Buildable
from sdk.bundle.manifest import Accuracy, LeftOut, Verdict
from sdk.errors import ChildError, ConversionError, InputError
from sdk.hardware.targets import find_target
from sdk.runtimes.model_formats import ONNX, ModelFormat, format_by_suffix
from sdk.runtimes.runner import RunnerConfig

_UNGUARDED = "A plain file cannot detect other inputs; `edge deploy` answers those in float"


@contextmanager
def open_job(
    model: Model, output: str | os.PathLike[str], model_format: ModelFormat, options: BuildOptions
) -> Iterator[tuple[IdentifiedModel, Path]]:
    """Check that the output can be written, then yield the model and a scratch folder."""
    path = Path(output)
    if format_by_suffix(path) not in (None, model_format):
        suffix = model_format.suffixes[0]
        raise InputError(f"'{path}' is a name for another format. End it in {suffix}.")
    check_model_output(path, model_format, (model, *input_files(options)))
    with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        found = identify(model, Path(folder))
        if found.format == ONNX:
            refuse_if_input(path, files_of(load_model(found.model)))
        yield found, Path(folder)


class ToolJob:
    """The user's model with its samples and its answers to them."""

    def __init__(
        self,
        source: Buildable,
        folder: Path,
        worker: BuildWorker,
        calibrate: bool,
        target: str = "local",
    ) -> None:
        options = source.options
        worker.progress("Reading the model")
        self.original = original = open_original(
            source.model, options.get("shapes", {}), folder, worker, options.get("set")
        )
        state, found = state_of(original, options.get("state"), worker)
        self.builder = set_up_builder(
            original, options, find_target(target), worker, folder, calibrate=calibrate, state=state
        )
        self.evaluator, self.runner_config = (
            self.builder.evaluator,
            self.builder.evaluator.reference,
        )
        check_layout(self.evaluator, original.outputs, options)
        self.notes: tuple[str, ...] = (
            *source.notes,
            *found,
            *self.evaluator.samples.notes,
            *self.evaluator.notes,
        )
        self.notes += original.notes

    def make(self, recipe: VariantRecipe) -> tuple[Converted, Accuracy]:
        """Return the file and its accuracy, even if that fails. Raises if no file runs."""
        try:
            converted = self.builder.convert(recipe)
        except (ConversionError, ChildError) as cause:
            raise _not_made(recipe, cause) from cause
        result = self.builder.make(recipe)
        if isinstance(result, LeftOut):
            if result.accuracy is None:
                raise _not_made(recipe, result.reason)
            return converted, result.accuracy
        if not recipe.is_lossy or self.original.is_ready_made:
            return converted, result.accuracy
        config = self.builder.steps.runner_config(self.builder.file_of(result), recipe)
        return converted, self.probe_beyond_samples(config, converted, result.accuracy)

    def probe_beyond_samples(
        self, config: RunnerConfig, file: Converted, accuracy: Accuracy
    ) -> Accuracy:
        """Probe beyond the samples. A plain file has no guard, so its range goes into a note."""
        batches = self.evaluator.batches(config, accuracy)
        if batches.failure:
            return batches.failure
        finder = RangeFinder(self.evaluator, self.original.size)
        try:
            ranges = finder.ranges("the result", [config], file, accuracy, batches.rows)
            finder.notes(ranges)
        except NoRangeError as error:
            return replace(
                accuracy, verdict=Verdict.INACCURATE, samples_needed=None, reason=str(error)
            )
        if bounds := "; ".join(map(describe_range, filter(bounds_anything, ranges))):
            self.notes += (f"it is checked only for {bounds}. {_UNGUARDED}",)
        return accuracy


def refuse_inaccurate(accuracy: Accuracy, advice: str) -> None:
    if accuracy.verdict == Verdict.INACCURATE:
        raise ConversionError(
            f"The result is inaccurate, so nothing was written: {accuracy.reason}. {advice}"
        )


def _not_made(recipe: VariantRecipe, cause: object) -> ConversionError:
    return ConversionError(f"Cannot make {recipe.name}: {str(cause).rstrip('.')}.")
