"""edge simplify, extract, split and edit."""

from pathlib import Path
from typing import Annotated, Any

import typer

from host_tools.cli import graph_view
from host_tools.cli.option_groups import sample_options, with_groups
from host_tools.cli.output import JsonFlag, show, showing_progress
from host_tools.cli.values import parse_pairs, parse_size
from host_tools.graph.passes import PASSES
from sdk.errors import InputError

app = typer.Typer()

Model = Annotated[Path, typer.Argument(help="An ONNX model. It is never changed.")]
Output = Annotated[Path, typer.Option("-o", "--output", help="The file to write.")]
NoCheck = Annotated[
    bool,
    typer.Option("--no-check", help="Write the result without loading or comparing it."),
]
Names = list[str] | None


@app.command()
@with_groups(sample_options)
def simplify(
    model: Annotated[
        Path | None, typer.Argument(help="An ONNX model. It is never changed.")
    ] = None,
    *,
    out: Annotated[Path | None, typer.Option("-o", "--output", help="The file to write.")] = None,
    options: Any,
    skip: Annotated[Names, typer.Option(metavar="PASS", help="Leave a pass out.")] = None,
    list_passes: Annotated[bool, typer.Option("--list-passes", help="List the passes.")] = False,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Fold constants, remove dead nodes and fuse operators, keeping the answers."""
    if list_passes:
        show({"passes": PASSES}, as_json, graph_view.passes)
        return
    if model is None or out is None:
        raise InputError("Name the model and the result: edge simplify model.onnx -o simple.onnx")
    from host_tools.toolbox import simplifying

    with showing_progress() as progress:
        result = simplifying.simplify(
            model, out, skip=skip or (), check=not no_check, progress=progress, **options
        )
    show(result, as_json, graph_view.simplified)


@app.command()
def extract(
    model: Model,
    # Here --output names a tensor.
    out: Annotated[Path, typer.Option("-o", help="The file to write.")],
    inputs: Annotated[
        Names, typer.Option("--input", metavar="NAME", help="A tensor or node to start at.")
    ] = None,
    outputs: Annotated[
        Names, typer.Option("--output", metavar="NAME", help="A tensor or node to end at.")
    ] = None,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Take the part of a model between named tensors or nodes."""
    from host_tools.graph import extraction

    result = extraction.extract(
        model, out, inputs=inputs or (), outputs=outputs or (), check=not no_check
    )
    show(result, as_json, graph_view.extracted)


@app.command()
def split(
    model: Model,
    max_size: Annotated[str, typer.Option(metavar="500MB", help="The most that a part may take.")],
    out: Annotated[Path, typer.Option("-o", "--output", help="A new or empty folder.")],
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Divide a model into parts under a size, to be run in order."""
    from host_tools.graph import splitting

    size = parse_size(max_size, "--max-size")
    with showing_progress() as progress:
        result = splitting.split(model, out, max_size=size, check=not no_check, progress=progress)
    show(result, as_json, graph_view.split)


@app.command()
def edit(
    model: Model,
    out: Output,
    remove_node: Annotated[
        Names, typer.Option(metavar="NODE", help="Bypass a node, or drop what depends on it.")
    ] = None,
    remove_output: Annotated[Names, typer.Option(metavar="TENSOR", help="Drop an output.")] = None,
    add_output: Annotated[
        Names, typer.Option(metavar="TENSOR", help="Make an inner tensor an output.")
    ] = None,
    rename: Annotated[
        Names, typer.Option(metavar="OLD=NEW", help="Rename a tensor or node.")
    ] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="4|N", help="Set the batch size; a name leaves it free.")
    ] = None,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove nodes, change outputs, rename, or set the batch size."""
    from host_tools.graph import editing

    result = editing.edit(
        model,
        out,
        remove_nodes=remove_node or (),
        remove_outputs=remove_output or (),
        add_outputs=add_output or (),
        rename=parse_pairs(rename, "--rename", at_last=True),
        batch=int(batch) if batch and batch.isdecimal() and len(batch) < 10 else batch,
        check=not no_check,
    )
    show(result, as_json, graph_view.edited)
