"""Defines `edge history`."""

from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.cli.interruption import UNCHANGED, if_interrupted
from host_tools.cli.option_groups import Devices
from host_tools.cli.output import JsonFlag, show, showing_progress
from sdk.limits import DEFAULT_EVENTS

app = typer.Typer()
# One line of the table may stand for a thousand events.
_EVENTS_FOR_A_TABLE = 5 * DEFAULT_EVENTS


@app.command()
@if_interrupted(UNCHANGED)
def history(
    name: Annotated[str | None, Argument(help="The model. Without it, all of them.")] = None,
    device: Devices = None,
    at: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Show what each device ran then, such as at '2026-03-17 14:30', or 2h ago.",
        ),
    ] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="Leave out the events before this time.")
    ] = None,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Leave out the events after this time.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Show this many of the newest events.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show who deployed what and when, and what each device did."""
    from host_tools.cli.views.history import render_history

    usual = DEFAULT_EVENTS if as_json else _EVENTS_FOR_A_TABLE
    with showing_progress() as progress:
        result = host_tools.history(
            name,
            devices=device or (),
            at=at,
            since=since,
            until=until,
            limit=usual if limit is None else limit,
            progress=progress,
        )
    show(result, as_json, partial(render_history, whole=limit is not None))
