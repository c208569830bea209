"""Exports PyTorch models to ONNX and TorchScript. Importing this module does not import PyTorch."""

import io
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from host_tools.graph.files.checks import check_file
from host_tools.graph.files.loading import load_model, read_bytes, source_label, source_path
from host_tools.graph.files.saving import save_model
from host_tools.models.pytorch.base import DynamicAxes, ExportReport, SampleReader, Shapes
from sdk.errors import InputError
from sdk.runtimes.torch.files import file_kind, import_torch, load_script, script_metadata


def is_torch_object(source: object) -> bool:
    """Whether this is a module or an exported program."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def export_onnx(
    source: object,
    output: str | os.PathLike[str],
    *,
    example_inputs: object = None,
    dynamic_axes: DynamicAxes | None = None,
    shapes: Shapes | None = None,
    opset: int = 17,
    samples: SampleReader | None = None,
) -> ExportReport:
    """Write `source` as ONNX, if the export matches the model in evaluation mode on the CPU.

    `source` is a `torch.nn.Module`, an exported program, or a TorchScript or .pt2 file, and is left
    as it is. Such files are programs: give only one that you would run.

    `example_inputs` are the arguments of `forward`: one tensor or array, a tuple, or a dict by
    name. Those that are not tensors become constants. Without them, `shapes` fixes the shape of
    inputs by name; a file that records its shapes needs neither. The export is compared with the
    model on the example, on other values, and at other sizes of each dynamic axis. `samples` give
    the example's values for the number arguments of TorchScript.
    """
    path = Path(output)
    model = _read(source)
    from host_tools.models.pytorch.attempts import export

    report = export(model, path, example_inputs, dynamic_axes, shapes or {}, opset, samples)
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    if file and report.weights is None and (metadata := script_metadata(file)):
        exported = load_model(path)
        exported.metadata_props.update(metadata)
        save_model(exported, path)
    return report


def export_torchscript(
    source: object,
    output: str | os.PathLike[str],
    *,
    example_inputs: object = None,
    dynamic_axes: DynamicAxes | None = None,
    shapes: Shapes | None = None,
) -> ExportReport:
    """As `export_onnx`, for TorchScript. The file records its tensors' names for `sdk.load`.

    Its `forward` takes the inputs in order, and returns the output, or a flat tuple of several.
    """
    path = Path(output)
    model = _read(source)
    from host_tools.models.pytorch.attempts import export

    return export(model, path, example_inputs, dynamic_axes, shapes or {}, opset=None)


def _open(source: Any) -> BinaryIO:
    path = source_path(source)
    if path is None:
        return io.BytesIO(read_bytes(source))
    check_file(path)
    return path.open("rb")


def _read(source: Any) -> Any:
    """Return a module or an exported program, or a TorchScript file's module and signature."""
    if is_torch_object(source):
        return source
    if isinstance(source, Mapping):
        raise InputError(
            "A state dict has weights but no code. Load it into the model, and give the model."
        )
    label = source_label(source)
    with _open(source) as file:
        if file_kind(file) != "pt2":
            return load_script(file, label)
        torch = import_torch()
        try:
            return torch.export.load(file)
        except Exception as cause:
            raise InputError(
                f"PyTorch {torch.__version__} cannot load {label}. Save it again with this "
                "version's torch.export.save."
            ) from cause
