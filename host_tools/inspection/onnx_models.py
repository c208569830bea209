"""Describes an ONNX model without reading its large weights."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.graph.analysis.quantized import is_quantized
from host_tools.graph.files.loading import load_model, size_of
from host_tools.graph.inlining import inline_functions
from host_tools.graph.shapes import refresh_shapes, to_shape
from host_tools.graph.specs import describe, dimensions, dtype_name
from host_tools.graph.surgery.batching import find_batch
from host_tools.graph.walking import ancestry, bodies, constants, count_operators, operator_name
from host_tools.graph.weights import in_memory, tensor_attributes, tensor_bytes
from host_tools.inspection.onnx_work import multiply_adds
from host_tools.inspection.report import (
    SHOWN_VALUES,
    UNREAD,
    ModelReport,
    NodeDetail,
    OperatorTally,
    Quantization,
    TensorDetail,
)
from sdk.interface import format_shape


def describe_onnx(model: ir.Model, nodes: bool) -> ModelReport:
    """Describe `model`, and update its shapes in place."""
    refresh_shapes(model)
    tally = _tally(model)
    return ModelReport(
        format="onnx",
        size=size_of(model),
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        ir_version=model.ir_version,
        inputs=tuple(map(describe, model.graph.inputs)),
        outputs=tuple(map(describe, model.graph.outputs)),
        metadata=dict(model.metadata_props),
        operators=tally.rows(),
        totals=tally.totals(),
        weight_bytes_by_type=dict(tally.bytes_by_type.most_common()),
        nodes=tuple(_all_nodes(model)) if nodes else None,
    )


def _tally(original: ir.Model) -> OperatorTally:
    model = load_model(original)
    inline_functions(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    tally = OperatorTally()
    tally.counts = count_operators(model)
    constant = constants(model.graph)
    seen: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        if constant.issuperset(node.outputs):
            continue
        # Weights count for the operator that they reach through DequantizeLinear and the like.
        between, weights = ancestry((v for v in node.inputs if v and v in constant), stop=seen)
        _add_weights(tally, operator_name(node), weights, seen)
        seen.update(value for each in between for value in each.outputs)
        tally.quantized[operator_name(node)] += is_quantized(node, constant)
    for graph in model.graphs():
        _add_weights(tally, UNREAD, list(graph.initializers.values()), seen)
    if _set_free_batch_to_one(model) or original.functions:
        refresh_shapes(model)
    tally.multiply_adds, tally.uncounted = multiply_adds(model)
    return tally


def _add_weights(
    tally: OperatorTally, operator: str, values: list[ir.Value], seen: set[ir.Value]
) -> None:
    for value in values:
        if value not in seen and (tensor := value.const_value) is not None:
            # 64-bit integers are shapes and indices.
            parameters = 0 if tensor.dtype == ir.DataType.INT64 else tensor.size
            tally.add_weight(operator, dtype_name(tensor.dtype), tensor_bytes(tensor), parameters)
        seen.add(value)


def _set_free_batch_to_one(model: ir.Model) -> bool:
    if not any(value.shape for value in model.graph.inputs):
        return False
    batch = find_batch(model)
    if isinstance(batch.size, int):
        return False
    for value in model.graph.inputs:
        if value.name in batch.axes:
            sizes = list(dimensions(value.shape) or ())
            sizes[batch.axes[value.name]] = 1
            value.shape = to_shape(sizes)
    return True


def _all_nodes(model: ir.Model) -> Iterator[NodeDetail]:
    yield from _nodes(model.graph, None)
    for function in model.functions.values():
        yield from _nodes(function.graph, f"function {function.name}")


def _nodes(graph: ir.Graph, inside: str | None) -> Iterator[NodeDetail]:
    for node in graph:
        if node.op_type == "Constant" and tensor_attributes(node):
            continue  # It shows as a weight of the nodes that read it.
        yield NodeDetail(
            node.name or "",
            operator_name(node),
            inside,
            {name: _attribute(attribute) for name, attribute in node.attributes.items()},
            tuple(_tensor(value) for value in node.inputs),
            tuple(_tensor(value) for value in node.outputs),
        )
        for body in bodies(node):
            role = next((a.name for a in node.attributes.values() if a.value is body), "body")
            yield from _nodes(body, f"{role} of {node.name}")


def _attribute(attribute: ir.Attr) -> object:
    def plain(value: object) -> object:
        if isinstance(value, ir.Graph):
            return f"a graph of {len(value)} nodes"
        if isinstance(value, ir.TensorProtocol):
            shape = format_shape(tuple(value.shape.numpy()))
            return _few_values(value) or f"{dtype_name(value.dtype)} {shape}"
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, bytes):
            return f"{len(value)} bytes"
        return value if isinstance(value, int | float | str) else str(value)

    return f"@{attribute.ref_attr_name}" if attribute.is_ref() else plain(attribute.value)


def _tensor(value: ir.Value | None) -> TensorDetail | None:
    if value is None or not value.name:
        return None
    spec, weight = describe(value), _weight(value)
    few = None if weight is None else _few_values(weight)
    return TensorDetail(spec.name, spec.dtype, spec.shape, weight is not None, few, _scaling(value))


def _weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None or value.const_value is not None:
        return None if value is None else value.const_value
    producer = value.producer()
    held = tensor_attributes(producer) if producer and producer.op_type == "Constant" else []
    return held[0].as_tensor() if held else None


def _few_values(tensor: ir.TensorProtocol) -> tuple[object, ...] | None:
    if tensor.size > SHOWN_VALUES or tensor.dtype.numpy().kind not in "biuf":
        return None
    return tuple(tensor.numpy().ravel().tolist())


def _scaling(value: ir.Value) -> Quantization | None:
    """Return the scale and zero point that a neighbouring node applies to an integer tensor."""
    places = [(node, i + 1) for node, i in value.uses() if _is_scaled_input(node, i)]
    producer = value.producer()
    if producer is not None and producer.op_type == "QuantizeLinear":
        places.append((producer, 1))
    elif producer is not None and producer.op_type in ("QLinearConv", "QLinearMatMul"):
        places.append((producer, 6))
    for node, first in places:
        scale, zero = (_weight(v) for v in (*node.inputs[first:], None, None)[:2])
        if scale is not None:
            # Read into memory, since Windows cannot remove a bundle's unpacked weights while they
            # are mapped.
            scales = tuple(map(float, in_memory(scale).numpy().flat))
            zeros = [0] * len(scales) if zero is None else map(int, in_memory(zero).numpy().flat)
            axis = node.attributes.get_int("axis", 0 if node.op_type == "QLinearConv" else 1)
            return Quantization(scales, tuple(zeros), axis if len(scales) > 1 else None)
    return None


def _is_scaled_input(node: ir.Node, index: int) -> bool:
    if node.op_type in ("QLinearConv", "QLinearMatMul"):
        return index in (0, 3)
    return node.op_type == "DequantizeLinear" and index == 0
