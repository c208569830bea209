"""Preserves the output of a ZipMap, which ends scikit-learn's classifiers, through onnx_ir.

onnx_ir has no type for a map, so the type is removed on loading and rebuilt from the node on
saving.
"""

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper


def is_map(kind: onnx.TypeProto) -> bool:
    return any(each.HasField("map_type") for each in (kind, kind.sequence_type.elem_type))


def zipped_scores(value: ir.Value) -> ir.Value | None:
    """Return the input of the ZipMap that computes `value`, if there is one."""
    node = value.producer()
    return node.inputs[0] if node is not None and node.op_type == "ZipMap" else None


def remove_map_types(graph: onnx.GraphProto) -> None:
    zipped = {node.output[0] for node in graph.node if node.op_type == "ZipMap" and node.output}
    for value in (*graph.output, *graph.value_info):
        if value.name in zipped:
            value.ClearField("type")


def restore_map_types(graph: onnx.GraphProto) -> None:
    outputs = {value.name: value for value in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs:
            is_text = any(each.name == "classlabels_strings" for each in node.attribute)
            row = helper.make_map_type_proto(
                TensorProto.STRING if is_text else TensorProto.INT64,
                helper.make_tensor_type_proto(TensorProto.FLOAT, None),
            )
            outputs[node.output[0]].type.CopyFrom(helper.make_sequence_type_proto(row))
