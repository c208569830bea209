"""Rewrites parts of a model so that they run faster in int8. Every operator stays standard."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.converters.editor import (
    Editor,
    constant_of,
    data_of,
    operand,
    scalar_of,
    sole_reader,
    weights_of,
)
from host_tools.converters.int8.rounding import owns_weights

# Below these, the activation is zero, or nearer to it than any int8 step.
_GELU_FLOOR = -4.0
_SILU_FLOOR = -8.0
_HARD_SWISH_FLOOR = -3.0


def fuse_for_dynamic(model: ir.Model) -> None:
    edit = Editor(model)
    for node in _nodes(model, "MatMul"):
        _absorb_factor(node, edit)
    for node in _nodes(model, "Gelu"):
        node.attributes["approximate"] = ir.AttrString("approximate", "tanh")
    for gelu in _gelus(model):
        if gelu.gain == 1:
            _restate_with_tanh(gelu, edit)
    common.RemoveUnusedNodesPass()(model)


def fuse_for_static(model: ir.Model) -> dict[ir.Value, float]:
    """Rewrite `model`. Return the tensors whose values do not matter below a floor, with it."""
    edit = Editor(model)
    kinds = ((_gelus, _GELU_FLOOR), (_silus, _SILU_FLOOR), (_hard_swishes, _HARD_SWISH_FLOOR))
    floors = {each.source: floor for find, floor in kinds for each in find(model) if each.is_alone}
    for node in _nodes(model, "ReduceMean"):
        _restate_as_pool(node, edit)
    for node in _nodes(model, "AveragePool"):
        # Its int8 kernel refuses the attribute, even where that changes nothing.
        if set(node.attributes.get_ints("dilations", ())) == {1}:
            del node.attributes["dilations"]
    for node in _nodes(model, "Gemm"):
        _absorb_alpha(node, edit)
    for swish in _hard_swishes(model):
        _restate_with_clip(swish, edit)
    for node in _nodes(model, "Div"):
        # Only Mul has an int8 kernel.
        if scalar_of(node.inputs[1]) and all(each.op_type != "Erf" for each in node.successors()):
            step = _Steps(node, edit)
            step.finish(step("Mul", data_of(node), 1 / weights_of(node)))
    common.RemoveUnusedNodesPass()(model)
    return floors


class _Activation(NamedTuple):
    source: ir.Value
    last: ir.Node
    # Nothing else reads its source.
    is_alone: bool
    # What its result is multiplied by.
    gain: float = 1


class _Steps:
    """Writes the float32 nodes that replace `last`. A number stands for a constant."""

    def __init__(self, last: ir.Node, edit: Editor) -> None:
        self._last, self._edit, self._stem = last, edit, f"{last.outputs[0].name}_step"

    def __call__(self, op_type: str, *operands: object) -> ir.Value:
        inputs = [
            each
            if isinstance(each, ir.Value)
            else self._edit.constant(self._stem, np.asarray(each, np.float32))
            for each in operands
        ]
        result = self._edit.before(self._last, op_type, inputs, self._stem)
        result.dtype, result.shape = ir.DataType.FLOAT, self._last.outputs[0].shape
        return result

    def finish(self, result: ir.Value) -> None:
        """Replace the old node, keeping its names so that `edge compare --layers` can pair them."""
        if writer := result.producer():
            writer.name = self._last.name
        self._edit.replace(self._last, result)


def _nodes(model: ir.Model, op_type: str) -> list[ir.Node]:
    found = (node for node in model.graph if node.op_type == op_type and not node.domain)
    return [node for node in found if node.outputs[0].dtype == ir.DataType.FLOAT]


def _other_operand(node: ir.Node | None, op_type: str, value: ir.Value) -> ir.Value | None:
    if node is None or node.op_type != op_type or value not in node.inputs:
        return None
    return node.inputs[1 - node.inputs.index(value)]


def _is_near(value: ir.Value | None, number: float) -> bool:
    found = scalar_of(value)
    return found is not None and math.isclose(found, number, rel_tol=1e-4)


def _scaled_from(value: ir.Value | None, factor: float) -> ir.Value | None:
    """Return the tensor that gives `value` when multiplied by `factor`, if there is one."""
    writer = value.producer() if value else None
    if writer is None:
        return None
    if writer.op_type == "Div" and _is_near(writer.inputs[1], 1 / factor):
        return writer.inputs[0]
    pairs = (writer.inputs, writer.inputs[::-1]) if writer.op_type == "Mul" else ()
    return next((first for first, second in pairs if _is_near(second, factor)), None)


def _gelus(model: ir.Model) -> Iterator[_Activation]:
    """Find x * (1 + erf(x / sqrt(2))), which exporters halve before, halve after or not at all."""
    for erf in _nodes(model, "Erf"):
        source, plus = _scaled_from(data_of(erf), 0.5**0.5), sole_reader(erf.outputs[0])
        if not (source and plus and _is_near(_other_operand(plus, "Add", erf.outputs[0]), 1)):
            continue
        gate, gain = plus.outputs[0], 2
        if (half := sole_reader(gate)) and _scaled_from(half.outputs[0], 0.5) is gate:
            gate, gain = half.outputs[0], 1
        last = sole_reader(gate)
        factor = _other_operand(last, "Mul", gate)
        if last is None or source not in (factor, _scaled_from(factor, 0.5)):
            continue
        if factor is not source:
            gain //= 2
        elif (half := sole_reader(last.outputs[0])) and _scaled_from(half.outputs[0], 0.5):
            last, gain = half, gain // 2
        if gain:
            yield _Activation(source, last, _has_readers(source, 2), gain)


def _has_readers(value: ir.Value, count: int) -> bool:
    return len(value.uses()) == count and not value.is_graph_output()


def _restate_with_tanh(gelu: _Activation, edit: Editor) -> None:
    """Use GELU's tanh approximation, which is within 0.0005 and has a faster kernel."""
    x, step = gelu.source, _Steps(gelu.last, edit)
    cubic = step("Add", x, step("Mul", step("Pow", x, 3), 0.044715))
    gate = step("Add", step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi))), 1)
    step.finish(step("Mul", step("Mul", x, 0.5), gate))


def _silus(model: ir.Model) -> Iterator[_Activation]:
    for node in _nodes(model, "Sigmoid"):
        source, last = data_of(node), sole_reader(node.outputs[0])
        if last and _other_operand(last, "Mul", node.outputs[0]) is source:
            yield _Activation(source, last, _has_readers(source, 2))


def _hard_swishes(model: ir.Model) -> Iterator[_Activation]:
    for node in _nodes(model, "HardSwish"):
        yield _Activation(data_of(node), node, _has_readers(data_of(node), 1))
    for node in _nodes(model, "HardSigmoid"):
        source, last = data_of(node), sole_reader(node.outputs[0])
        slope, offset = (
            node.attributes.get_float(*each) for each in (("alpha", 0.2), ("beta", 0.5))
        )
        is_usual = np.allclose([slope, offset], [1 / 6, 0.5], rtol=1e-4)
        if last and is_usual and _other_operand(last, "Mul", node.outputs[0]) is source:
            yield _Activation(source, last, _has_readers(source, 2))


def _restate_with_clip(swish: _Activation, edit: Editor) -> None:
    """Rewrite HardSwish in operators that have int8 kernels."""
    x, step = swish.source, _Steps(swish.last, edit)
    step.finish(step("Mul", step("Mul", x, step("Clip", step("Add", x, 3), 0, 6)), 1 / 6))


def _restate_as_pool(node: ir.Node, edit: Editor) -> None:
    shape, given = data_of(node).shape, constant_of(operand(node, 1))
    axes = node.attributes.get_ints("axes", ()) if given is None else given.tolist()
    is_spatial = shape is not None and len(shape) == 4 and sorted(a % 4 for a in axes) == [2, 3]
    if is_spatial and node.attributes.get_int("keepdims", 1) == 1:
        step = _Steps(node, edit)
        step.finish(step("GlobalAveragePool", data_of(node)))


def _absorb_alpha(gemm: ir.Node, edit: Editor) -> None:
    """Fold alpha into the weights. In int8, ONNX Runtime 1.19 would apply it to the bias too."""
    alpha, weights = gemm.attributes.get_float("alpha", 1.0), constant_of(gemm.inputs[1])
    if alpha != 1 and weights is not None:
        edit.set_constant(gemm, 1, weights * np.float32(alpha))
        del gemm.attributes["alpha"]


def _absorb_factor(product: ir.Node, edit: Editor) -> None:
    """(x @ w + b) * factors becomes x @ (w * factors) + b * factors."""
    plus = sole_reader(product.outputs[0])
    bias = _other_operand(plus, "Add", product.outputs[0])
    if not (plus and bias and owns_weights(product)):
        return
    times = sole_reader(plus.outputs[0])
    factors = constant_of(_other_operand(times, "Mul", plus.outputs[0]))
    offsets, weights = constant_of(bias), weights_of(product)
    if times is None or factors is None or offsets is None or factors.shape != weights.shape[1:]:
        return
    edit.set_constant(product, 1, weights * factors)
    edit.set_constant(plus, plus.inputs.index(bias), offsets * factors)
    edit.replace(times, plus.outputs[0])
