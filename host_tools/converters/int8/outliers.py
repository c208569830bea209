"""Routes a matrix product's few outsized input channels around it, in float.

All of a tensor shares one int8 scale. In transformers a handful of channels are tens of times
larger than the others, and leave those with a few steps each (the finding of LLM.int8).
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from host_tools.converters.editor import Editor, constant_of, data_of, sole_reader, weights_of
from host_tools.converters.int8.calibration.activations import channel_peaks
from host_tools.converters.int8.rounding import owns_weights
from sdk.interface import Array, Tensors

# In multiples of the median channel's peak: when a layer needs a bypass, and what is an outlier.
_LOPSIDED = 8
_OUTSIZED = 3
# The float product stays a sliver of the work.
_MAX_CHANNELS = 16
_MAX_SHARE = 1 / 16


def bypass_outliers(model: ir.Model, samples: Sequence[Tensors], folder: Path) -> list[ir.Node]:
    """Rewrite `model` in place, with the same answers. Returns the products to leave in float."""
    layers = [node for node in model.graph if node.op_type == "MatMul" and owns_weights(node)]
    if not (layers and samples):
        return []
    peaks = channel_peaks(model, map(data_of, layers), samples, folder, axis=-1)
    edit = Editor(model)
    bypasses: list[ir.Node] = []
    # Collect the readers first, since a bypass hands them another tensor.
    readers = defaultdict(list)
    for node in layers:
        readers[data_of(node)].append(node)
    for value, found in peaks.items():
        if len(channels := _outliers(found)):
            bypasses += _bypass(edit, readers[value], channels)
    return bypasses


def _outliers(peaks: Array) -> Array:
    usual = np.median(peaks)
    most = min(_MAX_CHANNELS, int(len(peaks) * _MAX_SHARE))
    largest = np.argsort(-peaks, kind="stable")[: most if peaks.max() > _LOPSIDED * usual else 0]
    return np.sort(largest[peaks[largest] > _OUTSIZED * usual])


def _bypass(edit: Editor, layers: Sequence[ir.Node], channels: Array) -> Iterator[ir.Node]:
    """x @ w becomes (x * others) @ w + x[..., channels] @ w[channels]."""
    first, x = layers[0], data_of(layers[0])
    others = np.ones(len(weights_of(first)), np.float32)
    others[channels] = 0
    masked = edit.before(first, "Mul", [x, edit.constant("others", others)], f"{x.name}_usual")
    indices = edit.constant("outliers", channels.astype(np.int64))
    picked = edit.before(first, "Gather", [x, indices], f"{x.name}_outsized", axis=-1)
    masked.type = picked.type = x.type
    for node in layers:
        matrix, stem = weights_of(node), f"{node.name}_outliers"
        node.replace_input_with(0, masked)
        edit.set_constant(node, 1, matrix * others[:, None])
        # The int8 kernel adds a bias for free, if nothing comes between.
        plus = sole_reader(node.outputs[0])
        is_bias = (
            plus and plus.op_type == "Add" and any(constant_of(v) is not None for v in plus.inputs)
        )
        last = plus if plus and is_bias else node
        small = edit.node("MatMul", [picked, edit.constant(stem, matrix[channels])], stem)
        total = edit.node("Add", [last.outputs[0], small.outputs[0]], stem)
        edit.graph.insert_after(last, [small, total])
        edit.take_over(last.outputs[0], total.outputs[0], but=[total])
        for part in (node.outputs[0], last.outputs[0]):
            edit.mark_changed(part)
        yield small
