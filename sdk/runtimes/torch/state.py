"""Tells whether a call changes a TorchScript module, and so the answers to later calls."""

from __future__ import annotations

from typing import Any


def changes_itself(module: Any) -> bool:
    graph = module.inlined_graph
    return _writes(graph, {next(graph.inputs()).unique()})


def _writes(block: Any, own: set[int]) -> bool:
    """`own` gathers the values that may share memory with the module: its parts, and views."""
    for node in block.nodes():
        kind, inner = node.kind(), list(node.blocks())
        is_own = [value.unique() in own for value in node.inputs()]
        if kind == "prim::SetAttr" and is_own[0]:
            return True
        if kind == "prim::Constant":  # Tracing makes one of a tensor that is no buffer.
            shares = node.output().type().kind() == "TensorType"
        elif any(is_own) and (schema := _schema(node)) is not None:
            if any(mine and _is_written(each) for mine, each in zip(is_own, schema.arguments)):
                return True
            shares = any(each.alias_info is not None for each in schema.returns)
        else:
            shares = any(is_own)
        for body in inner:
            own.update(value.unique() for value in (body.inputs() if shares else ()))
            if _writes(body, own):
                return True
            shares = shares or any(value.unique() in own for value in body.outputs())
        if shares:
            own.update(value.unique() for value in node.outputs() if _is_mutable(value))
    return False


def _schema(node: Any) -> Any:
    import torch

    text = node.schema()
    return None if text == "(no schema)" else torch._C.parse_schema(text)


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _is_mutable(value: Any) -> bool:
    return value.type().kind() not in ("BoolType", "FloatType", "IntType", "NoneType", "StringType")
