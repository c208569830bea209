"""edge inspect."""

from pathlib import Path
from typing import Annotated

import typer

from host_tools.cli.output import JsonFlag, show
from host_tools.cli.values import parse_shapes

app = typer.Typer()


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="An ONNX model, a TFLite model or a bundle.")],
    nodes: Annotated[
        bool, typer.Option("--nodes", help="List every node: attributes, shapes, quantization.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="Say what would not run on local, rpi, jetson or coral.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=1x3x224x224", help="Work out shapes for this input size."),
    ] = None,
    variant: Annotated[
        str | None, typer.Option(help="The variant of a bundle to look into; else its first.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs, operators, size and quantization."""
    from host_tools.cli.inspect_view import render
    from host_tools.inspection import inspector

    report = inspector.inspect(
        file, nodes=nodes, target=target, shapes=parse_shapes(shape), variant=variant
    )
    show(report, as_json, render)
