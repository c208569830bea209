"""Fixes the shapes of inputs, and works out those of every other tensor."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from host_tools.graph.maps import is_map
from host_tools.graph.specs import dimensions
from host_tools.graph.walking import bodies
from host_tools.graph.weights import all_graphs, is_bulky, tensors_replaced
from sdk.base.input_shapes import shapes_by_input
from sdk.base.text import one_line
from sdk.errors import InputError
from sdk.interface import Dimension, format_shape

Shapes = Mapping[str, Sequence[int]]
# The names of a Loop, and of an output of its body.
_Row = tuple[str | None, str | None]


def fix_input_shapes(model: ir.Model, shapes: Shapes) -> None:
    """Set the named inputs' shapes. Other inputs follow where they share a dimension's name."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    shapes = shapes_by_input(shapes, inputs)
    given = defaultdict(set)
    for name, sizes in shapes.items():
        declared = dimensions(inputs[name].shape)
        _check_fit(name, declared, tuple(sizes))
        for old, new in zip(declared or (), sizes, strict=False):
            if isinstance(old, str) and old != "?":
                given[old].add(int(new))
    # A name that stands for several sizes, as "None" may, says nothing about another input's.
    named = {old: min(news) for old, news in given.items() if len(news) == 1}
    for name, value in inputs.items():
        if name in shapes:
            value.shape = ir.Shape([int(size) for size in shapes[name]])
        elif (declared := dimensions(value.shape)) is not None:
            followed = (
                named.get(size, size) if isinstance(size, str) else size for size in declared
            )
            value.shape = to_shape(followed)


def _check_fit(name: str, declared: tuple[int | str, ...] | None, sizes: tuple[int, ...]) -> None:
    if not all(0 < size < 2**31 for size in sizes):
        raise InputError(f"The shape {format_shape(sizes)} of {name!r} needs sizes of 1 or more.")
    if declared is None:
        return
    if len(declared) != len(sizes) or any(
        isinstance(old, int) and old != new for old, new in zip(declared, sizes, strict=True)
    ):
        raise InputError(
            f"Input {name!r} takes {format_shape(declared)}, which {format_shape(sizes)} does not "
            "fit. Only sizes that may vary can be set; a fixed batch size is changed by: "
            "edge edit --batch"
        )


def untie_sizes(model: ir.Model) -> None:
    """Rename input sizes that share a name, which tools and runtimes would take to be equal.

    They need not be equal: exporters name every free size "None" or "batch".
    """
    inputs = {value: dimensions(value.shape) or () for value in model.graph.inputs}
    uses = Counter(size for sizes in inputs.values() for size in sizes if isinstance(size, str))
    tied = {name for name, count in uses.items() if count > 1} - {"?"}
    for value in shaped_values(model):
        sizes = dimensions(value.shape) or ()
        if tied.intersection(sizes):
            value.shape = to_shape(
                (f"{value.name}[{axis}]" if value in inputs else "?") if size in tied else size
                for axis, size in enumerate(sizes)
            )


def shaped_values(model: ir.Model) -> Iterator[ir.Value]:
    """The inputs and computed tensors that have a shape, in bodies too."""
    for graph in all_graphs(model):
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        yield from (value for value in values if value.shape is not None)


def forget_shapes(model: ir.Model) -> dict[ir.Value, ir.Shape]:
    """Drop the recorded shapes of computed tensors, and return them.

    Those of custom operators stay: nothing could work them out again.
    """
    recorded = {}
    for graph in all_graphs(model):
        for node in graph:
            if node.domain == "" or node.op_identifier() in model.functions:
                for value in node.outputs:
                    if value.shape is not None:
                        recorded[value], value.shape = value.shape, None
    return recorded


def refresh_shapes(model: ir.Model) -> None:
    """Work out every shape anew. What was recorded only fills the gaps, since it may be stale."""
    rows, recorded = loop_row_shapes(model), forget_shapes(model)
    infer_shapes(model)
    fixed = all(is_fixed(value.shape) for value in model.graph.inputs)
    outputs = set(model.graph.outputs)
    for value, old in recorded.items():
        # A size inside a dynamic model often dates from the one input that it was traced with.
        trusted = fixed or value in outputs
        kept = [None if isinstance(size, int) and not trusted else size for size in old]
        value.shape = filled(value.shape, ir.Shape(kept))
    restore_loop_rows(model, rows)


def loop_row_shapes(model: ir.Model) -> dict[_Row, ir.Shape]:
    """Return the recorded shapes of Loop rows, which shape the output of a Loop that never runs."""
    return {key: value.shape for key, value in _loop_rows(model) if value.shape is not None}


def restore_loop_rows(model: ir.Model, shapes: Mapping[_Row, ir.Shape]) -> None:
    for key, value in _loop_rows(model):
        if key in shapes and not is_fixed(value.shape):
            value.shape = shapes[key]


def _loop_rows(model: ir.Model) -> Iterator[tuple[_Row, ir.Value]]:
    for node in (node for graph in all_graphs(model) for node in graph if node.op_type == "Loop"):
        for body in bodies(node):
            # The condition and the carried values come first.
            for value in list(body.outputs)[len(body.inputs) - 1 :]:
                yield (node.name, value.name), value


def filled(shape: ir.Shape | None, fallback: ir.Shape | None) -> ir.Shape | None:
    """Return `shape`, with its unknown sizes taken from `fallback`."""
    if fallback is None or (shape is not None and len(shape) != len(fallback)):
        return shape
    known = dimensions(shape) or ("?",) * len(fallback)
    sizes = (
        old if new == "?" else new
        for new, old in zip(known, dimensions(fallback) or (), strict=True)
    )
    return to_shape(sizes)


def to_shape(sizes: Iterable[Dimension]) -> ir.Shape:
    return ir.Shape([None if size == "?" else size for size in sizes])


def is_fixed(shape: ir.Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) and size >= 0 for size in shape)


def infer_shapes(model: ir.Model) -> None:
    """Fill in the types and shapes that follow from the inputs. No large weight is read."""
    try:
        with tensors_replaced(model, _without_data):
            skeleton = ir.to_proto(model)
    except ir.serde.SerdeError as cause:
        raise InputError("The model has a damaged name or attribute. Copy it again.") from cause
    for value in skeleton.graph.input:
        for size in value.type.tensor_type.shape.dim:
            # Some exporters write -1 or "?" for a size that may vary, and two of those may differ.
            if size.dim_value < 0 or size.dim_param == "?":
                size.Clear()
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as cause:
        raise InputError(f"The model is not valid: {one_line(cause)}. Export it again.") from cause
    _copy_types(inferred.graph, model.graph)


def _without_data(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not is_bulky(tensor):
        return tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor("unread", 0, None, tensor.dtype, shape=shape, name=tensor.name or "")


def _copy_types(source: onnx.GraphProto, graph: ir.Graph) -> None:
    types = {info.name: info.type for info in (*source.value_info, *source.output)}
    for proto, node in zip(source.node, graph, strict=True):
        for value in node.outputs:
            if (found := types.get(value.name or "")) is not None and not is_map(found):
                value.type = ir.serde.deserialize_type_proto_for_type(found) or value.type
                shape = ir.serde.deserialize_type_proto_for_shape(found)
                if shape is not None:
                    value.shape = ir.Shape([None if _is_made_up(size) else size for size in shape])
        for attribute in proto.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _copy_types(attribute.g, node.attributes[attribute.name].as_graph())


def _is_made_up(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else (size.value or "").startswith("unk__")
