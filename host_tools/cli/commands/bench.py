"""Defines `edge bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_counts, parse_pairs
from host_tools.cli.interruption import if_interrupted
from host_tools.cli.option_groups import (
    Devices,
    Tags,
    Target,
    Yes,
    confirmation,
    repeated,
    sample_options,
    with_groups,
)
from host_tools.cli.output import JsonFlag, remark, show, showing_progress
from sdk.errors import InputError

app = typer.Typer()


@app.command()
@if_interrupted("Devices stop the benchmark, and their models are unchanged.")
@with_groups(sample_options)
def bench(
    model: Annotated[
        str | None,
        Argument(
            metavar="NAME|FILE",
            help="A deployed NAME or NAME@VERSION, a model file, a bundle or a release's folder.",
        ),
    ] = None,
    *,
    member: Annotated[
        str | None,
        Option(metavar="NAME", help="Time only this model of a release. [default: each in turn]"),
    ] = None,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    batch: Annotated[
        list[str] | None,
        repeated("--batch", "N", "Time this batch size, or a list such as 1,4,16."),
    ] = None,
    threads: Annotated[
        list[str] | None,
        repeated("--threads", "N", "Time this thread count, or a list such as 1,2,4."),
    ] = None,
    seconds: Annotated[
        float | None,
        Option("--seconds", metavar="SECONDS", help="Time each row for this long. [default: 1]"),
    ] = None,
    options: Any,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Also write every measurement to this CSV file.")
    ] = None,
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Plot latency against batch size in this PNG, SVG or PDF file."
        ),
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Show earlier runs instead of timing.")
    ] = False,
    last: Annotated[
        int | None, Option(metavar="N", help="With --history, show this many runs. [default: 10]")
    ] = None,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Time each variant of a model on each backend, on this computer or on devices."""
    from host_tools.benchmark import chart, table
    from host_tools.cli.views.bench import render_benchmark

    inputs = (model, options.get("samples"))
    if csv is not None and plot is not None and csv.resolve() == plot.resolve():
        raise InputError("--csv and --plot name the same file. Give each its own.")
    if csv is not None:
        table.check_csv_path(csv, inputs)
    if plot is not None:
        chart.check_chart_path(plot, inputs)
    if history:
        if any((member, target, tag, batch, threads, seconds is not None, *options.values())):
            raise InputError("--history times nothing. Give it only a model, --device and --last.")
        result = host_tools.bench_history(
            model, devices=device or (), last=10 if last is None else last
        )
    elif model is None or last is not None:
        raise InputError("Give a model's name or file to time, or --history for earlier runs.")
    else:
        with showing_progress() as progress:
            result = host_tools.bench(
                model,
                member=member,
                target=target,
                devices=device or (),
                tags=parse_pairs(tag, "--tag"),
                batches=parse_counts(batch, "--batch"),
                threads=parse_counts(threads, "--threads"),
                seconds=1.0 if seconds is None else seconds,
                confirm=confirmation(yes),
                progress=progress,
                **options,
            )
    if csv is not None:
        result.write_csv(csv)
        remark(f"Wrote {csv}")
    if plot is not None and not any(run.measured for run in result.runs):
        remark("Nothing was measured, so there is no plot.")
    elif plot is not None:
        result.plot(plot)
        remark(f"Wrote {plot}")
    show(result, as_json, render_benchmark)
    raise typer.Exit(0 if history or result.succeeded else 1)
