"""Defines `edge plan` and `edge apply`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.cli.interruption import REPEAT, UNCHANGED, if_interrupted
from host_tools.cli.option_groups import Yes, confirmation
from host_tools.cli.output import JsonFlag, PlainConsole, show, showing_progress

app = typer.Typer()
FleetFile = Annotated[
    Path, Argument(metavar="FLEET.toml", help="The file that says which devices run which bundles.")
]
Prune = Annotated[
    bool,
    Option(
        "--prune",
        help="Also remove the models, shadows and standing orders that the file leaves out.",
    ),
]
Retry = Annotated[
    bool, Option("--retry", help="Also send again a version that was rejected or rolled back.")
]


@app.command()
@if_interrupted(UNCHANGED)
def plan(
    file: FleetFile, prune: Prune = False, retry: Retry = False, as_json: JsonFlag = False
) -> None:
    """Show what `edge apply` would change, and the bytes that it would send.

    The exit status is 0 if nothing would change, 1 if something would, and 2 after any error.
    """
    from host_tools.cli.views.plan import render_plan

    with showing_progress() as progress:
        result = host_tools.plan(file, prune=prune, retry=retry, progress=progress)
    show(result, as_json, render_plan)
    raise typer.Exit(1 if result.would_change else 0)


@app.command()
@if_interrupted(f"Part of the plan may be done. {REPEAT}")
def apply(
    file: FleetFile,
    prune: Prune = False,
    retry: Retry = False,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Make the fleet run what a fleet file says. Repeating this changes nothing more."""
    from host_tools.cli.views.plan import render_applied, render_changes

    with showing_progress() as progress:
        result = host_tools.apply(
            file,
            prune=prune,
            retry=retry,
            confirm=confirmation(yes),
            announce=lambda found: render_changes(PlainConsole(stderr=True), found),
            progress=progress,
        )
    show(result, as_json, render_applied)
    raise typer.Exit(0 if result.succeeded else 1)
