"""Evens out the channels of the tensors between convolutions, without changing the answers.

A tensor has one int8 scale, so a channel of small values gets few steps. The convolutions that
write the channel can scale it up, if those that read it scale it down again. That costs no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from host_tools.converters.editor import Editor, constant_of, is_gate, operand, weights_of
from host_tools.converters.int8.calibration.activations import channel_peaks
from host_tools.converters.int8.preparing import has_weights
from sdk.interface import Array, Tensors

# Each of these passes on a channel's positive factor.
_CHANNELWISE = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool")
# The gain is limited, since a channel that is small on the samples may be large on the next input.
_MAX_GAIN = 16
_DEPTHWISE_STRENGTH = 0.75


@dataclass
class _Stream:
    """Tensors whose channels can only be scaled together, such as a chain of residual sums."""

    values: list[ir.Value] = field(default_factory=list)
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    # True if another kind of node writes or reads one of the tensors, so that none can be scaled.
    is_pinned: bool = False


def balance_channels(
    model: ir.Model, samples: Sequence[Tensors], strength: float, folder: Path
) -> None:
    """Rescale channels in place. `strength` is the share of unevenness that moves into weights."""
    streams = [stream for stream in _streams(model.graph) if not stream.is_pinned]
    # What a Relu cuts off is never quantized.
    watched = [
        [v for v in stream.values if any(reader.op_type != "Relu" for reader in v.consumers())]
        for stream in streams
    ]
    if not streams:
        return
    everything = [value for values in watched for value in values]
    peaks = channel_peaks(model, everything, samples, folder, axis=1)
    editor = Editor(model)
    for stream, values in zip(streams, watched, strict=True):
        found = [peaks[value] for value in values]
        if len({len(peak) for peak in found}) == 1 and np.isfinite(found).all():
            _amplify(editor, stream, _gains(stream, found, strength))


def _gains(stream: _Stream, peaks: Sequence[Array], strength: float) -> Array:
    shares = np.max([peak / max(peak.max(), 1e-30) for peak in peaks], axis=0)
    # A depthwise convolution has a scale for each channel, so uneven weights do it no harm.
    is_depthwise = all(weights_of(node).shape[1] == 1 for node in stream.readers)
    power = max(strength, _DEPTHWISE_STRENGTH) if is_depthwise else strength
    return np.asarray(np.maximum(shares, 1 / _MAX_GAIN) ** -power, np.float32)


def _amplify(editor: Editor, stream: _Stream, gains: Array) -> None:
    for value in stream.values:
        editor.mark_changed(value)
    for node in stream.writers:
        weights = weights_of(node)
        editor.set_constant(node, 1, weights * gains.reshape(-1, *[1] * (weights.ndim - 1)))
        if (bias := constant_of(operand(node, 2))) is not None:
            editor.set_constant(node, 2, bias * gains)
    for node in stream.readers:
        weights, groups = weights_of(node), node.attributes.get_int("group", 1) or 1
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        editor.set_constant(
            node, 1, (grouped / gains.reshape(groups, 1, -1, 1)).reshape(weights.shape)
        )


def _streams(graph: ir.Graph) -> list[_Stream]:
    streams: list[_Stream] = []
    seen: set[ir.Value] = set()
    for node in graph:
        if _is_convolution(node) and node.outputs[0] not in seen:
            streams.append(_stream_of(node.outputs[0], graph))
            seen.update(streams[-1].values)
    return streams


def _stream_of(start: ir.Value, graph: ir.Graph) -> _Stream:
    stream, seen = _Stream([start]), {start}
    for value in stream.values:  # The list grows during the loop.
        writer, linked = value.producer(), []
        if writer and _is_convolution(writer):
            stream.writers.append(writer)
        elif writer and (carried := _carried(writer)):
            linked += carried
        else:
            stream.is_pinned = True
        for reader, index in value.uses():
            if reader.graph is graph and index == 0 and _is_convolution(reader):
                stream.readers.append(reader)
            elif reader.graph is graph and value in _carried(reader):
                linked.append(reader.outputs[0])
            else:
                stream.is_pinned = True
        stream.is_pinned |= value.is_graph_output()
        stream.values += [other for other in dict.fromkeys(linked) if other not in seen]
        seen.update(linked)
    return stream


def _carried(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose scale factor the node passes on to its one output."""
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or len(node.outputs) != 1:
        return []
    if node.op_type in _CHANNELWISE:
        return inputs
    ranks = {len(value.shape) if value.shape is not None else None for value in inputs}
    if node.op_type == "Add" and len(ranks) == 1 and None not in ranks:
        return inputs
    if node.op_type == "Mul":
        others = [value for value in inputs if not is_gate(value)]
        return others if len(others) == 1 and len(ranks) == 1 else []
    return []


def _is_convolution(node: ir.Node) -> bool:
    bias = operand(node, 2)
    is_plain = bias is None or bias.const_value is not None
    return node.op_type == "Conv" and not node.domain and has_weights(node) and is_plain
