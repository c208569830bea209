"""Describes an ONNX model's inputs and outputs as `TensorSpec`s."""

import onnx_ir as ir

from host_tools.graph.maps import zipped_scores
from sdk.errors import InputError
from sdk.interface import Dimension, TensorSpec


def input_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return tuple(_tensor_spec(value, "Input") for value in inputs)


def output_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    return tuple(_tensor_spec(value, "Output") for value in model.graph.outputs)


def describe(value: ir.Value) -> TensorSpec:
    """Describe any value, even one that is not a tensor or whose type is unknown."""
    kind = "sequence of maps" if zipped_scores(value) else type_name(value.type)
    return TensorSpec(value.name or "", kind, dimensions(value.shape))


def describe_ends(model: ir.Model) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """Describe the inputs and the outputs."""
    graph = model.graph
    return tuple(map(describe, graph.inputs)), tuple(map(describe, graph.outputs))


def type_name(kind: ir.TypeProtocol | None) -> str:
    if isinstance(kind, ir.SequenceType):
        return f"sequence of {type_name(kind.elem_type)}"
    if isinstance(kind, ir.OptionalType):
        return f"optional {type_name(kind.elem_type)}"
    return dtype_name(kind.dtype) if isinstance(kind, ir.TensorType) else "unknown"


def dtype_name(dtype: ir.DataType) -> str:
    special = {ir.DataType.STRING: "str", ir.DataType.UNDEFINED: "unknown"}
    return special.get(dtype) or dtype.numpy().name


def dimensions(shape: ir.Shape | None) -> tuple[Dimension, ...] | None:
    if shape is None:
        return None
    return tuple(
        (size if size >= 0 else "?") if isinstance(size, int) else size.value or "?"
        for size in shape
    )


def _tensor_spec(value: ir.Value, role: str) -> TensorSpec:
    spec = describe(value)
    if isinstance(value.type, ir.TensorType) and spec.dtype != "unknown":
        return spec
    fix = f"edge edit --remove-output {spec.name}" if role == "Output" else "edge extract"
    if scores := zipped_scores(value):
        fix += "" if scores.is_graph_output() else f" --add-output {scores.name}"
    raise InputError(
        f"{role} {spec.name!r} is not a plain tensor (its type: {spec.dtype}). "
        f"Export the model with tensors only, or cut that part off with: {fix}"
    )
