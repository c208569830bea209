"""Reads the commands of `edge` and `edge-agent` from their parsers, and writes the reference."""

import argparse
import re
import typing

import typer

from agent.cli import build_parser
from host_tools.cli.app import app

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


def all_commands():
    return (*host_commands(), *agent_commands())


def _typed(action):
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    return ", ".join(action.option_strings) + (f" {value}" if action.nargs != 0 else "")


def command_reference():
    """An option that several commands share is explained where it first appears."""
    parts, explained = [_INTRODUCTION], {}
    for command in all_commands():
        usage = " ".join([command.name, *(typed for typed, _ in command.arguments)])
        parts.append(f"## `{usage}`\n\n{command.summary}\n")
        rows, shared = [each for each in command.arguments if each[1]], {}
        for option in command.options:
            if option[0] == "--json":
                continue
            if explained.setdefault(option, command.name) == command.name:
                rows.append(option)
            else:
                shared.setdefault(explained[option], []).append(f"`{flags(option[0])[-1]}`")
        if rows:
            lines = (f"| `{_cell(typed)}` | {_cell(_sentence(text))} |" for typed, text in rows)
            parts.append("\n".join(["| | |", "|---|---|", *lines]) + "\n")
        parts += [f"As in `{first}`: {', '.join(named)}.\n" for first, named in shared.items()]
    return "\n".join(parts)


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def _sentence(text):
    return text[:1].upper() + text[1:] + ("" if text.rstrip().endswith((".", "]")) else ".")


def flags(typed):
    return re.findall(r"(?<![\w<|\[-])--?[a-z][\w-]*", typed)
