"""Writes a result beside its destination, and moves it there only once it has been checked."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from host_tools.base.disk import raise_if_full
from host_tools.base.outputs import check_model_output, refuse_if_input, weights_name_for
from host_tools.graph.checking.equivalence import Check, mismatch
from host_tools.graph.checking.running import open_session
from host_tools.graph.files.loading import files_of, load_model
from host_tools.graph.files.saving import default_weights_name, needs_weights_file, save_model
from host_tools.graph.specs import describe_ends
from sdk.base.files import move_durably
from sdk.base.text import file_trouble
from sdk.errors import InferenceError, InputError
from sdk.interface import TensorSpec
from sdk.runtimes.model_formats import ONNX, format_by_suffix


@dataclass(frozen=True)
class Written:
    """A model that a command wrote."""

    path: Path
    # The file of external weights, which must be kept beside the model.
    weights: Path | None
    # The size of the model and its external weights together.
    size: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    check: Check


def onnx_destination(output: str | os.PathLike[str], original: ir.Model) -> Path:
    """Return the output's path. Refuse one that harms a file, or that `sdk.load` would misread."""
    if format_by_suffix(Path(output)) not in (None, ONNX):
        raise InputError(
            f"The result is ONNX, so it cannot be '{output}'. End its name in .onnx; "
            "`edge convert` and `edge build` make the other formats."
        )
    path = check_model_output(output, ONNX, files_of(original))
    refuse_if_input(path.with_name(default_weights_name(path)), files_of(original))
    return path


def write_checked(
    model: ir.Model, path: Path, compare: Callable[[ir.Model], Check] | None
) -> Written:
    """Write `model` if it loads, and if `compare` accepts it as read back from the disk."""
    with staging_folder(path.parent) as folder:
        staged = folder / path.name
        name = weights_name_for(path) if needs_weights_file(model) else None
        weights = save_model(model, staged, weights_name=name)
        size = sum(file.stat().st_size for file in folder.iterdir())
        check = Check("skipped") if compare is None else compare(read_back(staged))
        if weights is not None:
            # Remove the old model first, so that it is never paired with the new weights.
            path.unlink(missing_ok=True)
            move_durably(weights, path.with_name(weights.name))
            weights = path.with_name(weights.name)
        move_durably(staged, path)
    return Written(path, weights, size, *describe_ends(model), check)


def read_back(path: Path) -> ir.Model:
    try:
        open_session(path)
    except InferenceError as cause:
        reason = str(cause).replace(str(path), path.name)
        raise mismatch(
            f"the result does not load in ONNX Runtime: {reason}",
            "If it is meant for another runtime, pass --no-check.",
        ) from cause
    return load_model(path)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    try:
        temporary = tempfile.TemporaryDirectory(dir=parent, prefix=".edge-", suffix=".tmp")
    except OSError as cause:
        raise_if_full(cause)
        raise InputError(file_trouble(cause, "write in", parent)) from cause
    with temporary as name:
        yield Path(name)
