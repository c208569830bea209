"""Renders commands.md from the parsers of `edge` and `edge-agent`."""

import re

from tests.commands import all_commands, flags
from tests.reference.markdown import code_list, page, paragraph, table

_INTRODUCTION = """\
`edge` runs on your computer, and `edge-agent` runs on a device. Add `--help` to any command to
see its options.

Every command takes `--json`, which prints the result as one JSON document on stdout and leaves
progress on stderr. The exit status is 0 when the job is done, 1 when it failed, 2 for bad usage
or input, and 130 after Ctrl-C. Each `edge` command is also [a Python function](python.md), whose
result has the same fields as the JSON."""


def render():
    commands = all_commands()
    links = (f"[`{each.name}`](#{each.name.replace(' ', '-')})" for each in commands)
    return page(
        "Commands",
        "the help texts",
        _INTRODUCTION,
        paragraph(" · ".join(links)),
        *_sections(commands),
    )


def _sections(commands):
    """Three or more options that an earlier command has explained are only named."""
    explained = {}
    for command in commands:
        yield f"## `{command.name}`"
        usage = " ".join([command.name, *(typed for typed, _ in command.arguments)])
        yield paragraph(command.summary + f" Type it as `{usage}`." * bool(command.arguments))
        options, by_first = [each for each in command.options if each[0] != "--json"], {}
        for option in options:
            by_first.setdefault(explained.setdefault(option, command.name), []).append(option)
        shared = {
            first: [flags(typed)[-1] for typed, _ in group]
            for first, group in by_first.items()
            if first != command.name and len(group) > 2
        }
        own = [each for each in options if explained[each] not in shared]
        rows = ((f"`{typed}`", _sentences(text)) for typed, text in command.arguments + own)
        yield table(("Argument or option", "Meaning"), rows)
        for first, named in shared.items():
            yield paragraph(
                f"It {'also ' * bool(own)}takes these options of `{first}`: {code_list(named)}."
            )


def _sentences(text):
    text = re.sub(r"\[default: (.*)\]", r"The default is \1.", text)
    text = re.sub(r"(?<![\w`-])--[a-z-]+", r"`\g<0>`", text)
    return text.replace("[required]", "This option is required.")
