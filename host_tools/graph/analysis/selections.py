"""Finds the tensors to check in a model that ends with an ArgMax, TopK or NMS.

One near tie reorders the whole result of such a step, so even an accurate variant's result can be
far from the original's. The step's inputs, the judged tensors, show how accurate the variant is.
"""

import onnx_ir as ir

from host_tools.graph.walking import bodies, reads

_SELECTIONS = {"ArgMax", "ArgMin", "TopK", "Multinomial", "NonMaxSuppression"}
_LAYERS = {
    "Attention", "Conv", "ConvInteger", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm",
    "LSTM", "MatMul", "MatMulInteger", "QLinearConv", "QLinearMatMul", "RNN",
}  # fmt: skip
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# A product with more weights than this is a layer, not post-processing.
MAX_TAIL_WEIGHTS = 16


def selecting_nodes(graph: ir.Graph) -> dict[ir.Node | None, None]:
    """Return each final selection and all that follows it, in order. These stay in float."""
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
    """Return the outputs, with those after a final selection replaced by its inputs."""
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
    """Whether a node is a layer. A product with a small constant is still post-processing."""
    if node.domain not in ("", "ai.onnx.ml"):  # A function or custom operator may hold anything.
        return True
    if node.op_type not in _LAYERS:
        return any(_is_layer(inner) for body in bodies(node) for inner in body)
    factor = node.inputs[1] if node.op_type in ("Gemm", "MatMul", "Conv") else None
    weights = ir.convenience.get_const_tensor(factor) if factor else None
    return weights is None or weights.size > MAX_TAIL_WEIGHTS
