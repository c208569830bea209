"""Defines `edge convert`, `quantize` and `compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import host_tools
from host_tools.builder.variants import CONVERTED_FAMILIES
from host_tools.cli.interruption import UNCHANGED, WHOLE, if_interrupted
from host_tools.cli.option_groups import (
    Target,
    accuracy_options,
    keyword,
    output_option,
    sample_options,
    with_groups,
)
from host_tools.cli.output import JsonFlag, show, showing_progress
from sdk.bundle.manifest import Verdict
from sdk.errors import InputError

app = typer.Typer()
_MODEL = "The model, as an ONNX, TorchScript or .pt2 file. It is never changed."
_TO = f"Convert to onnx, torchscript, {', '.join(CONVERTED_FAMILIES)} or tensorrt."
_REFERENCE = (
    "The original model: ONNX, TFLite, ncnn, a TensorRT engine, TorchScript, a bundle's "
    "variant as FILE.edge:VARIANT, or a deployed NAME[@VERSION][:VARIANT]."
)


@app.command()
@if_interrupted(WHOLE)
@with_groups(sample_options, accuracy_options)
def convert(
    model: Annotated[Path, Argument(help=_MODEL)],
    *,
    to: Annotated[str, keyword("--to", "FORMAT", _TO)],
    out: Annotated[Path, output_option("Write the result to this file.")],
    precision: Annotated[
        str | None,
        keyword(
            "--precision",
            "fp32|fp16|int8",
            "Use this precision. By default TFLite is int8 with --samples and fp32 without, and "
            "a TensorRT engine is fp16.",
        ),
    ] = None,
    opset: Annotated[
        int | None, Option(metavar="N", help="With --to onnx, use this opset. [default: 17]")
    ] = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to another format, and check that it gives the same answers."""
    from host_tools.cli.views import convert as view

    with showing_progress() as progress:
        result = host_tools.convert(
            model, out, to=to, precision=precision, opset=opset, progress=progress, **options
        )
    show(result, as_json, view.render_conversion)


@app.command()
@if_interrupted(WHOLE)
@with_groups(sample_options, accuracy_options)
def quantize(
    model: Annotated[Path | None, Argument(help=_MODEL)] = None,
    *,
    mode: Annotated[
        str | None,
        keyword(
            "--mode",
            "dynamic|static|fp16",
            "Make dynamic int8, static int8 or fp16. Static int8 needs --samples.",
        ),
    ] = None,
    out: Annotated[Path | None, output_option("Write the result to this file.")] = None,
    target: Target = None,
    options: Any,
    keep_inaccurate: Annotated[
        bool,
        Option(
            "--keep-inaccurate",
            help="Write the result even if it is inaccurate. The exit status is then 1.",
        ),
    ] = False,
    list_ops: Annotated[
        bool, Option("--list-ops", help="List the operators that each mode handles.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Quantize a model to int8 or fp16, and measure its accuracy and speed."""
    from host_tools.cli.views import convert as view

    if list_ops:
        from host_tools.toolbox.coverage import quantizable_operators

        if model is not None or out is not None:
            raise InputError("--list-ops quantizes nothing. Leave it out, or the model and -o.")
        show({"modes": quantizable_operators(mode)}, as_json, view.render_operators)
        return
    if model is None or mode is None or out is None:
        raise InputError(
            "Name the model, the mode and the result: "
            "edge quantize model.onnx --mode static --samples samples.npz -o int8.onnx"
        )

    with showing_progress() as progress:
        result = host_tools.quantize(
            model,
            out,
            mode=mode,
            target=target or "local",
            keep_inaccurate=keep_inaccurate,
            progress=progress,
            **options,
        )
    show(result, as_json, view.render_quantization)
    raise typer.Exit(1 if result.accuracy.verdict == Verdict.INACCURATE else 0)


@app.command()
@if_interrupted(UNCHANGED)
@with_groups(sample_options, accuracy_options)
def compare(
    reference: Annotated[str, Argument(help=_REFERENCE)],
    candidate: Annotated[
        str, Argument(help="The model to judge against it, in any of those formats.")
    ],
    *,
    layers: Annotated[
        bool,
        Option("--layers", help="Also compare the inner tensors, to find where the error starts."),
    ] = False,
    target: Target = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Check that two models give the same answers. The exit status is 1 if they do not."""
    from host_tools.cli.views import convert as view

    with showing_progress() as progress:
        result = host_tools.compare(
            reference,
            candidate,
            layers=layers,
            target=target or "local",
            progress=progress,
            **options,
        )
    show(result, as_json, view.render_comparison)
    raise typer.Exit(1 if result.differs else 0)
