"""Defines `edge drift`."""

from typing import Annotated

import typer
from typer import Argument

import host_tools
from host_tools.base.values import parse_pairs
from host_tools.cli.interruption import UNCHANGED, if_interrupted
from host_tools.cli.option_groups import Devices, Tags, Target
from host_tools.cli.output import JsonFlag, show, showing_progress

app = typer.Typer()


@app.command()
@if_interrupted(UNCHANGED)
def drift(
    name: Annotated[str, Argument(help="The model, a release, or a member such as ocr/rec.")],
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how each device's recent inputs and answers differ from the model's samples."""
    from host_tools.cli.views.drift import render_drift

    tags = parse_pairs(tag, "--tag")
    with showing_progress() as progress:
        result = host_tools.drift(
            name, target=target, devices=device or (), tags=tags, progress=progress
        )
    show(result, as_json, render_drift)
