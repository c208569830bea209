"""The build's steps on ONNX files. They run in the worker, so the caller never loads onnx."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.cache.blob_directory import StoredFile, shelve
from host_tools.converters.base import Converted, NotApplicableError
from host_tools.converters.opsets import (
    lower_ir_version,
    lower_opset,
    lowest_precision,
    opset_of,
)
from host_tools.graph.analysis.integers import wide_integers
from host_tools.graph.analysis.selections import judged_values
from host_tools.graph.checking.noise import add_noise_switch, hold_noise, random_nodes
from host_tools.graph.defaults import frozen_notes
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import needs_weights_file, save_model, weights_on_disk
from host_tools.graph.shapes import fix_input_shapes, infer_shapes, refresh_shapes, untie_sizes
from host_tools.graph.simplify.simplification import simplify_with_notes
from host_tools.graph.specs import describe, input_specs, output_specs
from host_tools.graph.weights import all_graphs, weight_bytes
from host_tools.models.original import Original
from host_tools.models.structure import read_structure
from sdk.bundle.blob import Blob
from sdk.bundle.tensor_file import DTYPES
from sdk.errors import InputError
from sdk.hardware.capability import Capability
from sdk.hardware.targets import Target
from sdk.interface import TensorSpec
from sdk.runtimes.backends import probe


def open_onnx(path: Path, shapes: Mapping[str, Sequence[int]], folder: Path) -> Original:
    """Copy the user's graph as it is, but for fixed shapes and the judged tensors as outputs."""
    model = load_model(path)
    if shapes:
        fix_input_shapes(model, shapes)
        refresh_shapes(model)
    inputs, outputs = input_specs(model), output_specs(model)
    host = probe("onnxruntime", "cpu")
    _refuse_unrunnable(model, host, f"'{path}'")
    architecture = _architecture(model)
    infer_shapes(model)
    judged = judged_values(model.graph)
    model.graph.outputs.extend([value for value in judged if not value.is_graph_output()])
    declared = {spec.name: spec for spec in outputs}
    common.NameFixPass()(model)
    try:
        lower_ir_version(model, host.max_ir_version)
    except NotApplicableError as cause:
        raise InputError(f"This computer cannot run '{path}': {cause}.") from cause
    save_model(model, folder / "original.onnx")
    return Original(
        path=folder / "original.onnx",
        size=weight_bytes(model),
        runtime="onnxruntime",
        precision=lowest_precision(model),
        inputs=inputs,
        outputs=outputs,
        judged=tuple(declared.get(value.name or "") or describe(value) for value in judged),
        architecture=architecture,
        metadata=dict(model.metadata_props),
        wide_integers=wide_integers(model),
        structure=read_structure(model, judged, folder),
        notes=frozen_notes(model),
        steady=_steady_copy(model, folder / "steady.onnx") if random_nodes(model) else None,
    )


def _steady_copy(model: ir.Model, path: Path) -> Path | None:
    """None if no output depends on what it draws."""
    steady = load_model(model)
    common.RemoveUnusedNodesPass()(steady)
    if not random_nodes(steady):
        return None
    hold_noise(steady)
    save_model(steady, path)
    return path


def simplify_file(source: Path, destination: Path) -> tuple[str, ...]:
    """Returns a note for each thing that could not be done."""
    model = load_model(source)
    with weights_on_disk(model, destination.parent):
        simple, notes = simplify_with_notes(model)
        save_model(simple, destination)
    return notes


def fit_to_target(
    source: Path, target: Target, destination: Path
) -> tuple[Path | None, tuple[str, ...]]:
    """A new file if the target's oldest runtime needs one, and a note if the opset changed."""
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


def store_onnx(converted: Converted, target: Target, shelf: Path) -> StoredFile:
    """Put the file on the shelf, with external weights in one file that is named by its hash."""
    model = load_model(converted.path)
    untie_sizes(model)
    lower_opset(model, target.max_opset)
    lower_ir_version(model, target.max_ir_version)
    add_noise_switch(model)
    draft = shelf / "draft.onnx"
    weights: Blob | None = None
    if needs_weights_file(model):
        # The model's file holds the name of its weights, which is known once they are written.
        save_model(model, draft, weights_name="draft.data")
        weights = Blob.of_file(shelf / "draft.data")
        (shelf / "draft.data").unlink()
    save_model(model, draft, weights_name=weights.sha256 if weights else None)
    return StoredFile(shelve(draft, shelf), weights, opset_of(model), model.ir_version)


def _refuse_unrunnable(model: ir.Model, host: Capability, label: str) -> None:
    if not model.graph.inputs:
        raise InputError(f"{label} has no inputs, so there is nothing to run. Export it again.")
    for spec in (*input_specs(model), *output_specs(model)):
        if spec.dtype not in DTYPES:
            raise InputError(
                f"{label} has the tensor {spec}, a type that numpy lacks. "
                "Export the model with float32 inputs and outputs."
            )
    if host.max_opset and (opset_of(model) or 0) > host.max_opset:
        raise InputError(
            f"{label} has opset {opset_of(model)}, and ONNX Runtime {host.version} runs up to "
            f"{host.max_opset}. Export it with an older opset."
        )


def _architecture(model: ir.Model) -> str:
    """A hash of operators, wiring and weight shapes. Names and weight values play no part."""
    numbers: dict[ir.Value, int] = {}
    digest = hashlib.sha256(repr((input_specs(model), output_specs(model))).encode())

    def identify(value: ir.Value | None) -> object:
        if value is not None and value.const_value is not None:
            return int(value.const_value.dtype), tuple(value.const_value.shape.numpy())
        return None if value is None else numbers.setdefault(value, len(numbers))

    opaque = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
    for graph in all_graphs(model):
        for node in graph:
            attributes = sorted(
                (name, "" if attribute.type in opaque else str(attribute.value))
                for name, attribute in node.attributes.items()
            )
            wiring = [identify(value) for value in (*node.inputs, *node.outputs)]
            digest.update(repr((node.domain, node.op_type, attributes, wiring)).encode())
    return digest.hexdigest()
