"""Rewrites a float TFLite graph without changing its answers.

Each operator that goes is one rounding fewer in int8, and one pass fewer over memory.
"""

from collections.abc import Callable

import numpy as np

from host_tools.converters.tflite.graph import Graph, Operator
from sdk.interface import Array

# Operators with weights and a bias, and the axis of the weights that makes the output channels.
WEIGHTED = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}
# Operators that can apply an activation to their own result.
FUSING = (*WEIGHTED, "ADD", "SUB", "MUL")
_CLAMPS = ("RELU", "RELU6")


def tidy(graph: Graph) -> None:
    rules: list[tuple[tuple[str, ...], Callable[[Graph, Operator], bool]]] = [
        (("RELU_0_TO_1",), _split_clamp),
        (("PADV2",), _pad_with_zeros),
        (("ADD",), _fuse_hard_swish),
        (("RESHAPE",), _merge_reshapes),
        (("ADD", "MUL", "MINIMUM", *_CLAMPS), _move_before_reshape),
        (("ADD", "MUL"), _fold_into_weights),
        (("RELU", "RELU6"), _fuse_activation),
    ]
    changed = True
    while changed:
        changed = False
        for kinds, rule in rules:
            for operator in graph.of_kind(*kinds):
                if operator in graph.operators and rule(graph, operator):
                    changed = True


def has_plain_weights(graph: Graph, operator: Operator | None) -> bool:
    """Whether it is one of `WEIGHTED`, with float weights and a bias that can be edited."""
    return (
        operator is not None
        and graph.kind(operator) in WEIGHTED
        and len(operator.inputs) == 3
        and all(graph.is_constant(i) and graph.dtype(i) == "float32" for i in operator.inputs[1:])
    )


def clipped(graph: Graph, source: int, cap: float, result: int) -> list[Operator]:
    """Return the operators for `result = clip(source, 0, cap)`."""
    positive = graph.add_tensor(like=result)
    return [
        graph.new_operator("RELU", [source], positive),
        graph.new_operator("MINIMUM", [positive, graph.add_constant(np.array([cap]))], result),
    ]


def with_constant(graph: Graph, operator: Operator) -> tuple[int, Array] | None:
    """Return both operands, if one is a float constant that leaves the other's shape alone."""
    variables = graph.variables(operator)
    if len(variables) != 1 or graph.dtype(variables[0]) != "float32":
        return None
    if graph.shape(variables[0]) != graph.shape(operator.outputs[0]):
        return None
    return variables[0], graph.constant(next(filter(graph.is_constant, operator.inputs)))


def _with_scalar(graph: Graph, operator: Operator, scalar: float) -> int | None:
    found = with_constant(graph, operator)
    return found[0] if found and np.allclose(found[1], scalar, rtol=1e-6, atol=0) else None


def _split_clamp(graph: Graph, clamp: Operator) -> bool:
    """Split RELU_0_TO_1, which older runtimes lack and XNNPACK leaves to the slow kernels."""
    graph.replace(clamp, *clipped(graph, clamp.inputs[0], 1, clamp.outputs[0]))
    return True


def _pad_with_zeros(graph: Graph, pad: Operator) -> bool:
    """Pad with 0 instead of minus infinity before a max pool of values that are never negative."""
    before, pool = graph.producer(pad.inputs[0]), graph.only_consumer(pad.outputs[0])
    if before is None or pool is None or graph.kind(pool) != "MAX_POOL_2D":
        return False
    if not all(map(graph.is_constant, pad.inputs[1:])) or graph.constant(pad.inputs[2]).max() > 0:
        return False
    window = min(pool.builtinOptions.filterHeight, pool.builtinOptions.filterWidth)
    if graph.constant(pad.inputs[1]).max() >= window:  # Some window would hold only padding.
        return False
    if graph.kind(before) not in _CLAMPS and graph.activation(before) not in _CLAMPS:
        return False
    graph.replace(pad, graph.new_operator("PAD", pad.inputs[:2], pad.outputs[0]))
    return True


def _fuse_hard_swish(graph: Graph, add: Operator) -> bool:
    """Fuse x * relu6(x + 3) * (1 / 6) into HARD_SWISH."""
    x, product = _with_scalar(graph, add, 3), graph.only_consumer(add.outputs[0])
    if x is None or product is None or graph.activation(add) != "RELU6":
        return False
    sixth = graph.only_consumer(product.outputs[0])
    if sixth is None or x not in product.inputs:
        return False
    if any((graph.kind(o), graph.activation(o)) != ("MUL", "NONE") for o in (product, sixth)):
        return False
    if _with_scalar(graph, sixth, 1 / 6) is None:
        return False
    graph.replace(add)
    graph.replace(product)
    graph.replace(sixth, graph.new_operator("HARD_SWISH", [x], sixth.outputs[0]))
    return True


def _merge_reshapes(graph: Graph, reshape: Operator) -> bool:
    source, result = reshape.inputs[0], reshape.outputs[0]
    if not _is_fixed(graph, source) or not _is_fixed(graph, result):
        return False
    before = graph.producer(source)
    if before is not None and graph.kind(before) == "RESHAPE" and graph.only_consumer(source):
        reshape.inputs[0] = before.inputs[0]
        graph.replace(before)
        return True
    if graph.shape(source) != graph.shape(result) or result in graph.outputs:
        return False
    for consumer in graph.consumers(result):
        consumer.inputs = [source if index == result else index for index in consumer.inputs]
    graph.replace(reshape)
    return True


def _move_before_reshape(graph: Graph, operator: Operator) -> bool:
    """Move an elementwise operator before a reshape, so that it can fuse with the layer there."""
    if graph.kind(operator) in _CLAMPS:
        source = operator.inputs[0]
    elif (found := with_constant(graph, operator)) and found[1].shape in ((), (1,)):
        source = found[0]
    else:
        return False
    reshape = graph.producer(source)
    if reshape is None or graph.kind(reshape) != "RESHAPE" or not graph.only_consumer(source):
        return False
    unshaped = reshape.inputs[0]
    if not graph.shape(unshaped):
        return False
    between = graph.add_tensor(like=unshaped)
    operator.inputs = [unshaped if index == source else index for index in operator.inputs]
    reshape.inputs[0], reshape.outputs, operator.outputs = between, operator.outputs, [between]
    graph.replace(reshape)
    graph.replace(operator, operator, reshape)
    return True


def _fold_into_weights(graph: Graph, operator: Operator) -> bool:
    """Fold a constant that is one number, or one for each channel, into the layer before."""
    if not (found := with_constant(graph, operator)):
        return False
    source, constant = found
    layer = graph.producer(source)
    if layer is None or not has_plain_weights(graph, layer) or not graph.only_consumer(source):
        return False
    if graph.activation(layer) != "NONE" or any(size != 1 for size in constant.shape[:-1]):
        return False
    if graph.kind(operator) == "MUL":
        _scale_output(graph, layer, constant.ravel())
    else:
        layer.inputs[2] = graph.add_constant(graph.constant(layer.inputs[2]) + constant.ravel())
    _absorb(graph, layer, operator, graph.activation(operator))
    return True


def _fuse_activation(graph: Graph, clamp: Operator) -> bool:
    before = graph.producer(clamp.inputs[0])
    if before is None or graph.kind(before) not in FUSING:
        return False
    if graph.activation(before) != "NONE" or not graph.only_consumer(clamp.inputs[0]):
        return False
    if before.builtinOptions is None or graph.dtype(clamp.inputs[0]) != "float32":
        return False
    _absorb(graph, before, clamp, graph.kind(clamp))
    return True


def _scale_output(graph: Graph, layer: Operator, factors: Array) -> None:
    axis = WEIGHTED[graph.kind(layer)]
    weights = np.moveaxis(graph.constant(layer.inputs[1]), axis, -1) * factors
    layer.inputs[1] = graph.add_constant(np.moveaxis(weights, -1, axis))
    layer.inputs[2] = graph.add_constant(graph.constant(layer.inputs[2]) * factors)


def _absorb(graph: Graph, first: Operator, second: Operator, activation: str) -> None:
    graph.set_activation(first, activation)
    first.outputs = second.outputs
    graph.replace(second)


def _is_fixed(graph: Graph, index: int) -> bool:
    return -1 not in (graph.tensors[index].shapeSignature or ())
