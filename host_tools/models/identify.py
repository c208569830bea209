"""Identifies the format of a model that is given as a file, as bytes or as an object."""

import hashlib
import os
import re
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from host_tools.graph.files.checks import check_file
from sdk.errors import InputError
from sdk.runtimes.model_formats import (
    FORMATS,
    HEAD_BYTES,
    ONNX,
    PYTORCH,
    ModelFormat,
    format_by_magic,
    format_by_suffix,
)

if TYPE_CHECKING:
    import torch

    from host_tools.graph.files.loading import ModelSource

Model: TypeAlias = "ModelSource | torch.nn.Module | torch.export.ExportedProgram"


class IdentifiedModel(NamedTuple):
    format: ModelFormat
    # A file, or else the caller's own object.
    model: Any
    # The file's stem or the module's class, reduced to the characters that a model's name allows.
    name: str


def identify(model: Model, folder: Path) -> IdentifiedModel:
    """Identify `model`. Bytes and open files are saved in `folder`, so a pipe is read only once."""
    name = default_name(model)
    if isinstance(model, str | os.PathLike):  # A path needs none of the slow imports below.
        return IdentifiedModel(format_of(Path(model)), Path(model), name)
    from host_tools.graph.files.loading import read_bytes, source_path
    from host_tools.models.pytorch.export import is_torch_object

    if path := source_path(model):
        return IdentifiedModel(format_of(path), path, name)
    if isinstance(model, bytes | bytearray | memoryview) or hasattr(model, "read"):
        data, path = read_bytes(model), folder / "given"
        path.write_bytes(data)
        found = _format_of(path, data[:HEAD_BYTES])
        if found == ONNX:  # Return the bytes, so that errors do not name a temporary file.
            return IdentifiedModel(found, data, name)
        return IdentifiedModel(found, path.replace(path.with_suffix(found.suffixes[0])), name)
    if is_torch_object(model):
        return IdentifiedModel(PYTORCH, model, default_name(_class_name(model)))
    if isinstance(model, dict):
        raise InputError(
            "A state dict has weights but no code. Load it into the model, and give the model."
        )
    return IdentifiedModel(ONNX, model, name)


def format_of(path: Path) -> ModelFormat:
    """Identify a file by its magic bytes, then by its suffix, then by the rest of its content.

    An unknown file counts as ONNX, whose loader explains what is wrong with it.
    """
    return _format_of(path, check_file(path))


def default_name(model: Model) -> str:
    """Return the file's stem, reduced to the characters that a model's name allows."""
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


def _format_of(path: Path, head: bytes) -> ModelFormat:
    sniffed = (each for each in FORMATS if each.sniff and each.sniff(path))
    return format_by_magic(head) or format_by_suffix(path) or next(sniffed, ONNX)


def _class_name(module: object) -> str:
    """A traced or scripted module remembers the class that it was made from."""
    return str(getattr(module, "original_name", type(module).__name__))
