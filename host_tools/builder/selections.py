"""Finds what to judge in a model that ends by picking winners.

One near tie reorders the whole result of an ArgMax, TopK or NMS, so even a sound model's result is
far from the original's. The tensors that go into that step say how sound the model is.
"""

import onnx_ir as ir

_SELECTIONS = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression"}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "Attention"}
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def judged_values(graph: ir.Graph) -> list[ir.Value]:
    """The outputs, with those that a final selection decides replaced by what feeds it."""
    before_a_layer: set[ir.Node] = set()
    for node in reversed(graph):
        if any(_is_layer(reader) or reader in before_a_layer for reader in node.successors()):
            before_a_layer.add(node)
    selecting: dict[ir.Node | None, None] = {}
    varying = set(graph.inputs)
    for node in graph:
        has_body = any(attr.type == ir.AttributeType.GRAPH for attr in node.attributes.values())
        if node.op_type != "Shape" and (has_body or varying.intersection(node.inputs)):
            varying.update(node.outputs)
        is_final = node.op_type in _SELECTIONS and node not in before_a_layer
        if is_final or any(writer in selecting for writer in node.predecessors()):
            selecting[node] = None
    feeding = [
        value
        for node in selecting
        if node is not None
        for value in node.inputs
        if value in varying and value is not None and value.dtype in _FLOATS
        if not value.is_graph_input() and value.producer() not in selecting
    ]
    if not feeding:
        return list(graph.outputs)
    kept = [value for value in graph.outputs if value.producer() not in selecting]
    return list(dict.fromkeys([*kept, *feeding]))


def _is_layer(node: ir.Node) -> bool:
    """A product with a small constant, such as corners from centres, is still post-processing."""
    if node.op_type not in _LAYERS:
        return False
    weights = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
    return weights is None or weights.size > 16
