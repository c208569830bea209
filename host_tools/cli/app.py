"""Gathers the commands, and turns errors into exit statuses."""

import importlib
import pkgutil
from collections.abc import Sequence

import typer

from host_tools.cli import commands
from host_tools.cli.output import PlainConsole, print_json
from sdk.errors import EdgeError, InputError
from sdk.version import VERSION

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{_module.name}").app)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Show edgeship's version."),
) -> None:
    """Put on each device the fastest form of a model that still gives the right answers."""
    if version or context.invoked_subcommand is None:
        typer.echo(VERSION if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str]) -> int:
    """0 done, 1 the job failed, 2 bad usage or input."""
    try:
        return int(app(arguments, prog_name="edge", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        message, status = _usage_message(error), 2
    except (EdgeError, OSError) as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
    PlainConsole(stderr=True).line_of(f"Error: {message}", style="red")
    if "--json" in arguments:
        print_json({"error": message})
    return status


def _usage_message(error: Exception) -> str:
    command = getattr(getattr(error, "ctx", None), "command_path", "edge")
    said = error.format_message() if hasattr(error, "format_message") else str(error)
    return f"{said} See `{command} --help`."
