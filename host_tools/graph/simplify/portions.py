"""Shows a large model's weights to an optimizer a portion at a time.

onnxsim and onnxslim hold about seven copies of every weight that they see. A weight is hidden from
them by making it an input.
"""

import gc
from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir

from host_tools.graph.analysis.fingerprints import tensor_fingerprint
from host_tools.graph.files.saving import serialize
from host_tools.graph.maps import remove_map_types
from host_tools.graph.walking import reads
from host_tools.graph.weights import (
    detached,
    is_large,
    replace_tensors,
    value_bytes,
    weights_to_inputs,
)
from sdk.limits import MIB

# The limit for all portions together, since a weight that an optimizer changes stays in memory.
MAX_VISIBLE_BYTES = 512 * MIB
# A portion has this size, or a share of a larger model. Each costs a pass over the whole graph.
PORTION_BYTES = 64 * MIB
_PORTION_SHARE = 1 / 5

Optimize = Callable[[onnx.ModelProto], onnx.ModelProto]


def through_protobuf(model: ir.Model, optimize: Optimize) -> ir.Model:
    """Return the result of `optimize`. `model` is modified, and must not be used again."""
    oversized = {value.name for value in _oversized_weights(model)}
    if not oversized and _fits_one_portion(model):
        return _optimized(model, optimize)
    for shown in _portions(model, oversized):
        hidden = {value.name for value in _large_weights(model)} - shown
        model = _with_hidden(model, hidden | oversized, optimize)
        gc.collect()  # The last portion's copies hang in reference cycles.
    return model


def merge_equal_weights(model: ir.Model) -> None:
    """Merge equal large weights, which an optimizer would miss in different portions."""
    if _fits_one_portion(model):
        return
    first: dict[bytes, ir.Value] = {}
    for value in _large_weights(model):
        assert value.const_value is not None
        if (kept := first.setdefault(tensor_fingerprint(value.const_value), value)) is not value:
            value.replace_all_uses_with(kept)
            model.graph.initializers.pop(value.name or "")


def left_unfolded(model: ir.Model) -> list[ir.Value]:
    """Return the weights that would have been folded, but were too large to show."""

    def is_foldable(node: ir.Node) -> bool:
        return node.op_type != "DequantizeLinear" and all(v.is_initializer() for v in reads(node))

    return [each for each in _oversized_weights(model) if any(map(is_foldable, each.consumers()))]


def _optimized(model: ir.Model, optimize: Optimize) -> ir.Model:
    proto = optimize(onnx.load_from_string(serialize(model)))
    remove_map_types(proto.graph)
    return ir.from_proto(proto)


def _with_hidden(model: ir.Model, names: set[str | None], optimize: Optimize) -> ir.Model:
    weights = model.graph.initializers
    hidden = weights_to_inputs(model.graph, (v for v in weights.values() if v.name in names))
    before = {value.name: value.const_value for value in _large_weights(model)}

    def kept(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        old = before.get(tensor.name)
        return old if old is not None and _are_equal(old, tensor) else detached(tensor)

    result = _optimized(model, optimize)
    replace_tensors(result, kept)
    for value in [value for value in result.graph.inputs if value.name in hidden]:
        result.graph.inputs.remove(value)
        value.const_value = hidden[value.name or ""]
        result.graph.register_initializer(value)
    return result


def _portions(model: ir.Model, oversized: set[str | None]) -> list[set[str | None]]:
    """Group the weights in running order. Portions overlap, since neighbours get fused."""
    limit, large = _portion_limit(model), set(_large_weights(model))
    in_order = dict.fromkeys(value for node in model.graph for value in reads(node))
    portions: list[list[ir.Value]] = [[]]
    for value in (each for each in in_order if each in large and each.name not in oversized):
        if _size([*portions[-1], value]) > limit:
            overlap = portions[-1][-2:]
            portions.append(overlap if _size([*overlap, value]) <= limit / 2 else [])
        portions[-1].append(value)
    return [{value.name for value in portion} for portion in portions]


def _oversized_weights(model: ir.Model) -> list[ir.Value]:
    """Return the weights never shown: those above a portion, and more until the rest fit."""
    weights = sorted(model.graph.initializers.values(), key=value_bytes)
    limit, excess = _portion_limit(model), _size(weights) - MAX_VISIBLE_BYTES
    hidden = []
    while weights and (excess > 0 or value_bytes(weights[-1]) > limit):
        hidden.append(weights.pop())
        excess -= value_bytes(hidden[-1])
    return hidden


def _large_weights(model: ir.Model) -> list[ir.Value]:
    weights = (each for each in model.graph.initializers.values() if not each.is_graph_output())
    return [each for each in weights if each.const_value is not None and is_large(each.const_value)]


def _fits_one_portion(model: ir.Model) -> bool:
    return _size(model.graph.initializers.values()) <= PORTION_BYTES


def _portion_limit(model: ir.Model) -> float:
    return max(PORTION_BYTES, _size(model.graph.initializers.values()) * _PORTION_SHARE)


def _size(weights: Iterable[ir.Value]) -> int:
    return sum(map(value_bytes, weights))


def _are_equal(one: ir.TensorProtocol, other: ir.TensorProtocol) -> bool:
    return tensor_fingerprint(one) == tensor_fingerprint(other)
