"""`edge deploy`, `build`, `rollback` and `remove`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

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
    sample_options,
    with_groups,
)
from host_tools.cli.output import JsonFlag, show, showing_progress
from host_tools.cli.values import parse_pairs

app = typer.Typer()
ModelName = Annotated[str, Argument(help="The name that it was deployed under.")]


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
        Option(metavar="PROVIDER", help="Reject unless it runs on tensorrt, cuda or edgetpu."),
    ] = None,
    allow_interface_change: AllowInterfaceChange = False,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="Roll back if apps' calls take longer than this.")
    ] = None,
    max_threads: Annotated[
        int | None, Option(metavar="N", help="Let the model use at most this many CPU threads.")
    ] = None,
    timeout: Timeout = 3600,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a model and put it on devices; by default on this computer."""
    from host_tools.cli.deploy_view import render_deployment
    from host_tools.fleet import deployment

    with showing_progress() as progress:
        result = deployment.deploy(
            model,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            require=require,
            max_latency_ms=max_latency,
            max_threads=max_threads,
            allow_interface_change=allow_interface_change,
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
    model: Annotated[Path, Argument(help="The model file.")],
    *,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.edge", help="The bundle.")],
    target: Target = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Build and check a model's variants, and sign them into a bundle."""
    from host_tools.cli.deploy_view import render_bundle
    from host_tools.fleet import bundles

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
    timeout: Timeout = 300,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Send devices back to a model's previous version."""
    from host_tools.cli.deploy_view import render_withdrawal
    from host_tools.fleet import withdrawal

    with showing_progress() as progress:
        result = withdrawal.rollback(
            name,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            allow_interface_change=allow_interface_change,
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
    timeout: Timeout = 300,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a model from devices."""
    from host_tools.cli.deploy_view import render_withdrawal
    from host_tools.fleet import withdrawal

    with showing_progress() as progress:
        result = withdrawal.remove(
            name,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
        )
    show(result, as_json, render_withdrawal)
    raise typer.Exit(0 if result.succeeded else 1)
