"""Tells which format a model is in, and turns PyTorch into the ONNX that a build starts from."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from host_tools.builder.options import BuildOptions
from host_tools.evaluation.options import EvaluationOptions
from host_tools.graph.files.checks import check_file, is_tflite
from host_tools.models.original import default_name
from host_tools.models.pytorch.base import ExportOptions
from sdk.base.progress import Progress
from sdk.bundle.archive import BUNDLE_SUFFIX, is_bundle_path
from sdk.errors import InputError

if TYPE_CHECKING:
    import torch

    from host_tools.graph.files.loading import ModelSource

Model: TypeAlias = "ModelSource | torch.nn.Module | torch.export.ExportedProgram"

SUFFIXES = {
    "onnx": (".onnx",),
    "tflite": (".tflite",),
    "tensorrt": (".engine", ".plan", ".trt"),
    "pytorch": (".pt", ".pth", ".ts", ".torchscript", ".pt2"),
    "bundle": (BUNDLE_SUFFIX,),
}


class IdentifiedModel(NamedTuple):
    # A key of `SUFFIXES`.
    format: str
    # A file, or else the caller's own object.
    model: Any
    # The file's stem, or the module's class, as far as a model's name can spell it.
    name: str


class Buildable(NamedTuple):
    # ONNX or TFLite, with the options that are left to apply to it.
    model: Any
    options: BuildOptions
    notes: tuple[str, ...] = ()


def identify(model: Model, folder: Path) -> IdentifiedModel:
    """Bytes and open files become a file in `folder`, so that a pipe is read only once."""
    name = default_name(model)
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx":
        return IdentifiedModel("onnx", Path(model), name)  # Spares a deployment the imports below.
    from host_tools.graph.files.loading import read_bytes, source_path
    from host_tools.models.pytorch.export import is_torch_source

    path = source_path(model)
    if path is not None:
        return IdentifiedModel(_format_of(path, check_file(path)), path, name)
    if isinstance(model, bytes | bytearray | memoryview) or hasattr(model, "read"):
        data, path = read_bytes(model), folder / "given"
        path.write_bytes(data)
        kind = _format_of(path, data[:64])
        if kind == "onnx":  # Its loader's messages then speak of memory, not of this file.
            return IdentifiedModel(kind, data, name)
        return IdentifiedModel(kind, path.replace(path.with_suffix(SUFFIXES[kind][0])), name)
    if is_torch_source(model):
        return IdentifiedModel("pytorch", model, default_name(_class_name(model)))
    if isinstance(model, dict):
        raise InputError("A state dict has weights but no code. Load it into the model; give that.")
    return IdentifiedModel("onnx", model, name)


def make_buildable(
    found: IdentifiedModel, options: BuildOptions, folder: Path, progress: Progress
) -> Buildable:
    if found.format in ("tensorrt", "bundle"):
        kind = "a bundle" if found.format == "bundle" else "a TensorRT engine"
        raise InputError(f"This is {kind}, which is built already. Give the model it came from.")
    if found.format != "pytorch":
        refuse_pytorch_options(options)
        return Buildable(found.model, options)
    from host_tools.models.pytorch.export import export_onnx
    from host_tools.toolbox.export_samples import sample_reader, samples_for

    progress("Exporting from PyTorch")
    export = export_onnx(
        found.model,
        folder / "exported.onnx",
        samples=sample_reader(options, folder),
        **export_keywords(options),
    )
    rest: BuildOptions = {**options, "shapes": {}, "samples": samples_for(export, options, folder)}
    return Buildable(export.path, rest, tuple(f"PyTorch export: {note}" for note in export.notes))


def export_keywords(options: EvaluationOptions) -> dict[str, Any]:
    return {name: options.get(name) for name in (*ExportOptions.__annotations__, "shapes")}


def refuse_pytorch_options(options: ExportOptions) -> None:
    for name in ExportOptions.__annotations__:
        if options.get(name) is not None:
            raise InputError(f"`{name}` is for PyTorch models, and would be ignored. Leave it out.")


def _format_of(path: Path, head: bytes) -> str:
    from host_tools.models.pytorch.export import is_torch_source

    if is_tflite(head):
        return "tflite"
    if head[1:4] == b"trt" or path.suffix.lower() in SUFFIXES["tensorrt"]:
        return "tensorrt"
    if is_torch_source(path):
        return "pytorch"
    # A zip names its first member at byte 30.
    return "bundle" if is_bundle_path(path) or head[30:43] == b"manifest.json" else "onnx"


def _class_name(module: object) -> str:
    """A traced or scripted module remembers the class that it was made from."""
    return str(getattr(module, "original_name", type(module).__name__))
