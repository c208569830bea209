"""The user's model: the reference that every variant is judged against."""

import hashlib
import os
import re
import shutil
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from host_tools.base.worker import Worker
from host_tools.graph.files.checks import check_file, is_tflite
from sdk.accuracy.decisions import Decision
from sdk.errors import ChildError, InputError
from sdk.interface import TensorSpec

if TYPE_CHECKING:
    from host_tools.graph.files.loading import ModelSource

_OPEN_ONNX = "host_tools.builder.onnx_steps:open_onnx"


@dataclass(frozen=True)
class Structure:
    """What its graph tells the accuracy check."""

    # The steps from the judged tensors to the outputs that a final selection decides, and those.
    tail: Path | None = None
    results: tuple[TensorSpec, ...] = ()
    # The judged tensors whose winner that selection picks.
    picks: tuple[Decision, ...] = ()
    # The inputs that only pick rows of a table, as token ids do.
    lookups: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Original:
    # A copy in the build's own folder, with `judged` among its outputs.
    path: Path
    # In bytes, with its weights.
    size: int
    runtime: str
    precision: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    judged: tuple[TensorSpec, ...]
    architecture: str
    metadata: Mapping[str, str] = field(default_factory=dict)
    # As in the manifest.
    wide_integers: str | None = None
    structure: Structure = Structure()
    notes: tuple[str, ...] = ()
    # If it draws random numbers: a copy that holds them still, and so can be checked against.
    steady: Path | None = None

    @property
    def draws_noise(self) -> bool:
        return self.steady is not None


def open_original(
    model: "ModelSource", shapes: Mapping[str, Sequence[int]], folder: Path, worker: Worker
) -> Original:
    path = Path(model) if isinstance(model, str | os.PathLike) else _write_out(model, folder)
    step = _open_tflite if is_tflite(check_file(path)) else _OPEN_ONNX
    try:
        original: Original = worker.call(step, path, dict(shapes), folder)
    except ChildError as cause:
        raise InputError(f"Cannot read '{path}' as a model: {cause}. Export it again.") from cause
    return original


def default_name(model: "ModelSource") -> str:
    """The file's stem, as far as a model's name can spell it."""
    path = model if isinstance(model, str | os.PathLike) else getattr(model, "name", None)
    if not isinstance(path, str | os.PathLike):
        return "model"
    stem = Path(path).stem
    plain = unicodedata.normalize("NFKD", stem)
    plain = "".join(letter for letter in plain if not unicodedata.combining(letter))
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", plain).lstrip("_.-").rstrip("-")
    if len(name) > 64 or any(letter.isalnum() and not letter.isascii() for letter in plain):
        # Two files whose names differ only in what was lost must not replace each other.
        mark = hashlib.sha256(os.fsencode(plain)).hexdigest()[:6]
        return f"{name[:57] or 'model'}-{mark}"
    return name or "model"


def _write_out(model: "ModelSource", folder: Path) -> Path:
    from host_tools.graph.defaults import defaults_of, restore_defaults
    from host_tools.graph.files.loading import load_model, read_bytes, source_path
    from host_tools.graph.files.saving import save_model

    path = folder / "given"
    data = read_bytes(model) if isinstance(model, bytes) or hasattr(model, "read") else b""
    if is_tflite(data):
        path.write_bytes(data)
    else:
        loaded = load_model(source_path(model) or data or model)
        restore_defaults(loaded, defaults_of(loaded))
        save_model(loaded, path)
    return path


def _open_tflite(path: Path, shapes: Mapping[str, Sequence[int]], folder: Path) -> Original:
    from host_tools.converters.tflite.interface import describe

    if shapes:
        raise InputError("--shape cannot change a ready-made TFLite model. Leave it out.")
    described = describe(path)
    if described.compiled_for_edgetpu:
        raise InputError(
            f"'{path}' is compiled for the Edge TPU, so this computer cannot check its answers. "
            f"Give the int8 model that it was compiled from, and --variant-file edgetpu-int8={path}"
        )
    inputs, outputs = tuple(described.inputs), tuple(described.outputs)
    return Original(
        path=Path(shutil.copyfile(path, folder / "original.tflite")),
        size=path.stat().st_size,
        runtime="litert",
        precision=described.precision,
        inputs=inputs,
        outputs=outputs,
        judged=outputs,
        architecture=hashlib.sha256(
            repr((inputs, outputs, described.precision, described.wiring)).encode()
        ).hexdigest(),
    )
