"""Lists what users' programs may rely on: names, arguments, flags, routes and JSON fields.

`python -m tests.surface` rewrites the two files that are made from it.
"""

import argparse
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import msgspec
import typer

import host_tools
import sdk
from agent.cli import build_parser
from agent.http.app import create_app
from host_tools.cli.app import app
from sdk.store import Store
from tests.tools import ROOT

PUBLIC = ROOT / "tests/fixtures/public.txt"
REFERENCE = ROOT / "docs/commands.md"

_INTRODUCTION = """\
# Commands

<!-- Made from the code by `python -m tests.surface`. -->

Every command takes `--json`, which prints one document on stdout and leaves progress on stderr. The
exit status is 0 when the job is done, 1 when it failed, and 2 for bad usage or input. Each `edge`
command is also a function of `host_tools`, whose result has the same fields as the JSON.
"""


class Command(typing.NamedTuple):
    name: str
    summary: str
    # How each argument or option is typed, and its help.
    arguments: list[tuple[str, str]]
    options: list[tuple[str, str]]


def host_commands(command=None, name="edge"):
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands") or (name != "edge" and command.invoke_without_command):
        context = typer.Context(command)
        arguments, options = [], []
        for each in command.params:
            if each.param_type_name == "argument":
                typed = (each.metavar or each.name).upper() + "..." * (each.nargs < 0)
                arguments.append((typed if each.required else f"[{typed}]", each.help or ""))
            elif record := each.get_help_record(context):
                options.append(record)
        yield Command(name, " ".join((command.help or "").split()), arguments, options)
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from host_commands(child, f"{name} {word}")


def agent_commands():
    [choices] = (each.choices for each in build_parser()._actions if each.choices)
    for word, parser in choices.items():
        shown = [each for each in parser._actions[1:] if each.help != argparse.SUPPRESS]
        arguments = [(each.dest.upper(), each.help) for each in shown if not each.option_strings]
        options = [(_typed(each), each.help) for each in shown if each.option_strings]
        yield Command(f"edge-agent {word}", parser.description, arguments, options)


def _typed(action):
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    return ", ".join(action.option_strings) + (f" {value}" if action.nargs != 0 else "")


def command_reference():
    """An option that several commands share is explained where it first appears."""
    parts, explained = [_INTRODUCTION], {}
    for command in (*host_commands(), *agent_commands()):
        usage = " ".join([command.name, *(typed for typed, _ in command.arguments)])
        parts.append(f"## `{usage}`\n\n{command.summary}\n")
        rows, shared = [each for each in command.arguments if each[1]], {}
        for option in command.options:
            if option[0] == "--json":
                continue
            if explained.setdefault(option, command.name) == command.name:
                rows.append(option)
            else:
                shared.setdefault(explained[option], []).append(f"`{_flags(option[0])[-1]}`")
        if rows:
            lines = (f"| `{_cell(typed)}` | {_cell(_sentence(text))} |" for typed, text in rows)
            parts.append("\n".join(["| | |", "|---|---|", *lines]) + "\n")
        parts += [f"As in `{first}`: {', '.join(flags)}.\n" for first, flags in shared.items()]
    return "\n".join(parts)


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def _sentence(text):
    return text[:1].upper() + text[1:] + ("" if text.rstrip().endswith((".", "]")) else ".")


def _flags(typed):
    return re.findall(r"(?<![\w<|\[-])--?[a-z][\w-]*", typed)


def public_names():
    lines = [*_commands(), *_sdk_names(), *_host_names(), *_routes(), *_variables()]
    return sorted(set(lines))


def _commands():
    for command in (*host_commands(), *agent_commands()):
        yield " ".join([command.name, *(typed for typed, _ in command.arguments)])
        yield from (
            f"{command.name} {flag}" for typed, _ in command.options for flag in _flags(typed)
        )


def _sdk_names():
    for name in sdk.__all__:
        value = getattr(sdk, name)
        yield f"sdk.{name}"
        if inspect.isfunction(value):
            yield from _parameters(f"sdk.{name}", value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"sdk.{name} is {', '.join(base.__name__ for base in value.__bases__)}"
        elif inspect.isclass(value):
            for member in {*vars(value), *vars(value).get("__annotations__", ())}:
                if not member.startswith("_"):
                    yield f"sdk.{name}.{member}"
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield from _parameters(f"sdk.{name}.{member}", method)


def _host_names():
    for name in host_tools.__all__:
        function = getattr(host_tools, name)
        yield from _parameters(f"host_tools.{name}", function)
        returned = inspect.signature(function).return_annotation
        yield f"host_tools.{name} gives {', '.join(each.__name__ for each in _records(returned))}"
        yield from _fields(returned, set())


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate(p for p in parameters if p.name != "self"):
        if each.kind is each.VAR_KEYWORD and typing.get_args(each.annotation):
            [keywords] = typing.get_args(each.annotation)
            yield from (f"{name}({keyword}=)" for keyword in keywords.__annotations__)
        elif each.kind is each.KEYWORD_ONLY:
            yield f"{name}({each.name}=)"
        else:
            yield f"{name}({position}: {each.name})"


def _records(kind):
    """The dataclasses and structs that a type is made of."""
    if inspect.isclass(kind) and not typing.get_args(kind):
        return [kind] if dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct) else []
    return [record for part in typing.get_args(kind) for record in _records(part)]


def _fields(kind, seen):
    for record in set(_records(kind)) - seen:
        seen.add(record)
        for name, inner in typing.get_type_hints(record).items():
            if not name.startswith("_") and typing.get_origin(inner) is not typing.ClassVar:
                parts = ", ".join(each.__name__ for each in _records(inner))
                yield f"json {record.__name__}.{name}" + (f": {parts}" if parts else "")
                yield from _fields(inner, seen)


def _routes():
    routes = create_app(Store(Path("unused")), token=None)._app.routes
    return [f"http {method} {route.path}" for route in routes for method in route.methods]


def _variables():
    sources = (
        path for top in ("sdk", "agent", "host_tools") for path in (ROOT / top).rglob("*.py")
    )
    for path in sources:
        yield from (f"env {name}" for name in re.findall(r'"(EDGE_[A-Z_]+)"', path.read_text()))


if __name__ == "__main__":
    PUBLIC.write_text("\n".join(public_names()) + "\n")
    REFERENCE.write_text(command_reference())
