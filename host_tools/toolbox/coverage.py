"""Lists the operators that each mode of quantization handles, and what became of a model's."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir
from onnx import defs

from host_tools.converters.fp16.operators import ALWAYS_FP32
from host_tools.converters.int8.dynamic import PRODUCTS
from host_tools.converters.int8.preparing import has_weights
from host_tools.converters.int8.qdq import WEIGHTED
from host_tools.converters.int8.static import BETWEEN_CONVOLUTIONS
from host_tools.graph.analysis.quantized import is_quantized
from host_tools.graph.walking import constants, operator_name
from sdk.base.text import suggest
from sdk.errors import InputError

_MODES = ("dynamic", "static", "fp16")


@dataclass(frozen=True)
class Coverage:
    """The nodes of one operator that were all quantized, or all left for the same reason."""

    operator: str
    count: int
    quantized: bool
    # Why the nodes were not quantized.
    reason: str | None


def check_mode(mode: str) -> str:
    if mode not in _MODES:
        raise InputError(f"There is no --mode {mode!r}. {suggest(str(mode), _MODES)}")
    return mode


def quantizable_operators(mode: str | None = None) -> dict[str, tuple[str, ...]]:
    """Return the ONNX operators that each mode of `quantize` handles, or only that `mode`."""
    halved = {
        schema.name
        for schema in defs.get_all_schemas()
        if not (schema.domain or schema.deprecated or schema.name in ALWAYS_FP32)
        if not any(each.type == each.type.GRAPH for each in schema.attributes.values())
        and any("tensor(float16)" in formal.types for formal in schema.inputs)
    }
    modes = {
        "dynamic": tuple(sorted(PRODUCTS)),
        "static": tuple(sorted({*WEIGHTED, *BETWEEN_CONVOLUTIONS})),
        "fp16": tuple(sorted(halved - {"Shape", "Size"})),
    }
    return modes if mode is None else {mode: modes[check_mode(mode)]}


def coverage(before: ir.Model, after: ir.Model, mode: str) -> tuple[Coverage, ...]:
    """Report which nodes of `before` are quantized in `after`. The quantized come first."""
    handled = set(quantizable_operators()[mode])
    results = {node.name: node for node in after.graph.all_nodes()}
    weights, constant = constants(before.graph), constants(after.graph)

    def was_quantized(node: ir.Node) -> bool:
        result = results.get(node.name)
        if result is None:  # An integer operator has taken its place, or absorbed it.
            return node.op_type in handled and not _lacks_weights(node, mode)
        if mode == "fp16":
            return any(v and v.dtype == ir.DataType.FLOAT16 for v in result.inputs)
        return is_quantized(result, constant)

    outcomes = Counter(
        (operator_name(node), None if was_quantized(node) else _why(node, before, mode, handled))
        for node in before.graph.all_nodes()
        if not weights.issuperset(node.outputs)
    )
    rows = (Coverage(name, count, why is None, why) for (name, why), count in outcomes.items())
    return tuple(sorted(rows, key=lambda row: (not row.quantized, -row.count, row.operator)))


def _lacks_weights(node: ir.Node, mode: str) -> bool:
    needs_them = node.op_type in (*WEIGHTED, *PRODUCTS)
    return mode != "fp16" and needs_them and not has_weights(node)


def _why(node: ir.Node, model: ir.Model, mode: str, handled: set[str]) -> str:
    if node.graph is not model.graph:
        return "inside an If, Loop or Scan"
    if all(value.dtype not in (None, ir.DataType.FLOAT) for value in node.outputs):
        return "does not compute in float32"
    if mode == "dynamic" and node.op_type == "Conv":
        return "dynamic int8 slows convolutions down; --mode static handles them"
    if node.op_type not in handled:
        return f"{mode} does not handle this operator"
    if _lacks_weights(node, mode):
        return "has no constant float32 weights"
    if mode == "fp16":
        return "could overflow or vanish in fp16, or computes a size"
    return "not between convolutions, where float costs little and keeps accuracy"
