"""Defines `edge inspect`."""

from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_pinned, parse_shapes
from host_tools.cli.interruption import UNCHANGED, if_interrupted
from host_tools.cli.option_groups import Pinned, Shapes, keyword, one_of
from host_tools.cli.output import JsonFlag, show, showing_progress
from sdk.hardware.targets import TARGETS

app = typer.Typer()


@app.command()
@if_interrupted(UNCHANGED)
def inspect(
    file: Annotated[
        str,
        Argument(help="An ONNX model, a TFLite model, a bundle, or a deployed NAME[@VERSION]."),
    ],
    nodes: Annotated[
        bool,
        Option("--nodes", help="List every node with its attributes, shapes and quantization."),
    ] = False,
    target: Annotated[
        str | None,
        keyword(
            "--target",
            "KIND",
            f"Show what would not run on this kind of device: {one_of(TARGETS)}.",
        ),
    ] = None,
    shape: Shapes = None,
    pinned: Pinned = None,
    variant: Annotated[
        str | None,
        keyword("--variant", "NAME", "Look into this variant of a bundle. [default: the first]"),
    ] = None,
    member: Annotated[
        str | None, Option(metavar="NAME", help="Look into this model of a release's bundle.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs, operators, size and quantization."""
    from host_tools.cli.views.inspect import render

    shapes = parse_shapes(shape)
    with showing_progress() as progress:
        report = host_tools.inspect(
            file,
            nodes=nodes,
            target=target,
            shapes=shapes,
            set=parse_pinned(pinned),
            variant=variant,
            member=member,
            progress=progress,
        )
    show(report, as_json, render)
