"""Defines `edge dashboard`."""

import time
import webbrowser
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

import host_tools
from host_tools.cli.interruption import UNCHANGED, if_interrupted
from host_tools.cli.output import JsonFlag, remark, show

app = typer.Typer()


@app.command()
@if_interrupted(UNCHANGED)
def dashboard(
    port: Annotated[
        int | None,
        Option(
            "--port",
            metavar="PORT",
            help="Listen on this port of 127.0.0.1, or with 0 on any free port. [default: 8470]",
        ),
    ] = None,
    open_browser: Annotated[
        bool, Option("--open", help="Open the dashboard in your browser.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Serve a live, read-only page about the fleet, until Ctrl-C."""
    from host_tools.dashboard.server import DEFAULT_PORT

    port = DEFAULT_PORT if port is None else port
    with suppress(KeyboardInterrupt), host_tools.open_dashboard(port=port) as served:
        told = f"The dashboard is at {served.url} until you press Ctrl-C."
        show(served, as_json, lambda console, _: console.line_of(told))
        if open_browser and not webbrowser.open(served.url):
            remark("No browser was found. Open the address yourself.")
        while True:
            time.sleep(3600)
