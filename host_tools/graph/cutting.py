"""Cuts a model out of another's nodes, and divides a graph into regions of bounded size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from host_tools.graph.files.saving import ALIGNMENT
from host_tools.graph.naming import fresh_tensor_names
from host_tools.graph.walking import ancestry, bodies, constants, reads
from host_tools.graph.weights import tensor_bytes

# Bounds on the tags and lengths around a message, and on the fields that place an external weight.
_FRAME_BYTES = 16
_PLACEMENT_BYTES = 128 + ALIGNMENT


@dataclass(frozen=True)
class Region:
    """Nodes in running order, with the values that enter and leave them."""

    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]


def region_between(
    graph: ir.Graph, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> Region:
    needed = set(ancestry(outputs, stop=set(inputs))[0])
    return Region([node for node in graph if node in needed], inputs, outputs)


def cut(model: ir.Model, region: Region) -> ir.Model:
    """Return a model of one region, with the weights and functions it needs, and all metadata."""
    given = set(region.inputs)
    used = [*(value for node in region.nodes for value in reads(node)), *region.outputs]
    graph = ir.GraphView(
        region.inputs,
        region.outputs,
        nodes=region.nodes,
        initializers=[v for v in dict.fromkeys(used) if v.is_initializer() and v not in given],
        doc_string=model.graph.doc_string,
        opset_imports=dict(model.opset_imports),
        name=model.graph.name or "main",
        metadata_props=dict(model.graph.metadata_props),
    ).clone()
    functions = [function.clone() for function in _called(model, region.nodes)]
    part = with_header_of(model, graph, functions)
    _prefer_inputs(part)
    return part


def with_header_of(model: ir.Model, graph: ir.Graph, functions: Iterable[ir.Function]) -> ir.Model:
    return ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=list(functions),
        metadata_props=dict(model.metadata_props),
    )


def _called(model: ir.Model, nodes: Iterable[ir.Node]) -> list[ir.Function]:
    found = set()
    pending = list(nodes) if model.functions else []
    while pending:
        node = pending.pop()
        pending += (child for body in bodies(node) for child in body)
        key = node.op_identifier()
        if key in model.functions and key not in found:
            found.add(key)
            pending += model.functions[key]
    return [function for key, function in model.functions.items() if key in found]


def _prefer_inputs(part: ir.Model) -> None:
    """Where a node is kept for one output while another of its outputs is given, use the given."""
    inputs = {value.name: value for value in part.graph.inputs}
    for value in inputs.values():
        value.const_value = None
    doubles = [value for node in part.graph for value in node.outputs if value.name in inputs]
    if doubles:
        fresh = fresh_tensor_names(part)
        for value in doubles:
            value.replace_all_uses_with(inputs[value.name], replace_graph_outputs=True)
            value.name = fresh.like(f"{value.name}_unused")


def divide(model: ir.Model, budget: int) -> list[Region]:
    """Divide the graph into consecutive regions, of at most `budget` bytes where possible.

    A weight, and whatever is computed from weights alone, goes with every region that reads it.
    """
    graph = model.graph
    constant = constants(graph)
    live = set(ancestry(graph.outputs)[0])
    steps = [node for node in graph if node in live and not constant.issuperset(node.outputs)]
    # Outputs that no step computes are weights or inputs, handed through by the last region.
    leftover = [v for v in dict.fromkeys(graph.outputs) if v in constant or v.producer() is None]

    runs: list[set[ir.Node | ir.Value]] = [set()]
    used = 0
    order: list[ir.Node | ir.Value] = [*steps, *leftover]
    for step in order:
        added = _needs(step, constant, runs[-1])
        size = sum(_stored_bytes(model, item) for item in added)
        if runs[-1] and used + size > budget:
            added = _needs(step, constant, set())
            runs.append(set())
            used, size = 0, sum(_stored_bytes(model, item) for item in added)
        runs[-1] |= added
        used += size
    return _regions(graph, runs, constant, leftover)


def _needs(
    step: ir.Node | ir.Value, constant: set[ir.Value], held: set[ir.Node | ir.Value]
) -> set[ir.Node | ir.Value]:
    """Return what a region that already has `held` must add in order to run `step`."""
    added: set[ir.Node | ir.Value] = set()
    pending = [step]
    while pending:
        item = pending.pop()
        if item in held or item in added:
            continue
        added.add(item)
        if isinstance(item, ir.Node):
            pending += [*reads(item), *item.outputs]
        elif item in constant and (producer := item.producer()) is not None:
            pending.append(producer)
    return added


def _regions(
    graph: ir.Graph,
    runs: list[set[ir.Node | ir.Value]],
    constant: set[ir.Value],
    leftover: list[ir.Value],
) -> list[Region]:
    position = {node: index for index, node in enumerate(graph)}
    wanted, unplaced = set(graph.outputs), dict.fromkeys(leftover)
    regions = []
    for run in reversed(runs):
        nodes = sorted(
            (item for item in run if isinstance(item, ir.Node)), key=position.__getitem__
        )
        handed = [value for value in unplaced if value in run]
        unplaced = {value: None for value in unplaced if value not in run}
        made = [value for node in nodes for value in node.outputs if value not in constant]
        read = dict.fromkeys([*(value for node in nodes for value in reads(node)), *handed])
        inputs = [value for value in read if value not in constant and value.producer() not in run]
        regions.append(Region(nodes, inputs, [v for v in made if v in wanted] + handed))
        wanted.update(inputs)
    return regions[::-1]


def _stored_bytes(model: ir.Model, item: ir.Node | ir.Value) -> int:
    """An upper bound on what a node or a value adds to a saved model."""
    if isinstance(item, ir.Value):
        size: int = ir.serde.serialize_value(item).ByteSize() + _FRAME_BYTES
        if item.is_initializer() and item.const_value is not None:
            return 2 * size + tensor_bytes(item.const_value) + _PLACEMENT_BYTES
        return 2 * size if item.is_graph_input() and item.is_graph_output() else size
    texts = [item.name, item.op_type, item.domain, item.doc_string, *item.metadata_props.keys()]
    texts += [*item.metadata_props.values(), *(v.name for v in (*item.inputs, *item.outputs) if v)]
    size = _FRAME_BYTES + sum(len(text.encode()) + 4 for text in texts if text)
    for attribute in item.attributes.values():
        if attribute.is_ref() or attribute.type == ir.AttributeType.GRAPH:
            size += len(attribute.name) + 4 * _FRAME_BYTES
        elif attribute.type == ir.AttributeType.TENSOR:
            tensor = attribute.as_tensor()
            size += tensor_bytes(tensor) + len(tensor.name or "") + _PLACEMENT_BYTES
        else:
            size += ir.serde.serialize_attribute(attribute).ByteSize() + 4
    function = model.functions.get(item.op_identifier())
    for body in [*bodies(item), *([function.graph] if function else [])]:
        values = [*body.inputs, *body.initializers.values(), *(v for n in body for v in n.outputs)]
        inner: list[ir.Node | ir.Value] = [*body, *values]
        size += len(body.name or "") + sum(_stored_bytes(model, child) for child in inner)
    return size
