"""Reads signatures and fields from the source, where they are spelt the same on every machine."""

import ast
import functools
import inspect
import itertools
import sys
import typing
from pathlib import Path


class Field(typing.NamedTuple):
    name: str
    kind: str
    # The comment above it.
    comment: str


def parameters(function):
    """Each parameter as it is declared, with the value of its default."""
    declared, values = _definition(function).args, inspect.signature(function).parameters

    def spell(parameter, prefix=""):
        default = values[parameter.arg].default
        text = f"{prefix}{parameter.arg}: {_kind(parameter.annotation)}"
        if default is inspect.Parameter.empty:
            return text
        return f"{text} = {'...' if callable(default) else repr(default)}"

    return [
        *(spell(each) for each in declared.args if each.arg != "self"),
        *["*"] * bool(declared.kwonlyargs),
        *map(spell, declared.kwonlyargs),
        *(spell(each, "**") for each in filter(None, [declared.kwarg])),
    ]


def returned(function):
    return _kind(_definition(function).returns)


def own_fields(record):
    lines, _ = _module(record.__module__)
    for node in _definition(record).body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            above = map(str.strip, reversed(lines[: node.lineno - 1]))
            comment = [*itertools.takewhile(lambda line: line.startswith("#"), above)][::-1]
            yield Field(node.target.id, _kind(node.annotation), " ".join(x[2:] for x in comment))


def docstring(thing):
    """Only what was written: a dataclass without a docstring makes one up."""
    return ast.get_docstring(_definition(thing)) or ""


def _definition(thing):
    _, node = _module(thing.__module__)
    for name in thing.__qualname__.split("."):
        # The last one is the implementation of an overloaded function.
        node = [each for each in node.body if getattr(each, "name", None) == name][-1]
    return node


@functools.cache
def _module(name):
    text = Path(sys.modules[name].__file__).read_text("utf-8")
    return text.splitlines(), ast.parse(text)


def _kind(annotation):
    """A type in today's spelling. Code that runs on a device has to use that of Python 3.8."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return _kind(ast.parse(annotation.value, mode="eval").body)
    if isinstance(annotation, ast.Attribute):
        return annotation.attr
    if isinstance(annotation, ast.BinOp):
        either = f"{_kind(annotation.left)} | {_kind(annotation.right)}"
        return either.replace("str | PathLike[str]", "PathLike")
    if isinstance(annotation, ast.Tuple):
        return ", ".join(map(_kind, annotation.elts))
    if isinstance(annotation, ast.Subscript) and (outer := _kind(annotation.value)) != "Literal":
        inner = _kind(annotation.slice)
        if outer in ("Optional", "Unpack"):
            return inner + " | None" * (outer == "Optional")
        return f"{outer.lower() if outer in ('Tuple', 'Dict', 'List') else outer}[{inner}]"
    return ast.unparse(annotation)
