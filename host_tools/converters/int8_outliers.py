"""Takes a matrix product's few outsized input channels around it, in float.

All of a tensor shares one int8 scale. In transformers a handful of channels are tens of times
larger than the others, and leave those with a few steps each (the finding of LLM.int8).
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.converters.int8_edits import data_of
from host_tools.converters.int8_probe import channel_peaks
from host_tools.converters.int8_rounding import owns_weights
from sdk.interface import Array, Tensors

# Against the peak of the median channel: what makes a layer worth the extra steps, and an outlier.
_LOPSIDED = 8
_OUTSIZED = 3
# The float product stays a sliver of the work.
_MOST_CHANNELS = 16
_MOST_SHARE = 1 / 16


def bypass_outliers(model: ir.Model, samples: Sequence[Tensors], folder: Path) -> list[ir.Node]:
    """Rewrite `model` in place, with the same answers. Returns the products to leave in float."""
    layers = [node for node in model.graph if node.op_type == "MatMul" and owns_weights(node)]
    if not (layers and samples):
        return []
    peaks = channel_peaks(model, map(data_of, layers), samples, folder, axis=-1)
    outliers = [(node, _outliers(peaks[data_of(node)])) for node in layers]
    bypasses = [_bypass(model.graph, node, found) for node, found in outliers if len(found)]
    common.NameFixPass()(model)
    return bypasses


def _outliers(peaks: Array) -> Array:
    usual = np.median(peaks)
    most = min(_MOST_CHANNELS, int(len(peaks) * _MOST_SHARE))
    largest = np.argsort(-peaks, kind="stable")[: most if peaks.max() > _LOPSIDED * usual else 0]
    return np.sort(largest[peaks[largest] > _OUTSIZED * usual])


def _bypass(graph: ir.Graph, node: ir.Node, channels: Array) -> ir.Node:
    """x @ w becomes (x * others) @ w + x[..., channels] @ w[channels]."""
    activations, weights = node.inputs
    assert activations is not None and weights is not None and weights.const_value is not None
    matrix, (result,) = weights.const_value.numpy(), node.outputs
    others = np.ones(len(matrix), np.float32)
    others[channels] = 0

    def constant(role: str, array: Array) -> ir.Value:
        name = f"{weights.name}/{role}"
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        graph.register_initializer(value)
        return value

    def step(op_type: str, inputs: list[ir.Value], **attributes: int) -> ir.Node:
        added = ir.node(op_type, inputs, attributes, name=f"{node.name}/{op_type}_outliers")
        added.outputs[0].type = activations.type
        return added

    masked = step("Mul", [activations, constant("others", others)])
    picked = step("Gather", [activations, constant("outliers", channels.astype(np.int64))], axis=-1)
    small = step("MatMul", [picked.outputs[0], constant("outlier_weights", matrix[channels])])
    large = step("MatMul", [masked.outputs[0], weights])
    total = step("Add", [large.outputs[0], small.outputs[0]])
    weights.const_value = ir.tensor(matrix * others[:, None], name=weights.name)
    steps = [masked, picked, small, large, total]
    ir.convenience.replace_nodes_and_values(graph, node, [node], steps, [result], total.outputs)
    return small
