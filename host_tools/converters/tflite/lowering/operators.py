"""Restates the uses of ONNX operators that the converter refuses or misreads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common

from host_tools.converters.editor import Editor, data_of
from host_tools.converters.tflite.lowering.recurrent import lower_recurrent
from host_tools.graph.analysis.recurrent import LAYERS, is_recurrent
from host_tools.graph.checking.running import answers
from host_tools.graph.cutting import cut, region_between
from host_tools.graph.shapes import infer_shapes, is_fixed

# A coordinate outside any picture, yet small enough for float32 to count in ones.
_FAR = -(2**22)


def lower(model: ir.Model, may_fuse: bool = True) -> None:
    """Change a model of fixed shapes in place. The result is for the converter alone.

    Without `may_fuse`, even a plain LSTM is written out step by step.
    """
    _compute_copies(model)
    edit = Editor(model)
    rules: dict[str, Callable[[ir.Node, Editor], None]] = {
        **dict.fromkeys(LAYERS, partial(lower_recurrent, may_fuse=may_fuse)),
        "NonMaxSuppression": _restate_boxes,
        "Resize": lambda node, edit: _pick_nearest(node, edit, model),
        "Upsample": _state_coordinates,
    }
    if nodes := [node for node in model.graph if node.op_type in rules and not node.domain]:
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        infer_shapes(model)
        for node in nodes:
            rules[node.op_type](node, edit)
        common.RemoveUnusedNodesPass()(model)
        for node in filter(is_recurrent, model.graph):
            # The converter takes the first output that has a name for the first output.
            for value in node.outputs:
                value.name = value.name or edit.tensor_name(f"{node.name}_unused")
        infer_shapes(model)


def _compute_copies(model: ir.Model) -> None:
    """The converter drops an Identity between two of the model's ends, and with it one of them."""
    ends = {*model.graph.inputs, *model.graph.outputs}
    for node in model.graph:
        if node.op_type == "Identity" and ends >= {*node.inputs, *node.outputs}:
            node.op_type = "Or" if node.outputs[0].dtype == ir.DataType.BOOL else "Max"
            node.resize_inputs(2)
            node.replace_input_with(1, node.inputs[0])


def _restate_boxes(node: ir.Node, edit: Editor) -> None:
    """Give TFLite's NMS corners, and no empty boxes, which it would pick again and again."""
    boxes, stem = data_of(node), f"{node.name}_boxes"
    count = boxes.shape[1] if boxes.shape else None

    def op(kind: str, *operands: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        inputs = [
            each if isinstance(each, ir.Value) else edit.constant(stem, np.float32(each))  # type: ignore[arg-type]
            for each in operands
        ]
        return edit.before(node, kind, inputs, stem, **attributes)

    def columns(*indices: int) -> ir.Value:
        return op("Gather", boxes, edit.constant(stem, np.array(indices, np.int64)), axis=2)

    if node.attributes.get_int("center_point_box", 0):
        del node.attributes["center_point_box"]
        sizes = op("Relu", columns(3, 2, 3, 2))  # A box of negative size is empty.
        boxes = op("Add", columns(1, 0, 1, 0), op("Mul", sizes, [-0.5, -0.5, 0.5, 0.5]))
    if isinstance(count, int):
        # In ONNX an empty box overlaps no other, so each gets a far place of its own.
        area = op("Mul", op("Sub", columns(2), columns(0)), op("Sub", columns(3), columns(1)))
        is_whole = op("Cast", op("Greater", op("Abs", area), [0]), to=ir.DataType.FLOAT)
        places = _FAR - 2 * np.arange(count).reshape(1, -1, 1) + np.array([0, 0, 1, 1])
        boxes = op("Add", op("Mul", boxes, is_whole), op("Mul", op("Sub", [1], is_whole), places))
    node.replace_input_with(0, boxes)


def _state_coordinates(node: ir.Node, edit: Editor) -> None:
    """Spell out an Upsample's coordinates, or the converter would use the pixels' centres."""
    name = "coordinate_transformation_mode"
    node.attributes[name] = ir.AttrString(name, "asymmetric")
    node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "floor")


def _pick_nearest(node: ir.Node, edit: Editor, model: ir.Model) -> None:
    """Turn a nearest Resize into Gathers, unless it rounds in one of TFLite's two ways."""
    x, result = data_of(node), node.outputs[0]
    is_plain = node.attributes.get_string("mode", "nearest") == "nearest" and len(node.inputs) > 2
    if not is_plain or any(value and value.const_value is None for value in node.inputs[1:]):
        return
    if x.shape is None or not is_fixed(x.shape) or x.dtype != ir.DataType.FLOAT:
        return
    coordinates = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    if coordinates == "tf_crop_and_resize":  # It also fills in values of its own.
        return
    sizes = x.shape.numpy()
    ramps = [np.broadcast_to(ramp, sizes) for ramp in np.indices(sizes, np.float32, sparse=True)]
    alone = cut(model, region_between(model.graph, [x], [result]))
    picks = []
    for axis, found in enumerate(answers(alone, [{x.name or "": ramp} for ramp in ramps])):
        line = tuple(slice(None) if other == axis else 0 for other in range(len(sizes)))
        picks.append(found[result.name or ""][line].astype(np.int64))
    pairs = list(zip(picks, sizes, strict=True))
    for name, rounding, shift in (
        ("asymmetric", "floor", 0),
        ("half_pixel", "round_prefer_ceil", 0.5),
    ):
        if all((p == (np.arange(len(p)) + shift) * size // len(p)).all() for p, size in pairs):
            for key, text in (("coordinate_transformation_mode", name), ("nearest_mode", rounding)):
                node.attributes[key] = ir.AttrString(key, text)
            return
    for axis, (pick, size) in enumerate(pairs):
        if not np.array_equal(pick, np.arange(size)):
            rows = edit.constant(f"{node.name}_nearest", pick)
            x = edit.before(node, "Gather", [x, rows], f"{node.name}_nearest", axis=axis)
    edit.replace(node, x)
