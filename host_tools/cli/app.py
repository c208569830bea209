"""Collects the commands into `edge`, and turns their errors into exit statuses."""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperGroup

from host_tools.cli import commands
from host_tools.cli.interruption import describe_interrupt
from host_tools.cli.output import PlainConsole, as_utf8, print_json
from host_tools.deployment.comparing.verdict import ComparisonError
from sdk.base.text import file_trouble
from sdk.errors import EdgeError, InputError
from sdk.version import VERSION

# The help lists the commands in the order that users need them. Any others follow.
_ORDER = (
    *("deploy", "build", "status", "drift", "collect", "promote", "rollback", "remove"),
    *("versions", "prune"),
    *("history", "logs", "bench", "doctor", "dashboard"),
    *("plan", "apply"),
    *("init", "device", "key", "hub"),
    *("inspect", "simplify", "extract", "split", "edit", "convert", "quantize", "compare"),
)


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        places = {name: place for place, name in enumerate(_ORDER)}
        listed = sorted(self.commands, key=lambda name: places.get(name, len(places)))
        self.commands = {name: self.commands[name] for name in listed}
        _keep_summaries_whole(self)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:  # typer would exit without a message.
            raise typer.Abort from interrupt


def _keep_summaries_whole(group: Any) -> None:
    """Set each `short_help`, or the list of commands would cut its summary to one line."""
    for command in getattr(group, "commands", {}).values():
        command.short_help = command.short_help or (command.help or "").partition("\n\n")[0]
        _keep_summaries_whole(command)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{_module.name}").app)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Show edgeship's version."),
) -> None:
    """Deploy to each device the fastest variant of a model that still gives the right answers."""
    if version or context.invoked_subcommand is None:
        typer.echo(VERSION if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str]) -> int:
    """Return the exit status: 0 if done, 1 if failed, 2 for bad input and 130 if interrupted."""
    details: dict[str, object] = {}
    try:
        return int(app(arguments, prog_name="edge", standalone_mode=False) or 0)
    except typer.Abort as abort:
        message, status = describe_interrupt(abort), 130
    except typer.TyperException as error:
        if str(error).startswith("Usage:"):  # A group without a command prints its help.
            typer.echo(str(error), err=True)
            return 2
        message, status = _usage_message(error), 2
    except ComparisonError as error:
        message, status, details = str(error), 1, {"comparisons": error.comparisons}
    except EdgeError as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
    except OSError as error:
        message, status = file_trouble(error), 1
    if status == 1 and arguments[0] == "plan":  # Its 1 says that something would change.
        status = 2
    shown = message if status == 130 else f"Error: {message}"
    PlainConsole(stderr=True).line_of(shown, style="red")
    if "--json" in arguments:
        print_json({"error": as_utf8(message), **details})
    return status


def _usage_message(error: Exception) -> str:
    command = getattr(getattr(error, "ctx", None), "command_path", "edge")
    said = error.format_message() if hasattr(error, "format_message") else str(error)
    return f"{said if said.endswith(('.', '?')) else said + '.'} See `{command} --help`."
