"""Replaces a model's random numbers by fixed ones, so that its answers can be compared.

Each random operator stays. An If after it picks either its result or a fixed pattern of the same
distribution. The pattern depends on the shape alone, so unlike seeded numbers it is the same in a
simplified graph and on any machine.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.graph.inlining import inline_functions
from host_tools.graph.shapes import infer_shapes
from host_tools.graph.walking import RANDOM_OPERATORS
from sdk.accuracy.replay import hash_stream
from sdk.errors import InputError
from sdk.interface import Array
from sdk.runtimes.runner import NOISE_SWITCH

# The period is a prime, so that the pattern does not line up with a tensor's rows.
_PERIOD = 251
# This is the first opset with ConstantOfShape and NonZero.
_OLDEST_OPSET = 9
_ORDER = hash_stream.integers("held noise", _PERIOD, 2**30).argsort(kind="stable")
UNIFORM: Array = (_ORDER + 0.5) / _PERIOD
NORMAL: Array = np.array([NormalDist().inv_cdf(each) for each in UNIFORM]).round(6)


def random_nodes(model: ir.Model) -> list[ir.Node]:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes() if _draws(node)]


def hold_noise(model: ir.Model) -> None:
    """Make the model always use the fixed pattern."""
    _insert_switch(model, held=True)


def add_noise_switch(model: ir.Model) -> None:
    """Add the input `NOISE_SWITCH`, with which a call can choose the fixed pattern."""
    if (switch := _insert_switch(model, held=False)) is not None:
        model.graph.inputs.append(switch)


def _draws(node: ir.Node) -> bool:
    if node.domain or node.op_type != "Dropout":
        return not node.domain and node.op_type in RANDOM_OPERATORS
    if len(node.inputs) < 3 or (training := node.inputs[2]) is None:
        return False
    value = ir.convenience.get_const_tensor(training)
    return value is None or bool(value.numpy())


def _insert_switch(model: ir.Model, held: bool) -> ir.Value | None:
    if not random_nodes(model):
        return None
    if (opset := model.opset_imports.get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
        raise InputError(
            f"The model draws random numbers, which cannot be checked in opset {opset}. "
            f"Export it with opset {_OLDEST_OPSET} or later."
        )
    inline_functions(model)
    infer_shapes(model)
    if earlier := model.graph.initializers.get(NOISE_SWITCH):  # The file came out of a bundle.
        if earlier in model.graph.inputs:
            model.graph.inputs.remove(earlier)
        earlier.name = f"{NOISE_SWITCH}_{len(model.graph)}"
    switch = ir.val(NOISE_SWITCH, ir.DataType.BOOL, (), const_value=ir.tensor(np.array(held)))
    model.graph.register_initializer(switch)
    for number, node in enumerate(random_nodes(model)):
        for drawn in [each for each in node.outputs if each.uses() or each.is_graph_output()]:
            _choose(switch, node, drawn, f"{NOISE_SWITCH}_{number}_{drawn.index()}")
    common.NameFixPass()(model)
    return switch


def _choose(switch: ir.Value, node: ir.Node, drawn: ir.Value, label: str) -> None:
    assert node.graph is not None
    chosen = ir.Value(name=drawn.name, type=drawn.type, shape=drawn.shape)
    drawn.name = f"{label}_drawn"
    drawn.replace_all_uses_with(chosen, replace_graph_outputs=True)
    fixed, free = _Branch(f"{label}_fixed_values"), _Branch(f"{label}_free")
    branches = {
        "then_branch": fixed.giving(_fixed_values(fixed, node, drawn), drawn),
        "else_branch": free.giving(free.add("Identity", drawn), drawn),
    }
    node.graph.insert_after(node, ir.node("If", [switch], branches, outputs=[chosen], name=label))


class _Branch:
    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: list[ir.Node] = []

    def add(
        self, op_type: str, *inputs: ir.Value | None, **given: int | ir.TensorProtocol
    ) -> ir.Value:
        result = ir.Value(name=f"{self._name}_{len(self._nodes)}")
        self._nodes.append(ir.node(op_type, inputs, given, outputs=[result], name=result.name))
        return result

    def constant(self, values: Array | Sequence[int], kind: ir.DataType) -> ir.Value:
        return self.add("Constant", value=ir.Tensor(np.asarray(values, kind.numpy())))

    def filled(self, pattern: Array, kind: ir.DataType, like: ir.Value) -> ir.Value:
        """Repeat `pattern` to the shape of `like`. Range and Mod would need opset 11."""
        one, period = (self.constant([each], ir.DataType.INT64) for each in (1, _PERIOD))
        size = self.add("Reshape", self.add("Size", like), one)
        repeats = self.add("Add", self.add("Div", size, period), one)
        repeated = self.add("Tile", self.constant(pattern, ir.DataType.FLOAT), repeats)
        ones = self.add("ConstantOfShape", size, value=ir.Tensor(np.ones(1, np.float32)))
        flat = self.add("Gather", repeated, self.add("NonZero", ones))
        return self.add("Cast", self.add("Reshape", flat, self.add("Shape", like)), to=kind)

    def giving(self, result: ir.Value, like: ir.Value) -> ir.Graph:
        result.type = like.type
        return ir.Graph([], [result], nodes=self._nodes, name=self._name)


def _fixed_values(branch: _Branch, node: ir.Node, drawn: ir.Value) -> ir.Value:
    """Build the fixed values that replace `drawn`, an output of the random `node`."""
    single, number = ir.DataType.FLOAT, node.attributes.get_float
    kind = drawn.dtype or ir.DataType(node.attributes.get_int("dtype", single))
    if node.op_type.startswith("RandomNormal"):
        return branch.filled(number("mean", 0.0) + number("scale", 1.0) * NORMAL, kind, drawn)
    if node.op_type.startswith("RandomUniform"):
        low, high = number("low", 0.0), number("high", 1.0)
        return branch.filled(low + (high - low) * UNIFORM, kind, drawn)
    source = node.inputs[0]
    if node.op_type == "Dropout" and drawn is node.outputs[0]:
        return branch.add("Identity", source)
    if node.op_type == "Dropout":
        return branch.filled(np.ones(_PERIOD), ir.DataType.BOOL, drawn)
    if node.op_type == "Bernoulli":
        chances = branch.add("Cast", source, to=single)
        picked = branch.add("Less", branch.filled(UNIFORM, single, drawn), chances)
    else:  # Multinomial: the likeliest class.
        likeliest = branch.add("ArgMax", source, axis=1)
        picked = branch.add("Expand", likeliest, branch.add("Shape", drawn))
    return branch.add("Cast", picked, to=kind)
