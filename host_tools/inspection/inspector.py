"""Tells the formats apart, and describes each."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.builder.summary import summarise
from host_tools.graph.files.checks import check_file, is_tflite
from host_tools.graph.files.loading import ModelSource, load_model, read_bytes, source_path
from host_tools.graph.shapes import Shapes, fix_input_shapes
from host_tools.inspection.obstacles import check_bundle, check_onnx, check_tflite
from host_tools.inspection.onnx_models import describe_onnx
from host_tools.inspection.report import BundleReport, ModelReport
from host_tools.inspection.tflite_models import describe_tflite
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.archive import is_bundle_path, open_bundle
from sdk.errors import InputError
from sdk.hardware.targets import Target, find_target

_ZIP = b"PK\x03\x04"
_TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".ts", ".torchscript")


@collecting_rarely()
def inspect(
    model: ModelSource,
    *,
    nodes: bool = False,
    target: str | None = None,
    shapes: Shapes | None = None,
    variant: str | None = None,
    progress: Progress = ignore_progress,
) -> ModelReport | BundleReport:
    """Describe an ONNX model, a TFLite model or a bundle.

    `nodes` lists every node, and `target` what would not run on that kind of device. `shapes` fixes
    an ONNX model's inputs. `variant` picks the file of a bundle to look into; else it is the first.
    The model is not run, unless it is ONNX and `target` takes TFLite: then converting is tried.
    """
    device = None if target is None else find_target(target)
    with tempfile.TemporaryDirectory(prefix="edgeship-") as scratch:
        source = _as_file_or_onnx(model, Path(scratch))
        if isinstance(source, Path) and _is_bundle(source):
            return _bundle(source, Path(scratch), nodes, device, shapes, variant)
        if variant is not None:
            raise InputError("Only a bundle has variants. Leave out --variant.")
        return _model(source, nodes, device, shapes, progress)


def _as_file_or_onnx(model: ModelSource, scratch: Path) -> ModelSource:
    """The readers of bundles and TFLite need a file."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if isinstance(model, onnx.ModelProto | ir.Model):
        return model
    data = read_bytes(model)
    if not (data.startswith(_ZIP) or is_tflite(data)):
        return source_path(model) or data
    (scratch / "model").write_bytes(data)
    return scratch / "model"


def _is_bundle(path: Path) -> bool:
    zipped = check_file(path).startswith(_ZIP)
    return is_bundle_path(path) or (zipped and path.suffix.lower() not in _TORCH_SUFFIXES)


def _model(
    source: ModelSource,
    nodes: bool,
    target: Target | None,
    shapes: Shapes | None,
    progress: Progress = ignore_progress,
) -> ModelReport:
    if isinstance(source, Path) and (
        is_tflite(check_file(source)) or source.suffix.lower() == ".tflite"
    ):
        if shapes:
            raise InputError("The shapes in a TFLite model are set. Leave out --shape.")
        report = describe_tflite(source, nodes)
        return replace(report, on_target=check_tflite(source, target) if target else None)
    model = load_model(source)
    fix_input_shapes(model, shapes or {})
    report = describe_onnx(model, nodes)
    return replace(report, on_target=check_onnx(model, target, progress) if target else None)


def _bundle(
    path: Path,
    scratch: Path,
    nodes: bool,
    target: Target | None,
    shapes: Shapes | None,
    variant: str | None,
) -> BundleReport:
    with open_bundle(path) as bundle:
        manifest = bundle.manifest
        if not manifest.variants:
            raise InputError(f"'{path}' holds no variant. Make it again with `edge build`.")
        chosen = manifest.variants[0] if variant is None else manifest.variant(variant)
        files = [bundle.extract(blob, scratch) for blob in chosen.blobs]
    return BundleReport(
        **vars(summarise(manifest, bundle.version, manifest.name)),
        format="bundle",
        size=path.stat().st_size,
        signer=bundle.signer,
        metadata=manifest.metadata,
        tools=manifest.tools,
        variant=chosen.name,
        contents=_model(files[0], nodes, None, shapes),
        on_target=check_bundle(manifest, target) if target else None,
    )
