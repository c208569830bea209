"""`edge convert`, `quantize` and `compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from host_tools.cli.option_groups import (
    Target,
    accuracy_options,
    keyword,
    output_option,
    sample_options,
    with_groups,
)
from host_tools.cli.output import JsonFlag, show, showing_progress
from sdk.errors import InputError

app = typer.Typer()
_MODEL = "An ONNX, TorchScript or .pt2 file. It is never changed."
_FORM = "ONNX, TFLite, a TensorRT engine, TorchScript, or a bundle's variant as FILE.edge:VARIANT."


@app.command()
@with_groups(sample_options, accuracy_options)
def convert(
    model: Annotated[Path, Argument(help=_MODEL)],
    *,
    to: Annotated[
        str, keyword("--to", "FORMAT", "One of onnx, torchscript, tflite, edgetpu or tensorrt.")
    ],
    out: Annotated[Path, output_option("The file to write.")],
    precision: Annotated[
        str | None,
        keyword(
            "--precision",
            "fp32|fp16|int8",
            "By default TFLite is int8 with --samples and fp32 without; an engine is fp16.",
        ),
    ] = None,
    opset: Annotated[int | None, Option(metavar="N", help="For --to onnx. [default: 17]")] = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Write a model in another format, once that gives the same answers."""
    from host_tools.cli.views import convert as view
    from host_tools.toolbox import conversion

    with showing_progress() as progress:
        result = conversion.convert(
            model, out, to=to, precision=precision, opset=opset, progress=progress, **options
        )
    show(result, as_json, view.render_conversion)


@app.command()
@with_groups(sample_options, accuracy_options)
def quantize(
    model: Annotated[Path | None, Argument(help=_MODEL)] = None,
    *,
    mode: Annotated[
        str | None, keyword("--mode", "dynamic|static|fp16", "Static int8 needs --samples.")
    ] = None,
    out: Annotated[Path | None, output_option("The file to write.")] = None,
    target: Target = None,
    options: Any,
    keep_inaccurate: Annotated[
        bool, Option("--keep-inaccurate", help="Write even an inaccurate result, and exit with 1.")
    ] = False,
    list_ops: Annotated[
        bool, Option("--list-ops", help="List the operators that each mode handles.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make an ONNX model int8 or fp16, and measure its accuracy and speed."""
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
    from host_tools.toolbox import quantization

    with showing_progress() as progress:
        result = quantization.quantize(
            model,
            out,
            mode=mode,
            target=target or "local",
            keep_inaccurate=keep_inaccurate,
            progress=progress,
            **options,
        )
    show(result, as_json, view.render_quantization)
    raise typer.Exit(1 if result.accuracy.verdict == "inaccurate" else 0)


@app.command()
@with_groups(sample_options, accuracy_options)
def compare(
    reference: Annotated[str, Argument(help=_FORM)],
    candidate: Annotated[str, Argument(help="Another form of the same model.")],
    *,
    layers: Annotated[
        bool, Option("--layers", help="Compare inner tensors too, and find where the error starts.")
    ] = False,
    target: Target = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Check that two forms of a model agree; exit with 1 if they differ beyond the limit."""
    from host_tools.cli.views import convert as view
    from host_tools.toolbox import comparison

    with showing_progress() as progress:
        result = comparison.compare(
            reference,
            candidate,
            layers=layers,
            target=target or "local",
            progress=progress,
            **options,
        )
    show(result, as_json, view.render_comparison)
    raise typer.Exit(1 if result.differs else 0)
