"""Reads the commands of `edge` and `edge-agent` from their parsers."""

import argparse
import functools
import re
import typing

import typer

from agent.cli import build_parser
from host_tools.cli.app import app


class Command(typing.NamedTuple):
    name: str
    summary: str
    # How each argument or option is typed, and its help.
    arguments: list[tuple[str, str]]
    options: list[tuple[str, str]]
    function: typing.Callable


def host_commands(command=None, name="edge"):
    command = command or _edge()
    if not hasattr(command, "commands") or (name != "edge" and command.invoke_without_command):
        context = typer.Context(command)
        arguments, options = [], []
        for each in command.params:
            if each.param_type_name == "argument":
                typed = (each.metavar or each.name).upper() + "..." * (each.nargs < 0)
                arguments.append((typed if each.required else f"[{typed}]", each.help or ""))
            elif record := each.get_help_record(context):
                options.append(record)
        yield Command(
            name, " ".join((command.help or "").split()), arguments, options, command.callback
        )
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from host_commands(child, f"{name} {word}")


def agent_commands():
    [choices] = (each.choices for each in build_parser()._actions if each.choices)
    for word, parser in choices.items():
        shown = [each for each in parser._actions[1:] if each.help != argparse.SUPPRESS]
        arguments = [(each.dest.upper(), each.help) for each in shown if not each.option_strings]
        options = [(_typed(each), each.help) for each in shown if each.option_strings]
        yield Command(
            f"edge-agent {word}",
            parser.description,
            arguments,
            options,
            parser.get_default("command"),
        )


def all_commands():
    return (*host_commands(), *agent_commands())


def parse(words):
    """Put a command line through its real parser, which raises if it is wrong. Nothing is run."""
    program, *arguments = words
    if program == "edge-agent":
        return build_parser().parse_args(arguments)
    assert program == "edge"
    command = _edge()
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command = command.commands[arguments.pop(0)]
    is_a_group = hasattr(command, "commands")
    assert not is_a_group or arguments[0].startswith("-"), f"There is no such command: {words}"
    return command.make_context(" ".join(words), arguments)


@functools.cache
def _edge():
    return typer.main.get_command(app)


def _typed(action):
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    return ", ".join(action.option_strings) + (f" {value}" if action.nargs != 0 else "")


def flags(typed):
    return re.findall(r"(?<![\w<|\[-])--?[a-z][\w-]*", typed)
