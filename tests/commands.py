"""Reads the commands of `edge` and `edge-agent` from their parsers, and writes the reference."""

import argparse
import functools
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


def command_reference():
    """A run of options that several commands share is explained where it first appears."""
    parts, explained = [_INTRODUCTION], {}
    for command in all_commands():
        usage = " ".join([command.name, *(typed for typed, _ in command.arguments)])
        parts.append(f"## `{usage}`\n\n{command.summary}\n")
        options, by_first = [each for each in command.options if each[0] != "--json"], {}
        for option in options:
            by_first.setdefault(explained.setdefault(option, command.name), []).append(option)
        shared = {
            first: [f"`{flags(typed)[-1]}`" for typed, _ in group]
            for first, group in by_first.items()
            if first != command.name and len(group) > 2
        }
        own = [each for each in options if explained[each] not in shared]
        if rows := [each for each in command.arguments if each[1]] + own:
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
