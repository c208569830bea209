"""Finds the batch axis of recurrent layers, which is axis 1 of the sequence and of each state."""

import onnx_ir as ir

from host_tools.graph.shapes import forget_shapes, infer_shapes
from host_tools.graph.specs import dimensions

LAYERS = ("LSTM", "GRU", "RNN")
# The indices of a layer's inputs.
LENGTHS, STATES = 4, (5, 6)
BATCH_AXES = {0: 1, LENGTHS: 0, **dict.fromkeys(STATES, 1)}


def is_recurrent(node: ir.Node | None) -> bool:
    return node is not None and node.op_type in LAYERS and not node.domain


def recurrent_batch_axes(model: ir.Model) -> dict[str, int]:
    """Return the batch axis of each input that is a layer's state, or a time-first sequence.

    Sizes cannot tell, since a state is often 1x1xH. So every axis gets a name, which shape
    inference carries to the layer.
    """
    if not any(map(is_recurrent, model.graph.all_nodes())):
        return {}
    traced = model.clone()
    forget_shapes(traced)
    places: dict[object, tuple[str, int]] = {}
    for value in traced.graph.inputs:
        if value.shape is not None:
            own = {f"{value.name}[{a}]": (value.name or "", a) for a in range(len(value.shape))}
            value.shape = ir.Shape(list(own))
            places.update(own.items())
    infer_shapes(traced)
    axes = {}
    for node in filter(is_recurrent, traced.graph.all_nodes()):
        for slot in (0, *STATES):
            given = node.inputs[slot] if slot < len(node.inputs) else None
            sizes = dimensions(given.shape) if given else None
            if sizes and len(sizes) == 3 and sizes[1] in places:
                name, axis = places[sizes[1]]
                if slot or (axis == 1 and places.get(sizes[0]) == (name, 0)):
                    axes[name] = axis
    return axes
