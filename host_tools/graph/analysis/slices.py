"""Finds a Slice that cuts only inputs larger than those on which a conversion is tried.

A converter that sees such a Slice keep everything drops it, and no trial would show that.
"""

from collections.abc import Iterator

import onnx_ir as ir

from host_tools.graph.shapes import Shapes, fix_input_shapes, infer_shapes

# Exporters write "to the end" as a bound that is at least this large.
_OPEN_BOUND = 10**9


def untried_limit(model: ir.Model, small: Shapes, large: Shapes) -> int | None:
    """Return a Slice's bound on a varying axis that not even inputs of the `large` shapes pass."""
    if not any(any(_limits(node)) for node in model.graph):
        return None
    for one, other in zip(_with_shapes(model, small), _with_shapes(model, large), strict=True):
        for axis, limit in _limits(one):
            sizes = {_size(one, axis), _size(other, axis)} - {0}
            if len(sizes) > 1 and limit >= max(sizes):
                return limit
    return None


def _with_shapes(model: ir.Model, shapes: Shapes) -> ir.Graph:
    model = model.clone()
    fix_input_shapes(model, shapes)
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    infer_shapes(model)
    return model.graph


def _size(node: ir.Node, axis: int) -> int:
    """The size of that axis of the node's data, or 0 if it is unknown."""
    data = node.inputs[0]
    size = data.shape[axis] if data is not None and data.shape is not None else None
    return size if isinstance(size, int) else 0


def _limits(node: ir.Node) -> Iterator[tuple[int, int]]:
    """Yield each constant bound of a Slice, without its sign, after its axis."""
    if node.op_type != "Slice":
        return
    for bounds in (_operand(node, 1, "starts"), _operand(node, 2, "ends")):
        axes = _operand(node, 3, "axes") or range(len(bounds))
        for axis, bound in zip(axes, bounds, strict=False):
            if 0 < abs(bound) < _OPEN_BOUND:
                yield axis, abs(bound)


def _operand(node: ir.Node, place: int, name: str) -> list[int]:
    """Before opset 10, these were attributes."""
    value = node.inputs[place] if place < len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return list(node.attributes.get_ints(name, ()) if tensor is None else tensor.numpy().tolist())
