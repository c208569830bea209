"""`edge inspect`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from host_tools.cli.option_groups import Shapes, keyword, one_of
from host_tools.cli.output import JsonFlag, show, showing_progress
from host_tools.cli.values import parse_shapes
from sdk.hardware.targets import TARGETS

app = typer.Typer()


@app.command()
def inspect(
    file: Annotated[Path, Argument(help="An ONNX model, a TFLite model or a bundle.")],
    nodes: Annotated[
        bool, Option("--nodes", help="List every node: attributes, shapes, quantization.")
    ] = False,
    target: Annotated[
        str | None, keyword("--target", "KIND", f"Say what would not run on {one_of(TARGETS)}.")
    ] = None,
    shape: Shapes = None,
    variant: Annotated[
        str | None,
        keyword("--variant", "NAME", "The bundle's variant to look into. [default: its first]"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs, operators, size and quantization."""
    from host_tools.cli.views.inspect import render
    from host_tools.inspection import inspector

    shapes = parse_shapes(shape)
    with showing_progress() as progress:
        report = inspector.inspect(
            file, nodes=nodes, target=target, shapes=shapes, variant=variant, progress=progress
        )
    show(report, as_json, render)
