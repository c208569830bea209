"""Defines `edge collect`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_pairs
from host_tools.cli.interruption import if_interrupted
from host_tools.cli.option_groups import Devices, Tags, Target
from host_tools.cli.output import JsonFlag, show, showing_progress

app = typer.Typer()


@app.command()
@if_interrupted("Nothing is lost. Run the same command again to resume.")
def collect(
    name: Annotated[str, Argument(help="The model, a release, or a member such as ocr/rec.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Add the inputs to this folder.")
    ],
    uncertain: Annotated[
        bool, Option("--uncertain", help="Take only the inputs of which the model was uncertain.")
    ] = False,
    disagreed: Annotated[
        bool,
        Option(
            "--disagreed",
            help="Take only the inputs on which the audit or a shadow disagreed. With "
            "--uncertain, take both kinds.",
        ),
    ] = False,
    most: Annotated[
        int | None,
        Option("--max", metavar="N", help="Take at most this many in all, kept inputs first."),
    ] = None,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    as_json: JsonFlag = False,
) -> None:
    """Bring kept and captured inputs back from the devices, into a folder for --samples."""
    from host_tools.cli.views.collect import render_collection

    tags = parse_pairs(tag, "--tag")
    with showing_progress() as progress:
        result = host_tools.collect(
            name,
            output,
            uncertain=uncertain,
            disagreed=disagreed,
            max=most,
            target=target,
            devices=device or (),
            tags=tags,
            progress=progress,
        )
    show(result, as_json, render_collection)
    raise typer.Exit(1 if any(each.error for each in result.devices) else 0)
