"""Entry point of `edge`: gathers the commands, and turns errors into exit statuses."""

import importlib
import pkgutil
import signal
import sys

import typer

from host_tools.cli import commands
from host_tools.cli.output import PlainConsole, print_json
from sdk.errors import EdgeError, InputError

app = typer.Typer(
    help="Put on each device the fastest form of a model that still gives the right answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{_module.name}").app)


def main() -> None:
    # Being terminated cleans up just as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="edge")
    except (EdgeError, OSError) as error:
        PlainConsole(stderr=True).line_of(f"Error: {error}", style="red")
        if "--json" in sys.argv:
            print_json({"error": str(error)})
        sys.exit(2 if isinstance(error, InputError) else 1)
