"""`edge simplify`, `extract`, `split` and `edit`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from host_tools.cli.option_groups import output_option, repeated, sample_options, with_groups
from host_tools.cli.output import JsonFlag, show, showing_progress
from host_tools.cli.values import parse_pairs
from host_tools.cli.views import graph
from host_tools.graph.simplify.passes import PASSES
from sdk.base.text import parse_size
from sdk.errors import InputError

app = typer.Typer()

Model = Annotated[Path, Argument(help="An ONNX model. It is never changed.")]
NoCheck = Annotated[
    bool,
    Option("--no-check", help="Write the result without loading or comparing it."),
]
Names = list[str] | None


@app.command()
@with_groups(sample_options)
def simplify(
    model: Annotated[Path | None, Argument(help="An ONNX model. It is never changed.")] = None,
    *,
    out: Annotated[Path | None, output_option("The file to write.")] = None,
    options: Any,
    skip: Annotated[Names, repeated("--skip", "PASS", "Leave a pass out.")] = None,
    list_passes: Annotated[bool, Option("--list-passes", help="List the passes.")] = False,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Fold constants, remove dead nodes and fuse operators, keeping the answers."""
    if list_passes:
        show({"passes": PASSES}, as_json, graph.render_passes)
        return
    if model is None or out is None:
        raise InputError("Name the model and the result: edge simplify model.onnx -o simple.onnx")
    from host_tools.toolbox import simplifying

    with showing_progress() as progress:
        result = simplifying.simplify(
            model, out, skip=skip or (), check=not no_check, progress=progress, **options
        )
    show(result, as_json, graph.render_simplified)


@app.command()
def extract(
    model: Model,
    # Here --output names a tensor.
    out: Annotated[Path, Option("-o", metavar="FILE", help="The file to write.")],
    inputs: Annotated[Names, repeated("--input", "NAME", "A tensor or node to start at.")] = None,
    outputs: Annotated[Names, repeated("--output", "NAME", "A tensor or node to end at.")] = None,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Take the part of a model between named tensors or nodes."""
    from host_tools.graph.surgery import extraction

    result = extraction.extract(
        model, out, inputs=inputs or (), outputs=outputs or (), check=not no_check
    )
    show(result, as_json, graph.render_extracted)


@app.command()
def split(
    model: Model,
    max_size: Annotated[str, Option(metavar="SIZE", help="The most for a part, such as 500MB.")],
    out: Annotated[Path, output_option("A new or empty folder.", "FOLDER")],
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Divide a model into parts under a size, to be run in order."""
    from host_tools.graph.surgery import splitting

    size = parse_size(max_size, "--max-size")
    with showing_progress() as progress:
        result = splitting.split(model, out, max_size=size, check=not no_check, progress=progress)
    show(result, as_json, graph.render_split)


@app.command()
def edit(
    model: Model,
    out: Annotated[Path, output_option("The file to write.")],
    remove_node: Annotated[
        Names, repeated("--remove-node", "NODE", "Bypass a node, or drop what depends on it.")
    ] = None,
    remove_output: Annotated[
        Names, repeated("--remove-output", "TENSOR", "Drop an output.")
    ] = None,
    add_output: Annotated[
        Names, repeated("--add-output", "TENSOR", "Make an inner tensor an output.")
    ] = None,
    rename: Annotated[Names, repeated("--rename", "OLD=NEW", "Rename a tensor or node.")] = None,
    batch: Annotated[
        str | None, Option(metavar="4|N", help="Set the batch size, or free it under a name.")
    ] = None,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove nodes, change outputs, rename, or set the batch size."""
    from host_tools.graph.surgery import editing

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
    show(result, as_json, graph.render_edited)
