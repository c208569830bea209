"""Moves a model to the opset and IR version that a quantizer or an older runtime needs."""

import onnx
import onnx_ir as ir
from onnx import defs, version_converter

from host_tools.converters.base import NotApplicableError
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import serialize
from host_tools.graph.weights import all_graphs, all_tensors

_QUANTIZED = {"DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul"}
# Element types are numbered in the order they came: the last one that each IR version has.
_LAST_TYPE_OF_IR = {8: 16, 9: 20, 10: 22, 11: 23, 12: 24}
# The same operator with the same attributes computes something else before these opsets.
_MEANING_CHANGED = {"GroupNormalization": 21, "GridSample": 20, "DFT": 20}


def opset_of(model: ir.Model) -> int | None:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx"))


def lowest_precision(model: ir.Model) -> str:
    if any(node.op_type in _QUANTIZED for node in model.graph.all_nodes()):
        return "int8"
    halves = any(tensor.dtype == ir.DataType.FLOAT16 for tensor in all_tensors(model))
    return "fp16" if halves else "fp32"


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return `model` itself if it has `opset` or a later one, or else a converted copy."""
    found = opset_of(model)
    if found is None or found >= opset:
        return model
    try:
        raised = version_converter.convert_version(onnx.load_from_string(serialize(model)), opset)
    except (RuntimeError, ValueError, version_converter.ConvertError) as cause:
        raise NotApplicableError(
            f"it needs opset {opset}, and the model's opset {found} does not convert; "
            f"export it with opset {opset} or later"
        ) from cause
    raised.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(
        raised.opset_import, ignore_unknown=True
    ))  # fmt: skip
    result = load_model(raised)
    result.metadata_props.update(model.metadata_props)
    return result


def lower_opset(model: ir.Model, opset: int | None) -> None:
    """Restate `model` in `opset`, in place, where every operator means the same there.

    ONNX's own converter refuses most steps down, even where an operator only gained types.
    """
    found = opset_of(model)
    if opset is None or found is None or found <= opset:
        return
    nodes = [node for graph in all_graphs(model) for node in graph if not node.domain]
    stuck = sorted({node.op_type for node in nodes if not _restate(node, found, opset)})
    if stuck:
        raise NotApplicableError(
            f"the model has opset {found} and the target runs up to {opset}, which cannot express "
            f"its {', '.join(stuck)}; export it with opset {opset}"
        )
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        imports.update({domain: opset for domain in ("", "ai.onnx") if domain in imports})


def lower_ir_version(model: ir.Model, version: int | None) -> None:
    """Mark `model` with an older IR version, in place, if it uses nothing newer."""
    if version is None or model.ir_version <= version:
        return
    values = [value for graph in all_graphs(model) for node in graph for value in node.outputs]
    types = {value.dtype for value in (*values, *model.graph.inputs)}
    types |= {tensor.dtype for tensor in all_tensors(model)}
    last = _LAST_TYPE_OF_IR.get(max(version, 8), max(ir.DataType))
    newer = sorted(dtype.name.lower() for dtype in types if dtype is not None and dtype > last)
    if version < 10 and any(function.overload for function in model.functions.values()):
        newer.append("overloaded functions")
    if newer:
        raise NotApplicableError(
            f"the model has IR version {model.ir_version} and the target reads up to {version}, "
            f"which lacks {', '.join(newer)}; export it without them"
        )
    model.ir_version = version


def _restate(node: ir.Node, found: int, opset: int) -> bool:
    if not defs.has(node.op_type, opset) or opset < _MEANING_CHANGED.get(node.op_type, 0) <= found:
        return False
    new, old = (defs.get_schema(node.op_type, version) for version in (found, opset))
    if new.since_version == old.since_version:
        return True
    if node.op_type.startswith("Reduce") and "axes" in old.attributes and len(node.inputs) > 1:
        if (axes := node.inputs[1]) is not None:
            if (constant := ir.convenience.get_const_tensor(axes)) is None:
                return False
            if constant.size:
                node.attributes["axes"] = ir.AttrInt64s("axes", constant.numpy().tolist())
                node.attributes.pop("noop_with_empty_axes", None)
        node.resize_inputs(1)
    if node.op_type == "Split" and "num_outputs" not in old.attributes:
        # The older one splits evenly too, and fails to run where it cannot.
        node.attributes.pop("num_outputs", None)
    for name in [name for name in node.attributes if name not in old.attributes]:
        default = new.attributes[name].default_value if name in new.attributes else None
        if not (default and default.name) or (
            ir.serde.deserialize_attribute(default).value != node.attributes[name].value
        ):
            return False
        del node.attributes[name]
    while len(node.inputs) > old.max_input and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    return len(node.inputs) <= old.max_input
