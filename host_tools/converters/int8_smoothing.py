"""Evens out the channels that go into matrix products, with the same answers.

It moves part of their unevenness into the weights (the method of SmoothQuant). That is done only
where it is free: where the step before, such as a layer norm, has a factor for each channel.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from host_tools.converters.int8_edits import (
    Editor,
    constant_of,
    data_of,
    operand,
    sole_reader,
    weights_of,
)
from host_tools.converters.int8_probe import channel_peaks
from host_tools.converters.int8_rounding import owns_weights
from sdk.interface import Tensors


def smooth_inputs(model: ir.Model, samples: Sequence[Tensors], folder: Path) -> None:
    readers: dict[ir.Value, list[ir.Node]] = {}
    for node in model.graph:
        if node.op_type == "MatMul" and owns_weights(node):
            readers.setdefault(data_of(node), []).append(node)
    factors = {value: _free_factors(value, layers) for value, layers in readers.items()}
    values = [value for value in readers if factors[value]]
    if not (values and samples):
        return
    edit = Editor(model)
    for value, peaks in channel_peaks(model, values, samples, folder, axis=-1).items():
        usual = np.median(peaks)
        if not (usual > 0 and np.isfinite(peaks).all()):
            continue
        gains = np.asarray(np.maximum(peaks / usual, 1) ** -0.5, np.float32)
        for node, index in factors[value]:
            edit.set_constant(node, index, constant_of(node.inputs[index]) * gains)
            edit.mark_changed(node.outputs[0])
        for node in readers[value]:
            edit.set_constant(node, 1, weights_of(node) / gains[:, None])


def _free_factors(value: ir.Value, layers: Sequence[ir.Node]) -> list[tuple[ir.Node, int]]:
    """The constants that scale `value` when they are scaled, if only `layers` would notice."""
    others = [node for node in value.consumers() if node not in layers and node.op_type != "Shape"]
    writer = value.producer()
    if others or writer is None or value.is_graph_output():
        return []
    if writer.op_type == "LayerNormalization":
        found = [(writer, index) for index in (1, 2) if operand(writer, index) is not None]
    elif writer.op_type == "Add" and (product := data_of(writer).producer()):
        is_affine = product.op_type == "Mul" and sole_reader(data_of(writer)) is writer
        found = [(writer, 1), (product, 1)] if is_affine else []
    else:
        found = [(writer, 1)] if writer.op_type == "Mul" else []
    width = (len(weights_of(layers[0])),)
    constants = [constant_of(node.inputs[index]) for node, index in found]
    return found if all(each is not None and each.shape == width for each in constants) else []
