"""Defines `edge status`, `logs` and `doctor`."""

from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_pairs
from host_tools.cli.interruption import UNCHANGED, if_interrupted
from host_tools.cli.option_groups import Devices, Tags, Target, output_option
from host_tools.cli.output import JsonFlag, show, show_each, showing_progress

app = typer.Typer()


@app.command()
@if_interrupted(UNCHANGED)
def status(
    target: Target = None, device: Devices = None, tag: Tags = None, as_json: JsonFlag = False
) -> None:
    """Show each device's models, with their state and metrics."""
    from host_tools.cli.views.monitor import render_status

    with showing_progress() as progress:
        result = host_tools.status(
            target=target, devices=device or (), tags=parse_pairs(tag, "--tag"), progress=progress
        )
    show(result, as_json, render_status)


@app.command()
@if_interrupted(UNCHANGED)
def logs(
    device: Annotated[str, Argument(help="The device's name.")],
    lines: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Show this many of the last lines. [default: 100, or all with --since]",
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(metavar="TIME", help="Show the lines since this time, such as 2h or 2026-03-01."),
    ] = None,
    follow: Annotated[
        bool,
        Option(
            "--follow",
            "-f",
            help="Go on showing new lines, until Ctrl-C.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the log of a device's agent."""
    from host_tools.cli.views.monitor import render_logs

    with showing_progress() as progress:
        if follow:
            batches = host_tools.follow_logs(device, lines=lines, since=since, progress=progress)
            result = next(batches)
        else:
            result = host_tools.logs(device, lines=lines, since=since, progress=progress)
    if follow:
        with closing(batches), suppress(KeyboardInterrupt):
            show_each(chain([result], batches), as_json, render_logs)
    else:
        show(result, as_json, render_logs)


@app.command()
@if_interrupted(UNCHANGED)
def doctor(
    device: Devices = None,
    deep: Annotated[
        bool,
        Option("--deep", help="Also run test models on every backend, and write a report."),
    ] = False,
    output: Annotated[
        Path | None,
        output_option("Write the report to this file, in place of doctor-report.json."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test the setup of this computer or of a device, and say how to fix each problem."""
    from host_tools.cli.views.monitor import render_checkup

    with showing_progress() as progress:
        result = host_tools.doctor(
            devices=device or (), deep=deep, output=output, progress=progress
        )
    show(result, as_json, render_checkup)
    raise typer.Exit(0 if result.healthy else 1)
