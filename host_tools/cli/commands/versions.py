"""Defines `edge versions` and `edge prune`."""

from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.cli.interruption import REPEAT, UNCHANGED, if_interrupted
from host_tools.cli.option_groups import confirmation
from host_tools.cli.output import JsonFlag, PlainConsole, show, showing_progress

app = typer.Typer()


@app.command()
@if_interrupted(UNCHANGED)
def versions(
    name: Annotated[str, Argument(help="The name that the model was deployed under.")],
    as_json: JsonFlag = False,
) -> None:
    """List a model's versions, and say which of them you can roll back to."""
    from host_tools.cli.views.versions import render_versions

    with showing_progress() as progress:
        result = host_tools.versions(name, progress=progress)
    show(result, as_json, render_versions)


@app.command()
@if_interrupted(REPEAT)
def prune(
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would be deleted.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Free this computer, the hub and the blob store of the versions that nothing needs."""
    from host_tools.cli.views.versions import render_pruning

    with showing_progress() as progress:
        result = host_tools.prune(
            dry_run=dry_run,
            confirm=confirmation(yes),
            announce=lambda planned: render_pruning(PlainConsole(stderr=True), planned),
            progress=progress,
        )
    show(result, as_json, render_pruning)
    raise typer.Exit(0 if result.succeeded else 1)
