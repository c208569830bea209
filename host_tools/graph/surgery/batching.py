"""Sets or frees the batch size, in the inputs and wherever an exporter wrote it into the graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from host_tools.graph.analysis.recurrent import BATCH_AXES, is_recurrent, recurrent_batch_axes
from host_tools.graph.checking.equivalence import (
    Check,
    check_close,
    checkable_inputs,
    original_answers,
    result_answers,
)
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.naming import fresh_tensor_names
from host_tools.graph.shapes import filled, forget_shapes, infer_shapes, is_fixed, to_shape
from host_tools.graph.specs import dimensions
from host_tools.graph.walking import constants, downstream
from sdk.errors import InputError
from sdk.interface import Array, Dimension, Tensors, TensorSpec

_TRIED_SIZES = (1, 3)
_ADVICE = (
    "The old batch size may be written into the graph in a way that cannot be undone. Try again "
    "after `edge simplify`, or export the model again with a dynamic batch."
)


@dataclass(frozen=True)
class Batch:
    size: Dimension
    # The axis that holds it, for each input that has one.
    axes: dict[str, int]


def find_batch(model: ir.Model) -> Batch:
    """Find the batch: the first input's first axis, unless a recurrent layer says otherwise."""
    shapes = {value.name or "": dimensions(value.shape) for value in model.graph.inputs}
    known = recurrent_batch_axes(model)
    size = next((shape[known.get(name, 0)] for name, shape in shapes.items() if shape), None)
    if size is None:
        raise InputError("No input has a batch dimension. `edge inspect` shows their shapes.")
    axes = {}
    for name, shape in shapes.items():
        if not shape:
            continue
        if name in known and (shape[known[name]] == size or isinstance(shape[known[name]], str)):
            axes[name] = known[name]
        elif shape[0] == size or (isinstance(size, str) and shape[0] == "?"):
            axes[name] = 0
        elif isinstance(size, str) and shape.count(size) == 1:  # Such as a recurrent state.
            axes[name] = shape.index(size)
        elif isinstance(shape[0], str) and isinstance(size, str):
            axes[name] = 0
    return Batch(size, axes)


def set_batch(model: ir.Model, size: Dimension) -> None:
    """Give a model whose shapes are known the batch `size`: a number, or a name to free it."""
    batch = find_batch(model)
    if batch.size == 0:
        raise InputError("The first input's first size is 0, which is no batch. Leave out --batch.")
    inputs = [value for value in model.graph.inputs if value.name in batch.axes]
    if isinstance(batch.size, int) and batch.size != size:
        _free_constants(model, inputs, batch.size)
    for value in inputs:
        sizes = list(dimensions(value.shape) or ())
        sizes[batch.axes[value.name or ""]] = size
        if isinstance(size, str) and sizes.count(size) > 1:
            raise InputError(
                f"{size!r} already names another size of {value.name!r}. Pick another."
            )
        value.shape = to_shape(sizes)
    recorded = {value: dimensions(value.shape) for value in model.graph.outputs}
    forget_shapes(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:  # Those of custom operators, which are stale now.
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    infer_shapes(model)
    for value, old in recorded.items():
        if old is not None:
            first = [size if old[0] == batch.size else "?"] if old else []
            rest = ["?" if each == batch.size else each for each in old[1:]]
            value.shape = filled(value.shape, to_shape(first + rest))


def _free_constants(model: ir.Model, inputs: list[ir.Value], old: int) -> None:
    """Make each Reshape, Resize and recurrent layer take the batch size from its data."""
    fresh, constant = fresh_tensor_names(model), constants(model.graph)
    batched = downstream(model.graph, inputs)

    def before(node: ir.Node, operator: str, *operands: ir.Value, **attributes: object) -> ir.Value:
        assert node.graph is not None
        name = fresh.like(f"{node.name}_batch")
        added = ir.node(operator, operands, attributes, outputs=[ir.Value(name=name)])  # type: ignore[arg-type]
        node.graph.insert_before(node, added)
        return added.outputs[0]

    def numbers(node: ir.Node, values: Sequence[int]) -> ir.Value:
        return before(node, "Constant", value=ir.tensor(np.array(values, np.int64)))

    def repeat_for_rows(node: ir.Node, sequence: ir.Value, slot: int) -> None:
        """Tile a stored initial state, or stored lengths, to the batch size."""
        stored, axis = node.inputs[slot], BATCH_AXES[slot]
        if stored is not None and stored in constant:
            counts = before(node, "Gather", before(node, "Shape", sequence), numbers(node, [1]))
            if axis:
                one = numbers(node, [1])
                counts = before(node, "Concat", one, counts, one, axis=0)
            row = before(node, "Gather", stored, numbers(node, [0]), axis=axis)
            node.replace_input_with(slot, before(node, "Tile", row, counts))

    for node in list(model.graph.all_nodes()):
        if is_recurrent(node) and (sequence := node.inputs[0]) and sequence not in constant:
            for slot in sorted(BATCH_AXES.keys() & range(1, len(node.inputs))):
                repeat_for_rows(node, sequence, slot)
        slot = {"Reshape": 1, "Resize": 3}.get(node.op_type, len(node.inputs))
        if node.domain or slot >= len(node.inputs):
            continue
        data, operand = node.inputs[0], node.inputs[slot]
        if data is None or operand is None or data in constant:
            continue
        tensor = ir.convenience.get_const_tensor(operand)
        if tensor is None or (node.graph is model.graph and data not in batched):
            continue
        target = tensor.numpy().tolist()
        if node.op_type == "Reshape":
            if target[1:2] == [old] and -1 not in target and _has_time_first(node):
                node.replace_input_with(slot, numbers(node, [target[0], -1, *target[2:]]))
            elif (freed := _freed_target(target, node.outputs[0].shape, old)) != target:
                node.replace_input_with(slot, numbers(node, freed))
        elif target[:1] == [old] and "axes" not in node.attributes:
            first = before(node, "Gather", before(node, "Shape", data), numbers(node, [0]))
            sizes = before(node, "Concat", first, numbers(node, target[1:]), axis=0)
            node.replace_input_with(slot, sizes)


def _has_time_first(reshape: ir.Node) -> bool:
    """Whether it shapes a recurrent layer's input, or joins the directions of its output."""
    if any(is_recurrent(n) and BATCH_AXES.get(i) == 1 for n, i in reshape.outputs[0].uses()):
        return True
    return any(
        tuple(node.attributes.get_ints("perm", ())) == (0, 2, 1, 3)
        and any(map(is_recurrent, node.predecessors()))
        for node in reshape.predecessors()
    )


def _freed_target(target: list[int], result: ir.Shape | None, old: int) -> list[int]:
    """Rewrite a Reshape's target, so that the size which holds the batch is inferred."""
    if not target or target[0] <= 0:
        return target
    if -1 in target and is_fixed(result):
        target = list(result.numpy())  # type: ignore[union-attr]
    if -1 in target:
        return [0, *target[1:]] if target[0] == old else target
    axis = 0 if target[0] == old or old not in target else target.index(old)
    # Batch and heads often share the first size.
    axis = 0 if old == 1 and target[0] != 1 and axis != 1 else axis
    return [*target[:axis], -1, *target[axis + 1 :]] if target[axis] % old == 0 else target


def check_batch(original: ir.Model, result: ir.Model, names: dict[str, str]) -> Check:
    """Compare the rows of the result with the original's. `names` gives what was renamed."""
    batch, new = find_batch(original), find_batch(result).size
    specs = checkable_inputs(original)
    expected, inputs = [], []
    for rows in [new] if isinstance(new, int) else _TRIED_SIZES:
        step = batch.size if isinstance(batch.size, int) else rows
        sized = [_with_rows(spec, batch.axes.get(spec.name), step) for spec in specs]
        chunks = synthetic_inputs(sized, math.ceil(rows / step), seed=rows)
        shared = {name: array for name, array in chunks[0].items() if name not in batch.axes}
        chunks = [chunk | shared for chunk in chunks]
        joined = {n: _rows([c[n] for c in chunks], axis, rows) for n, axis in batch.axes.items()}
        inputs.append({names.get(name, name): x for name, x in (joined | shared).items()})
        expected.append((original_answers(original, chunks), step, rows))
    found = result_answers(result, inputs, _ADVICE)
    references = []
    for (parts, step, rows), new_answers in zip(expected, found, strict=True):
        reference: Tensors = {}
        for name in parts[0]:
            renamed = names.get(name, name)
            pieces = [part[name] for part in parts]
            reference[renamed] = _like(pieces, new_answers[renamed], step, rows)
        references.append(reference)
    return check_close(references, found, _ADVICE)


def _with_rows(spec: TensorSpec, axis: int | None, rows: int) -> TensorSpec:
    if axis is None or spec.shape is None:
        return spec
    return TensorSpec(spec.name, spec.dtype, (*spec.shape[:axis], rows, *spec.shape[axis + 1 :]))


def _rows(pieces: Sequence[Array], axis: int, count: int) -> Array:
    return np.concatenate(pieces, axis).take(range(count), axis)


def _like(pieces: list[Array], found: Array, step: int, rows: int) -> Array:
    """Join the original's answers to several batches, along the axis that grew in `found`."""
    if step == rows or not isinstance(found, np.ndarray) or not found.ndim:
        return pieces[0]
    sizes = zip(pieces[0].shape, found.shape, strict=False)
    axis = next((index for index, (old, new) in enumerate(sizes) if old != new), None)
    if axis is None and all(np.array_equal(piece, pieces[0]) for piece in pieces):
        return pieces[0]
    if not pieces[0].ndim or len({piece.shape for piece in pieces}) > 1:
        return pieces[0]
    return _rows(pieces, axis or 0, pieces[0].shape[axis or 0] * rows // step)
