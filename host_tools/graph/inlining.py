"""Puts the body of each local function in the place of its calls."""

import onnx_ir as ir
from onnx import defs
from onnx_ir.passes import common

from sdk.base.text import one_line
from sdk.errors import InputError


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        _share_opsets(function, model)
    try:
        common.InlinePass()(model)
    except (ValueError, ir.passes.PassError) as cause:
        raise InputError(
            f"The model's local functions cannot be inlined: {one_line(cause)}. "
            "Export it without functions."
        ) from cause


def _share_opsets(function: ir.Function, model: ir.Model) -> None:
    """Give a function the model's opsets where its operators are the same. InlinePass needs it."""
    for domain, own in list(function.opset_imports.items()):
        wanted = model.opset_imports.setdefault(domain, own)
        used = {node.op_type for node in function.all_nodes() if node.domain == domain}
        if all(_since(name, domain, own) == _since(name, domain, wanted) for name in used):
            function.opset_imports[domain] = wanted


def _since(operator: str, domain: str, opset: int) -> int | None:
    known = defs.has(operator, opset, domain)
    return defs.get_schema(operator, opset, domain).since_version if known else None
