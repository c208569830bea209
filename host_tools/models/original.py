"""The original model, which is the reference that every variant is checked against."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from host_tools.base.pinned_values import Values
from host_tools.base.worker import BuildWorker
from host_tools.converters.base import Converted
from host_tools.models.identify import identify
from sdk.accuracy.decisions import Decision
from sdk.errors import ChildError, InferenceError, InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.hardware.targets import Target
from sdk.interface import PinnedInput, TensorSpec
from sdk.limits import MIB
from sdk.runtimes.backends import open_runner
from sdk.runtimes.litert.metadata import read_metadata
from sdk.runtimes.model_formats import ONNX, TFLITE, ModelFormat
from sdk.runtimes.runner import RunnerConfig

if TYPE_CHECKING:
    from host_tools.graph.files.loading import ModelSource

# The formats that a build can start from, and the worker's function that reads each.
READERS = {
    ONNX: "host_tools.models.onnx_original:read_onnx",
    TFLITE: "host_tools.models.original:read_tflite",
}
# A model this small takes longer to hand to other threads than to run.
_SMALL_BYTES = 2 * MIB


@dataclass(frozen=True)
class Structure:
    """What the accuracy check needs to know about the original's graph."""

    # A model from the judged tensors to the outputs of a final selection, and those outputs.
    tail: Path | None = None
    results: tuple[TensorSpec, ...] = ()
    # The judged tensors whose winner that selection picks.
    picks: tuple[Decision, ...] = ()
    # The inputs that only pick rows of a table, as token ids do.
    lookups: tuple[str, ...] = ()
    # Outputs that end in a sigmoid or a softmax (True), or in a linear layer (False).
    squashed: tuple[tuple[str, bool], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Original:
    # A copy in the build's own folder, with `judged` among its outputs.
    path: Path
    # In bytes, with its weights.
    size: int
    format: ModelFormat
    precision: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    judged: tuple[TensorSpec, ...]
    architecture: str
    # The inputs that `--set` made constants.
    pinned: tuple[PinnedInput, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    # See the manifest's field of the same name.
    wide_integers: str | None = None
    structure: Structure = Structure()
    notes: tuple[str, ...] = ()
    # For a model that draws random numbers, a copy with fixed values to check variants against.
    steady: Path | None = None

    @property
    def runtime(self) -> str:
        return self.format.runtime

    @property
    def is_ready_made(self) -> bool:
        """Whether the model ships as it is. Only ONNX can be converted to other variants."""
        return self.format != ONNX

    @property
    def draws_noise(self) -> bool:
        return self.steady is not None


def open_original(
    model: "ModelSource",
    shapes: Mapping[str, Sequence[int]],
    folder: Path,
    worker: BuildWorker,
    values: Values | None = None,
) -> Original:
    """Read the model, with `shapes` fixed and the inputs in `values` pinned."""
    found = identify(model, folder)
    path = found.model if isinstance(found.model, Path) else _write_onnx(found.model, folder)
    # The ONNX reader's error names any other format.
    step = READERS.get(found.format, READERS[ONNX])
    try:
        original: Original = worker.call(step, path, dict(shapes), folder, dict(values or {}))
    except ChildError as cause:
        raise InputError(f"Cannot read '{path}' as a model: {cause}. Export it again.") from cause
    return original


def host_runner_config(
    original: Original, file: Converted, runtime: str, target: Target
) -> RunnerConfig:
    return RunnerConfig(
        path=str(file.path),
        runtime=runtime,
        provider="cpu",
        threads=host_threads(original.size),
        inputs=original.inputs,
        outputs=original.judged,
        input_bindings=file.input_bindings,
        output_bindings=file.output_bindings,
        settings=host_settings(target),
        holds_noise=original.draws_noise,
    )


def host_threads(model_bytes: int) -> int:
    return allowed_cpus() if model_bytes > _SMALL_BYTES else 1


def host_settings(target: Target) -> dict[str, str]:
    # Threads that spin while they wait make a build crawl on a busy computer.
    settings = {"session.intra_op.allow_spinning": "0"}
    if not target.is_host:
        # int8 products saturate on x86 without VNNI but never on Arm, so use the slow, exact
        # kernels.
        settings["session.x64quantprecision"] = "1"
    return settings


def _write_onnx(model: "ModelSource", folder: Path) -> Path:
    from host_tools.graph.defaults import defaults_of, restore_defaults
    from host_tools.graph.files.loading import load_model
    from host_tools.graph.files.saving import save_model

    loaded = load_model(model)
    restore_defaults(loaded, defaults_of(loaded))
    save_model(loaded, folder / "given")
    return folder / "given"


def _with_shapes(outputs: tuple[TensorSpec, ...], path: Path) -> tuple[TensorSpec, ...]:
    """Ask the runtime for the shapes that a TFLite file leaves out, as an SSD does."""
    if all(spec.shape for spec in outputs):
        return outputs
    try:
        runner = open_runner(TFLITE.runner_config(path, 1))
    except InferenceError:  # Running the original reports this.
        return outputs
    runner.close()
    found = {spec.name: spec for spec in runner.outputs}
    return tuple(spec if spec.shape else found.get(spec.name, spec) for spec in outputs)


def read_tflite(
    path: Path, shapes: Mapping[str, Sequence[int]], folder: Path, values: Values | None = None
) -> Original:
    from host_tools.converters.tflite.interface import describe

    if shapes or values:
        flag = "--shape" if shapes else "--set"
        raise InputError(f"{flag} cannot change a ready-made TFLite model. Leave it out.")
    described = describe(path)
    if described.compiled_for_edgetpu:
        raise InputError(
            f"'{path}' is compiled for the Edge TPU, so this computer cannot check its answers. "
            f"Give the int8 model that it was compiled from, and --variant-file edgetpu-int8={path}"
        )
    inputs, outputs = tuple(described.inputs), _with_shapes(tuple(described.outputs), path)
    return Original(
        path=Path(shutil.copyfile(path, folder / "original.tflite")),
        size=path.stat().st_size,
        format=TFLITE,
        precision=described.precision,
        inputs=inputs,
        outputs=outputs,
        judged=outputs,
        metadata=read_metadata(path),
        architecture=hashlib.sha256(
            repr((inputs, outputs, described.precision, described.wiring)).encode()
        ).hexdigest(),
    )
