"""Opens a model of any format for a comparison: what it takes and gives, and how to run it."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from host_tools.base.worker import Worker
from host_tools.builder.steps import launch_on_host
from host_tools.converters.base import Converted
from host_tools.converters.tflite.interface import describe
from host_tools.evaluation.options import EvaluationOptions
from host_tools.models.original import Original, Structure, open_original
from host_tools.models.pytorch.export import export_torchscript
from host_tools.samples.class_names import find_class_names
from host_tools.toolbox.sources import IdentifiedModel, Model, export_keywords, identify
from sdk.bundle.archive import open_bundle
from sdk.errors import ChildError, InferenceError, InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.hardware.targets import find_target
from sdk.interface import Preparation, TensorSpec
from sdk.runtimes.backends import BACKENDS, open_runner
from sdk.runtimes.litert.ends import read_ends, with_original_ends
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.torch.files import file_kind, load_script

# Only a colon after ".edge" counts, so a Windows drive is never taken for one.
_VARIANT_OF_BUNDLE = re.compile(r"(.+\.edge):([\w-]+)", re.IGNORECASE)


@dataclass(frozen=True)
class OpenedModel:
    # "onnx", "tflite", "tensorrt" or "torchscript".
    format: str
    launch: RunnerConfig
    # The outputs, or what feeds a final ArgMax, TopK or NMS. The file gives these too.
    judged: tuple[TensorSpec, ...]
    # None where the file does not tell.
    precision: str | None = None
    preparation: Preparation | None = None
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    structure: Structure = dataclasses.field(default_factory=Structure)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """All that can be asked of it."""
        return tuple({spec.name: spec for spec in (*self.launch.outputs, *self.judged)}.values())


def find_form(model: Model, folder: Path) -> tuple[IdentifiedModel, str | None]:
    """What `identify` finds, and the variant that follows a bundle's name."""
    folder.mkdir()
    named = _VARIANT_OF_BUNDLE.fullmatch(str(model)) if isinstance(model, str | Path) else None
    return identify(named[1] if named else model, folder), named[2] if named else None


def open_form(
    found: IdentifiedModel,
    variant: str | None,
    options: EvaluationOptions,
    target: str,
    folder: Path,
    worker: Worker,
) -> OpenedModel:
    if found.format == "bundle":
        return _open_variant(found.model, variant, folder)
    if found.format == "onnx":
        original = open_original(found.model, {}, folder, worker)
        launch = launch_on_host(
            original, Converted(original.path), original.runtime, find_target(target)
        )
        return OpenedModel(
            "tflite" if original.runtime == "litert" else "onnx",
            replace(launch, outputs=original.outputs),
            original.judged,
            original.precision,
            class_names=find_class_names(None, original).names,
            structure=original.structure,
        )
    if found.format == "pytorch":
        return _open_pytorch(found.model, options, folder, worker)
    if found.format == "tensorrt":
        launch = _described(_launch(found.model, "tensorrt", "tensorrt"), worker)
        return OpenedModel("tensorrt", launch, launch.outputs)
    file = describe(found.model)
    provider = "edgetpu" if file.compiled_for_edgetpu else "cpu"
    launch = _described(with_original_ends(_launch(found.model, "litert", provider)), worker)
    ends = read_ends(found.model)
    return OpenedModel("tflite", launch, ends.judged if ends else launch.outputs, file.precision)


def _open_variant(path: Path, name: str | None, folder: Path) -> OpenedModel:
    with open_bundle(path) as bundle:
        manifest = bundle.manifest
        names = [variant.name for variant in manifest.variants]
        if name is None and len(names) > 1:
            raise InputError(
                f"{path} holds {', '.join(names)}. Name one, such as {path}:{names[-1]}"
            )
        variant = manifest.variant(name or names[0])
        file, *_ = [bundle.extract(blob, folder) for blob in variant.blobs]
    backend = next((each for each in BACKENDS if variant.name in each.variants), None)
    if backend is None:
        raise InputError(f"This edgeship has no runtime for {variant.name}. Upgrade edgeship.")
    interface, judged = manifest.interface, manifest.golden.judged
    original = Original(
        path=file,
        size=variant.size,
        runtime=backend.runtime,
        precision=variant.precision,
        inputs=interface.inputs,
        outputs=interface.outputs,
        judged=judged,
        architecture=manifest.architecture,
    )
    bound = Converted(file, None, variant.input_bindings, variant.output_bindings)
    launch = launch_on_host(original, bound, backend.runtime, find_target(manifest.target))
    # The file of onnx-bf16 is that of onnx-fp32, and only its launch has the precision.
    launch = replace(launch, provider=backend.provider, precision=variant.precision)
    return OpenedModel(
        "tflite" if backend.runtime == "litert" else "onnx",
        replace(launch, outputs=interface.outputs),
        judged,
        variant.precision,
        interface.preparation,
        interface.class_names,
    )


def _open_pytorch(
    model: Any, options: EvaluationOptions, folder: Path, worker: Worker
) -> OpenedModel:
    notes: tuple[str, ...] = ()
    has_example = options.get("example_inputs") is not None
    if has_example or not _is_torchscript(model):
        if has_example:
            options = {**options, "shapes": {}}
        export = export_torchscript(model, folder / "model.pt", **export_keywords(options))
        model = export.path
        notes = ("the PyTorch model runs as TorchScript, once that answered alike", *export.notes)
    launch = _described(_launch(model, "torch", "cpu"), worker)
    return OpenedModel("torchscript", launch, launch.outputs, notes=notes)


def _is_torchscript(model: object) -> bool:
    if not isinstance(model, Path):
        return False
    with model.open("rb") as file:
        return file_kind(file) == "torchscript"


def _launch(path: Path, runtime: str, provider: str) -> RunnerConfig:
    return RunnerConfig(path=str(path), runtime=runtime, provider=provider, threads=allowed_cpus())


def _described(launch: RunnerConfig, worker: Worker) -> RunnerConfig:
    try:
        described: RunnerConfig = worker.call(_describe, launch)
    except (InferenceError, ChildError) as cause:
        raise InputError(f"Cannot open '{launch.path}': {cause}") from cause
    return described


def _describe(launch: RunnerConfig) -> RunnerConfig:
    runner = open_runner(launch)
    runner.close()
    traced = {}
    if launch.runtime == "torch":
        with Path(launch.path).open("rb") as file:
            traced = load_script(file, launch.path)[1].example_shapes
    examples = {name: (shape,) for name, shape in traced.items()}
    return replace(launch, inputs=runner.inputs, outputs=runner.outputs, example_shapes=examples)
