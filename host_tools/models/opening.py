"""Opens a model of any format for a comparison, finding its inputs, outputs and runner."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from host_tools.base.pinned_values import Values
from host_tools.base.worker import BuildWorker
from host_tools.converters.base import Converted
from host_tools.converters.tflite.interface import describe
from host_tools.models.identify import IdentifiedModel, Model, format_of, identify
from host_tools.models.original import Original, Structure, host_runner_config, open_original
from host_tools.models.pytorch.export import export_torchscript
from sdk.bundle.archive import open_bundle
from sdk.errors import ChildError, InferenceError, InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.hardware.targets import Target, find_target
from sdk.interface import PinnedInput, Preparation, StateTensor, TensorSpec
from sdk.runtimes.backends import backends_for, open_runner
from sdk.runtimes.model_formats import BUNDLE, ONNX, PYTORCH, TFLITE, ModelFormat
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.torch.files import file_kind, load_script

# Only a colon after ".edge" counts, so a Windows drive is never taken for one.
_VARIANT_OF_BUNDLE = re.compile(r"(.+\.edge):([\w./-]+)", re.IGNORECASE)


@dataclass(frozen=True)
class OpenedModel:
    format: ModelFormat
    runner_config: RunnerConfig
    # The tensors to compare: the outputs, or the inputs of a final ArgMax, TopK or NMS.
    judged: tuple[TensorSpec, ...]
    # None where the file does not tell.
    precision: str | None = None
    preparation: Preparation | None = None
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    pinned: tuple[PinnedInput, ...] = ()
    # Only a bundle records it.
    state: tuple[StateTensor, ...] | None = None
    # Set only for a plain ONNX model, which was opened from `source`.
    original: Original | None = None
    source: Any = None

    @property
    def structure(self) -> Structure:
        return self.original.structure if self.original else Structure()

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """Every tensor that the model can return: its outputs and the judged tensors."""
        return tuple(
            {spec.name: spec for spec in (*self.runner_config.outputs, *self.judged)}.values()
        )


def identify_with_variant(model: Model, folder: Path) -> tuple[IdentifiedModel, str | None]:
    """Identify `model`, and return the variant too if it is written as BUNDLE.edge:VARIANT.

    In a release of several models, the variant is MEMBER/VARIANT.
    """
    folder.mkdir()
    named = _VARIANT_OF_BUNDLE.fullmatch(str(model)) if isinstance(model, str | Path) else None
    return identify(named[1] if named else model, folder), named[2] if named else None


def open_model(
    found: IdentifiedModel,
    variant: str | None,
    target: Target,
    export: Mapping[str, Any],
    folder: Path,
    worker: BuildWorker,
) -> OpenedModel:
    """Open a model. For PyTorch, `export` holds the keywords of `export_torchscript`."""
    if found.format == BUNDLE:
        return _open_variant(found.model, variant, folder)
    if found.format == PYTORCH:
        return _open_pytorch(found.model, export, folder, worker)
    if found.format == ONNX:
        return open_onnx(found.model, target, folder, worker, {})
    if found.format == TFLITE:
        return _open_tflite(found.model, worker)
    return _open_file(found.format, found.model, worker)


def _open_file(model_format: ModelFormat, path: Path, worker: BuildWorker) -> OpenedModel:
    """Open a file of any format, by asking its runtime for the inputs and outputs."""
    try:
        config = worker.call(_describe, model_format.runner_config(path, allowed_cpus()))
    except (InferenceError, ChildError) as cause:
        raise InputError(f"Cannot open '{path}': {cause}") from cause
    ends = model_format.recorded_ends(path)
    return OpenedModel(model_format, config, ends.judged if ends else config.outputs)


def open_onnx(
    model: Any, target: Target, folder: Path, worker: BuildWorker, values: Values
) -> OpenedModel:
    original = open_original(model, {}, folder, worker, values)
    config = host_runner_config(original, Converted(original.path), original.runtime, target)
    config = replace(config, outputs=original.outputs)
    return OpenedModel(
        ONNX,
        config,
        original.judged,
        original.precision,
        pinned=original.pinned,
        original=original,
        source=model,
    )


def _open_tflite(path: Path, worker: BuildWorker) -> OpenedModel:
    precision = describe(path).precision
    return dataclasses.replace(_open_file(TFLITE, path, worker), precision=precision)


def _open_variant(path: Path, name: str | None, folder: Path) -> OpenedModel:
    with open_bundle(path) as bundle:
        member, _, name = (name or "").rpartition("/")
        manifest = bundle.release.member(member).manifest
        names = [variant.name for variant in manifest.variants]
        if not name and len(names) > 1:
            raise InputError(
                f"{path} holds {', '.join(names)}. Name one, such as "
                f"{path}:{member and member + '/'}{names[-1]}"
            )
        variant = manifest.variant(name or names[0])
        file, *_ = [bundle.extract(blob, folder) for blob in variant.blobs]
    backend = next(iter(backends_for(variant.name)), None)
    if backend is None:
        raise InputError(f"This edgeship has no runtime for {variant.name}. Upgrade edgeship.")
    interface, judged = manifest.interface, manifest.golden.judged
    original = Original(
        path=file,
        size=variant.size,
        format=format_of(file),
        precision=variant.precision,
        inputs=interface.inputs,
        outputs=interface.outputs,
        judged=judged,
        architecture=manifest.architecture,
    )
    bound = Converted(file, None, variant.input_bindings, variant.output_bindings)
    config = host_runner_config(original, bound, backend.runtime, find_target(manifest.target))
    # onnx-bf16 shares the file of onnx-fp32, so the precision must come from the variant.
    config = replace(config, provider=backend.provider, precision=backend.precision_for(variant))
    return OpenedModel(
        original.format,
        replace(config, outputs=interface.outputs),
        judged,
        variant.precision,
        interface.preparation,
        interface.class_names,
        pinned=interface.pinned,
        state=interface.state,
    )


def _open_pytorch(
    model: Any, export: Mapping[str, Any], folder: Path, worker: BuildWorker
) -> OpenedModel:
    if export["example_inputs"] is not None:
        export = {**export, "shapes": {}}
    elif _is_torchscript(model):
        return _open_file(PYTORCH, model, worker)
    report = export_torchscript(model, folder / "model.pt", **export)
    notes = (
        "the PyTorch model runs as TorchScript, which was checked to give the same answers",
        *report.notes,
    )
    return dataclasses.replace(_open_file(PYTORCH, report.path, worker), notes=notes)


def _is_torchscript(model: object) -> bool:
    if not isinstance(model, Path):
        return False
    with model.open("rb") as file:
        return file_kind(file) == "torchscript"


def _describe(config: RunnerConfig) -> RunnerConfig:
    runner = open_runner(config)
    runner.close()
    traced = {}
    if config.runtime == PYTORCH.runtime:
        with Path(config.path).open("rb") as file:
            traced = load_script(file, config.path)[1].example_shapes
    examples = {name: (shape,) for name, shape in traced.items()}
    return replace(config, inputs=runner.inputs, outputs=runner.outputs, example_shapes=examples)
