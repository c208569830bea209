"""Tells whether a model computes with integers that only some runtimes keep exact.

OpenVINO, TensorRT and the TFLite converter hold int64 in 32 bits, and do some integer
arithmetic in float32. Trying the model would not show it, since test inputs are small.
"""

from collections.abc import Sequence

import onnx_ir as ir

from host_tools.graph.analysis.bounds import (
    USUAL,
    Bounds,
    ValueOrigin,
    around_zero,
    hull,
    input_bounds,
    is_integer,
    moved_places,
    only_counts,
    result_bounds,
    stored_bounds,
)
from host_tools.graph.inlining import inline_functions
from host_tools.graph.shapes import infer_shapes
from host_tools.graph.walking import bodies, reads

# float32 has every whole number up to the first, and int32 ends at the second.
_COMPUTED_BITS, _HELD_BITS = 24, 31
# How many iterations are followed of one loop, and of all loops together.
_ITERATIONS, _MAX_ITERATIONS = 32, 512
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# Their result is one of their operands, so it is exact if it is small.
_CHOICES = {"Clip", "Max", "Min"}
# Inputs that must be indices or sizes of a tensor, or else the original fails too.
_INDEXING = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Expand", "Reshape", "Tile"), (1,)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "OneHot": (0,),
    "Range": (1,),
    "Resize": (3,),
    "Slice": (1, 2),
}
_KEEPS_ALL = {"Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class _TooWideError(Exception): ...


def wide_integers(model: ir.Model) -> str | None:
    """Return why the model may compute too wide an integer, or None if it cannot."""
    model = model.clone()
    inline_functions(model)
    infer_shapes(model)
    graph = model.graph
    try:
        _Walk(graph).through(graph, [input_bounds(value) for value in graph.inputs])
    except _TooWideError as reason:
        return str(reason)
    return None


def narrowing_problem(model: ir.Model, runtime: str) -> str | None:
    """Return the error message for a `runtime` that would narrow the model's integers, if any."""
    if not (reason := wide_integers(model)):
        return None
    return (
        f"{runtime} would change the answers: {reason}. Run the model on ONNX Runtime, or cut "
        "that step off with `edge extract` and do it in the app."
    )


class _Walk:
    def __init__(self, graph: ir.Graph) -> None:
        self._bounds: dict[ir.Value, Bounds] = {}
        self._indices = _indices(graph)
        self._iterations_left = _MAX_ITERATIONS

    def through(self, graph: ir.Graph, inputs: Sequence[Bounds]) -> list[Bounds]:
        for value, bounds in zip(graph.inputs, inputs, strict=False):
            is_small = value in self._indices and bounds.peak > USUAL
            self._bounds[value] = around_zero(USUAL, bounds.origin) if is_small else bounds
        for node in graph:
            read = [self._of(value) if value else None for value in node.inputs]
            if any(bodies(node)):
                self._bounds.update(zip(node.outputs, self._bodies(node, read), strict=False))
            else:
                for value in node.outputs:
                    self._bounds[value] = self._checked(node, value, read)
        return [self._of(value) for value in graph.outputs]

    def _of(self, value: ir.Value) -> Bounds:
        if value not in self._bounds:
            stored = value.const_value
            usual = around_zero(USUAL, ValueOrigin.VALUES)
            self._bounds[value] = usual if stored is None else stored_bounds(stored)
        return self._bounds[value]

    def _bodies(self, node: ir.Node, read: list[Bounds | None]) -> list[Bounds]:
        if node.op_type not in ("Loop", "Scan"):
            results = [self.through(body, ()) for body in bodies(node)]
            origin = max(self._of(value).origin for value in reads(node))
            return [hull(each)._replace(origin=origin) for each in zip(*results, strict=False)]
        [body] = bodies(node)
        state = [each or Bounds(0, 1, ValueOrigin.WEIGHTS) for each in read]
        first, last = 0, len(state) - (node.attributes.get_int("num_scan_inputs") or 0)
        if node.op_type == "Loop":  # A Loop counts its iterations, and carries its condition too.
            state[0], first = Bounds(0, USUAL, ValueOrigin.SIZES), 1
        for _ in range(_ITERATIONS):
            found = self.through(body, state)
            carried = [hull(pair) for pair in zip(state[first:last], found, strict=False)]
            self._iterations_left -= 1
            if carried == state[first:last] or self._iterations_left < 0:
                break
            state[first:last] = carried
        return [*carried, *found[len(carried) :]][first:]

    def _checked(self, node: ir.Node, result: ir.Value, read: list[Bounds | None]) -> Bounds:
        bounds = result_bounds(node, result, read)
        if bounds.origin != ValueOrigin.VALUES:
            return bounds
        wide = [
            found
            for value, found in zip(node.inputs, read, strict=True)
            if value and found and is_integer(value) and found.peak > 2**_COMPUTED_BITS
        ]
        if result in self._indices and (moved_places(node) or _keeps_small(node, wide)):
            return bounds if bounds.peak <= USUAL else around_zero(USUAL, ValueOrigin.VALUES)
        if bits := _bits_exceeded(node, result, bounds, len(wide)):
            raise _TooWideError(
                f"the {node.op_type} that makes '{result.name}' may work on integers beyond "
                f"2^{bits}"
            )
        return bounds


def _bits_exceeded(node: ir.Node, result: ir.Value, bounds: Bounds, wide: int) -> int | None:
    """Return the bit limit that the node may exceed. `wide` counts operands beyond float32."""
    if node.op_type in _COMPARISONS:  # Rounding never takes a large number past a small one.
        return _COMPUTED_BITS if wide > 1 else None
    if not is_integer(result):
        to_double = node.op_type in ("Cast", "CastLike") and result.dtype == ir.DataType.DOUBLE
        return _COMPUTED_BITS if wide and to_double else None
    if moved_places(node):
        return _HELD_BITS if bounds.peak > 2**_HELD_BITS else None
    if only_counts(node, result):
        return _COMPUTED_BITS if wide and node.op_type in ("ArgMax", "ArgMin") else None
    is_rounded = wide and node.op_type not in _CHOICES
    return _COMPUTED_BITS if is_rounded or bounds.peak > 2**_COMPUTED_BITS else None


def _keeps_small(node: ir.Node, wide: list[Bounds]) -> bool:
    """Whether a small result proves small operands. Two large ones may cancel out."""
    return node.op_type in ("Add", "Mul", "Sub", *_CHOICES) and (
        [each.origin for each in wide] in ([], [ValueOrigin.VALUES])
    )


def _indices(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that end up as indices or sizes, and so are small wherever it matters."""
    whole: set[ir.Value] = set()  # Every element of these values is an index.
    found: set[ir.Value] = set()
    # In a walk backwards, a node comes after all that read its results.
    for node in reversed(list(graph.all_nodes())):
        for place, value in enumerate(node.inputs):
            if value is None:
                continue
            is_kept = node.op_type in _KEEPS_ALL and node.outputs[0] in whole
            if is_kept or place in _INDEXING.get(node.op_type, ()):
                whole.add(value)
            if value in whole or _only_indexes(value, found):
                found.add(value)
    return found


def _only_indexes(value: ir.Value, indices: set[ir.Value]) -> bool:
    def hands_on(reader: ir.Node, place: int) -> bool:
        passes = place in moved_places(reader) or reader.op_type in ("Add", "Mul", "Sub")
        return passes and indices.issuperset(reader.outputs)

    # A graph input can have any value, so only computed values can be assumed small.
    is_inner = value.producer() is not None and not value.is_graph_output()
    return is_inner and all(hands_on(*use) or use.node.op_type == "Shape" for use in value.uses())
