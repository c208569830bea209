"""The build's steps on ONNX files. They run in the worker, so the caller never loads onnx."""

from pathlib import Path

from onnx_ir.passes import common

from host_tools.builder.stored_file import StoredFile
from host_tools.converters.base import Converted
from host_tools.converters.opsets import (
    lower_ir_version,
    lower_opset,
    opset_of,
)
from host_tools.graph.checking.noise import add_noise_switch
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import needs_weights_file, save_model, weights_on_disk
from host_tools.graph.shapes import untie_sizes
from host_tools.graph.simplify.simplification import simplify_with_notes
from host_tools.graph.specs import output_specs
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.hardware.targets import Target
from sdk.interface import TensorSpec


def simplify_file(source: Path, destination: Path) -> tuple[str, ...]:
    """Simplify a file, and return a note for each thing that could not be done."""
    model = load_model(source)
    with weights_on_disk(model, destination.parent):
        simple, notes = simplify_with_notes(model)
        save_model(simple, destination)
    return notes


def fit_to_target(
    source: Path, target: Target, destination: Path
) -> tuple[Path | None, tuple[str, ...]]:
    """Lower the opset and IR version for the target. Return the new file, if any, and notes."""
    model = load_model(source)
    opset, ir_version = opset_of(model), model.ir_version
    lower_opset(model, target.max_opset)
    lower_ir_version(model, target.max_ir_version)
    if (opset, ir_version) == (opset_of(model), model.ir_version):
        return None, ()
    common.RemoveUnusedNodesPass()(model)
    save_model(model, destination)
    changed = opset != opset_of(model)
    return destination, (f"opset {opset} is restated as {target.max_opset}",) if changed else ()


def outputs_of(path: Path) -> tuple[TensorSpec, ...]:
    return output_specs(load_model(path))


def store_onnx(converted: Converted, target: Target, blobs: BlobDirectory) -> StoredFile:
    """Store the file in `blobs`, with external weights in one file that is named by its hash."""
    model = load_model(converted.path)
    untie_sizes(model)
    lower_opset(model, target.max_opset)
    lower_ir_version(model, target.max_ir_version)
    add_noise_switch(model)
    draft = blobs.folder / "draft.onnx"
    weights: Blob | None = None
    if needs_weights_file(model):
        # The model's file holds the name of its weights, which is known once they are written.
        save_model(model, draft, weights_name="draft.data")
        weights = Blob.of_file(blobs.folder / "draft.data")
        (blobs.folder / "draft.data").unlink()
    save_model(model, draft, weights_name=weights.sha256 if weights else None)
    return StoredFile(blobs.stage(draft), weights, opset_of(model), model.ir_version)
