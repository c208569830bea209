"""Finds the states of recurrent layers, and their batch axis, which is axis 1 in each."""

from pathlib import Path

import onnx_ir as ir

from host_tools.graph.files.loading import load_model
from host_tools.graph.shapes import forget_shapes, infer_shapes
from host_tools.graph.specs import dimensions

LAYERS = ("LSTM", "GRU", "RNN")
# The indices of a layer's inputs.
LENGTHS, STATES = 4, (5, 6)
BATCH_AXES = {0: 1, LENGTHS: 0, **dict.fromkeys(STATES, 1)}
# The operators that exporters put between a model's state and each layer's part of it.
_REARRANGING = frozenset(
    {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather"}
)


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


def read_recurrence(path: Path) -> tuple[list[tuple[str, str]], dict[str, int]]:
    """Runs in the worker."""
    return recurrence_of(load_model(path))


def recurrence_of(model: ir.Model) -> tuple[list[tuple[str, str]], dict[str, int]]:
    return final_and_initial_states(model), recurrent_batch_axes(model)


def final_and_initial_states(model: ir.Model) -> list[tuple[str, str]]:
    """Pair each output that is the final state of some layers with the input that starts them."""
    initial: dict[ir.Value, set[ir.Value]] = {value: set() for value in model.graph.inputs}
    for node in filter(is_recurrent, model.graph.all_nodes()):
        # A layer that also reads backwards cannot go on where it stopped.
        if node.attributes.get_string("direction", "forward") == "forward":
            for given, final in zip(node.inputs[STATES[0] :], node.outputs[1:], strict=False):
                for source in _sources(given) & initial.keys():
                    initial[source].add(final)
    return [
        (output.name or "", fed.name or "")
        for output in model.graph.outputs
        for fed, finals in initial.items()
        if finals == _sources(output)
    ]


def _sources(value: ir.Value | None) -> set[ir.Value]:
    """Return the tensors whose values `value` only rearranges."""
    found, waiting, seen = set(), [value], set()
    while waiting:
        if (each := waiting.pop()) is None or each in seen:
            continue
        seen.add(each)
        node = each.producer()
        if node is not None and (node.op_type in _REARRANGING or node.op_type == "Concat"):
            waiting += node.inputs if node.op_type == "Concat" else node.inputs[:1]
        else:
            found.add(each)
    return found
