"""Carries the output of a ZipMap, which ends scikit-learn's classifiers, past onnx_ir.

That library has no type for a map. So the type is taken off, and put back from the node.
"""

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper


def is_map(kind: onnx.TypeProto) -> bool:
    return any(each.HasField("map_type") for each in (kind, kind.sequence_type.elem_type))


def zipped_scores(value: ir.Value) -> ir.Value | None:
    """The tensor that a ZipMap makes `value` of."""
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
