"""`edge deploy`, `build`, `rollback` and `remove`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import host_tools
from host_tools.cli.option_groups import (
    AllowInterfaceChange,
    Devices,
    Tags,
    Target,
    Timeout,
    Yes,
    accuracy_options,
    bundle_options,
    confirmation,
    keyword,
    output_option,
    sample_options,
    with_groups,
)
from host_tools.cli.output import JsonFlag, show, showing_progress
from host_tools.cli.values import parse_amount, parse_pairs

app = typer.Typer()
ModelName = Annotated[str, Argument(help="The name that it was deployed under.")]
MinActive = Annotated[
    str | None,
    Option(metavar="N|N%", help="Succeed once so many devices are done. [default: all]"),
]


@app.command()
@with_groups(sample_options, accuracy_options, bundle_options)
def deploy(
    model: Annotated[Path, Argument(help="A model file, or a bundle from `edge build`.")],
    *,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    options: Any,
    require: Annotated[
        str | None,
        keyword("--require", "PROVIDER", "Reject unless it runs on tensorrt, cuda or edgetpu."),
    ] = None,
    allow_interface_change: AllowInterfaceChange = False,
    allow_unguarded: Annotated[
        bool,
        Option("--allow-unguarded", help="Let agents too old for the guard run lossy variants."),
    ] = False,
    max_latency: Annotated[
        str | None, Option(metavar="MS", help="Roll back if apps' calls take longer than this.")
    ] = None,
    max_threads: Annotated[
        int | None, Option(metavar="N", help="Let the model use at most this many CPU threads.")
    ] = None,
    canary: Annotated[
        str | None, Option(metavar="N|N%", help="Go in waves, the first of so many online devices.")
    ] = None,
    soak: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long each wave is watched. [default: 120]"),
    ] = None,
    min_calls: Annotated[
        int | None,
        Option(metavar="N", help="The calls that apps must make in a wave. [default: 100]"),
    ] = None,
    max_failures: Annotated[
        int | None, Option(metavar="N", help="The canaries that may fail. [default: 0]")
    ] = None,
    min_active: MinActive = None,
    detach: Annotated[
        bool, Option("--detach", help="Do not wait: a hub or blob store serves the devices.")
    ] = False,
    timeout: Timeout = 3600,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a model and put it on devices; by default on this computer."""
    from host_tools.cli.views.deploy import announce_shipment, render_deployment

    latency = None if max_latency is None else parse_amount(max_latency, "--max-latency", "ms")
    with showing_progress() as progress:
        result = host_tools.deploy(
            model,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            require=require,
            max_latency_ms=latency,
            max_threads=max_threads,
            canary=canary,
            soak=soak,
            min_calls=min_calls,
            max_failures=max_failures,
            detach=detach,
            announce=announce_shipment,
            allow_interface_change=allow_interface_change,
            allow_unguarded=allow_unguarded,
            min_active=min_active,
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
            **options,
        )
    show(result, as_json, render_deployment)
    raise typer.Exit(0 if result.succeeded else 1)


@app.command()
@with_groups(sample_options, accuracy_options, bundle_options)
def build(
    model: Annotated[Path, Argument(help="An ONNX, TFLite, TorchScript or .pt2 file.")],
    *,
    output: Annotated[Path, output_option("The .edge bundle to write.")],
    target: Target = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Build and check a model's variants, and sign them into a bundle."""
    from host_tools.cli.views.deploy import render_bundle
    from host_tools.deployment import bundles

    with showing_progress() as progress:
        result = bundles.build(
            model, output, target=target or "local", progress=progress, **options
        )
    show(result, as_json, render_bundle)


@app.command()
def rollback(
    name: ModelName,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    allow_interface_change: AllowInterfaceChange = False,
    min_active: MinActive = None,
    timeout: Timeout = 300,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Take back a model's last deployment. Repeating this goes no further."""
    from host_tools.cli.views.deploy import render_withdrawal

    with showing_progress() as progress:
        result = host_tools.rollback(
            name,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            allow_interface_change=allow_interface_change,
            min_active=min_active,
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
        )
    show(result, as_json, render_withdrawal)
    raise typer.Exit(0 if result.succeeded else 1)


@app.command()
def remove(
    name: ModelName,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    min_active: MinActive = None,
    timeout: Timeout = 300,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a model from devices."""
    from host_tools.cli.views.deploy import render_withdrawal

    with showing_progress() as progress:
        result = host_tools.remove(
            name,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            min_active=min_active,
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
        )
    show(result, as_json, render_withdrawal)
    raise typer.Exit(0 if result.succeeded else 1)
