"""Reads the user's ONNX model as the original of a build. Runs in the worker."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.base.pinned_values import Values
from host_tools.converters.base import NotApplicableError
from host_tools.converters.opsets import (
    lower_ir_version,
    lowest_precision,
    opset_of,
)
from host_tools.graph.analysis.integers import wide_integers
from host_tools.graph.analysis.selections import judged_values
from host_tools.graph.checking.noise import hold_noise, random_nodes
from host_tools.graph.defaults import frozen_notes
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.pinning import pin_inputs, steering_notes
from host_tools.graph.shapes import fix_input_shapes, infer_shapes, refresh_shapes
from host_tools.graph.specs import describe, input_specs, output_specs
from host_tools.graph.weights import all_graphs, weight_bytes
from host_tools.models.original import Original
from host_tools.models.structure import read_structure
from sdk.bundle.tensor_file import DTYPES
from sdk.errors import InputError
from sdk.hardware.capability import Capability
from sdk.runtimes.backends import probe
from sdk.runtimes.model_formats import ONNX


def read_onnx(
    path: Path, shapes: Mapping[str, Sequence[int]], folder: Path, values: Values | None = None
) -> Original:
    """Copy the graph into `folder`, as the options fix it, with the judged tensors as outputs."""
    model = load_model(path)
    if shapes:
        fix_input_shapes(model, shapes)
    pinned = pin_inputs(model, values or {})
    if shapes or pinned:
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
        format=ONNX,
        precision=lowest_precision(model),
        inputs=inputs,
        outputs=outputs,
        judged=tuple(declared.get(value.name or "") or describe(value) for value in judged),
        architecture=architecture,
        pinned=pinned,
        metadata=dict(model.metadata_props),
        wide_integers=wide_integers(model),
        structure=read_structure(model, judged, folder),
        notes=(*frozen_notes(model), *steering_notes(model)),
        steady=_steady_copy(model, folder / "steady.onnx") if random_nodes(model) else None,
    )


def _steady_copy(model: ir.Model, path: Path) -> Path | None:
    """Save a copy whose random values are fixed. Return None if no output depends on them."""
    steady = load_model(model)
    common.RemoveUnusedNodesPass()(steady)
    if not random_nodes(steady):
        return None
    hold_noise(steady)
    save_model(steady, path)
    return path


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
    """Hash the operators, wiring and weight shapes, ignoring names and weight values."""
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
