"""`edge dashboard`."""

import time
import webbrowser
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

from host_tools.cli.output import JsonFlag, remark, show

app = typer.Typer()


@app.command()
def dashboard(
    port: Annotated[
        int | None,
        Option(
            "--port", metavar="PORT", help="On 127.0.0.1; 0 takes any free one. [default: 8470]"
        ),
    ] = None,
    open_browser: Annotated[bool, Option("--open", help="Open it in your browser.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Serve a live, read-only page about the fleet, until Ctrl-C."""
    from host_tools.dashboard.server import DEFAULT_PORT, open_dashboard

    port = DEFAULT_PORT if port is None else port
    with suppress(KeyboardInterrupt), open_dashboard(port=port) as served:
        told = f"The dashboard is at {served.url} until you press Ctrl-C."
        show(served, as_json, lambda console, _: console.line_of(told))
        if open_browser and not webbrowser.open(served.url):
            remark("No browser was found. Open the address yourself.")
        while True:
            time.sleep(3600)
