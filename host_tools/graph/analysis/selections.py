"""Finds what to judge in a model that ends by picking winners.

One near tie reorders the whole result of an ArgMax, TopK or NMS, so even a sound model's result is
far from the original's. The tensors that go into that step say how sound the model is.
"""

import onnx_ir as ir

from host_tools.graph.walking import bodies, reads

_SELECTIONS = {"ArgMax", "ArgMin", "TopK", "Multinomial", "NonMaxSuppression"}
_LAYERS = {
    "Attention", "Conv", "ConvInteger", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm",
    "LSTM", "MatMul", "MatMulInteger", "QLinearConv", "QLinearMatMul", "RNN",
}  # fmt: skip
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# A product with more weights is a layer, and no post-processing.
MOST_TAIL_WEIGHTS = 16


def selecting_nodes(graph: ir.Graph) -> dict[ir.Node | None, None]:
    """Each final selection and all that follows it, in the graph's order. These stay in float."""
    before_a_layer: set[ir.Value] = set()
    for node in reversed(graph):
        if _is_layer(node) or before_a_layer.intersection(node.outputs):
            before_a_layer.update(reads(node))
    selecting: dict[ir.Node | None, None] = {}
    for node in graph:
        is_final = node.op_type in _SELECTIONS and before_a_layer.isdisjoint(node.outputs)
        if is_final or any(writer in selecting for writer in node.predecessors()):
            selecting[node] = None
    return selecting


def judged_values(graph: ir.Graph) -> list[ir.Value]:
    """The outputs, with those that a final selection decides replaced by what feeds it."""
    selecting, varying = selecting_nodes(graph), set(graph.inputs)
    for node in graph:
        if node.op_type != "Shape" and varying.intersection(reads(node)):
            varying.update(node.outputs)
    feeding = [
        value
        for node in selecting
        if node is not None
        for value in reads(node)
        if value in varying and value.dtype in _FLOATS
        if not value.is_graph_input() and value.producer() not in selecting
    ]
    if not feeding:
        return list(graph.outputs)
    kept = [value for value in graph.outputs if value.producer() not in selecting]
    return list(dict.fromkeys([*kept, *feeding]))


def _is_layer(node: ir.Node) -> bool:
    """A product with a small constant, such as corners from centres, is still post-processing."""
    if node.domain not in ("", "ai.onnx.ml"):  # A function or custom operator may hold anything.
        return True
    if node.op_type not in _LAYERS:
        return any(_is_layer(inner) for body in bodies(node) for inner in body)
    factor = node.inputs[1] if node.op_type in ("Gemm", "MatMul", "Conv") else None
    weights = ir.convenience.get_const_tensor(factor) if factor else None
    return weights is None or weights.size > MOST_TAIL_WEIGHTS
