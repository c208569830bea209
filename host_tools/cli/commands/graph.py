"""Defines `edge simplify`, `extract`, `split` and `edit`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_pairs
from host_tools.cli.interruption import WHOLE, if_interrupted
from host_tools.cli.option_groups import output_option, repeated, sample_options, with_groups
from host_tools.cli.output import JsonFlag, show, showing_progress
from host_tools.cli.views import graph
from host_tools.graph.simplify.passes import PASSES
from sdk.base.text import parse_size
from sdk.errors import InputError

app = typer.Typer()

Model = Annotated[Path, Argument(help="The ONNX model. It is never changed.")]
NoCheck = Annotated[
    bool,
    Option("--no-check", help="Write the result without loading or comparing it."),
]
Names = list[str] | None


@app.command()
@if_interrupted(WHOLE)
@with_groups(sample_options)
def simplify(
    model: Annotated[Path | None, Argument(help="The ONNX model. It is never changed.")] = None,
    *,
    out: Annotated[Path | None, output_option("Write the result to this file.")] = None,
    options: Any,
    skip: Annotated[Names, repeated("--skip", "PASS", "Skip this pass.")] = None,
    list_passes: Annotated[
        bool, Option("--list-passes", help="List the passes instead of simplifying.")
    ] = False,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Fold constants, remove dead nodes and fuse operators, without changing the answers."""
    if list_passes:
        show({"passes": PASSES}, as_json, graph.render_passes)
        return
    if model is None or out is None:
        raise InputError("Name the model and the result: edge simplify model.onnx -o simple.onnx")

    with showing_progress() as progress:
        result = host_tools.simplify(
            model, out, skip=skip or (), check=not no_check, progress=progress, **options
        )
    show(result, as_json, graph.render_simplified)


@app.command()
@if_interrupted(WHOLE)
def extract(
    model: Model,
    # Here --output names a tensor.
    out: Annotated[Path, Option("-o", metavar="FILE", help="Write the result to this file.")],
    inputs: Annotated[
        Names, repeated("--input", "NAME", "Start the part at this tensor or node.")
    ] = None,
    outputs: Annotated[
        Names, repeated("--output", "NAME", "End the part at this tensor or node.")
    ] = None,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Extract the part of a model that lies between named tensors or nodes."""
    result = host_tools.extract(
        model, out, inputs=inputs or (), outputs=outputs or (), check=not no_check
    )
    show(result, as_json, graph.render_extracted)


@app.command()
@if_interrupted(WHOLE)
def split(
    model: Model,
    max_size: Annotated[
        str, Option(metavar="SIZE", help="Keep each part within this size, such as 500MB.")
    ],
    out: Annotated[Path, output_option("Write the parts to this new or empty folder.", "FOLDER")],
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Split a model into parts of a limited size, which run one after another."""
    size = parse_size(max_size, "--max-size")
    with showing_progress() as progress:
        result = host_tools.split(model, out, max_size=size, check=not no_check, progress=progress)
    show(result, as_json, graph.render_split)


@app.command()
@if_interrupted(WHOLE)
def edit(
    model: Model,
    out: Annotated[Path, output_option("Write the result to this file.")],
    remove_node: Annotated[
        Names,
        repeated(
            "--remove-node",
            "NODE",
            "Remove this node. If it cannot be bypassed, the nodes that depend on it go too.",
        ),
    ] = None,
    remove_output: Annotated[
        Names, repeated("--remove-output", "TENSOR", "Remove this output.")
    ] = None,
    add_output: Annotated[
        Names, repeated("--add-output", "TENSOR", "Make this inner tensor an output.")
    ] = None,
    rename: Annotated[Names, repeated("--rename", "OLD=NEW", "Rename a tensor or node.")] = None,
    batch: Annotated[
        str | None,
        Option(
            metavar="4|N", help="Fix the batch size at a number, or give a name to let it vary."
        ),
    ] = None,
    no_check: NoCheck = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove nodes, change outputs, rename tensors, or set the batch size of a model."""
    result = host_tools.edit(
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
