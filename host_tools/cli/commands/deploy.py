"""Defines `edge deploy`, `build`, `promote`, `rollback` and `remove`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_amount, parse_pairs
from host_tools.cli.interruption import UNSENT, WHOLE, if_interrupted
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

app = typer.Typer()
ModelName = Annotated[str, Argument(help="The name that the model was deployed under.")]
SideFiles = Annotated[
    list[Path] | None,
    Option(
        metavar="PATH",
        help="Ship this side file with the model, such as a dictionary. Repeat it for several.",
    ),
]
MinActive = Annotated[
    str | None,
    Option(metavar="N|N%", help="Succeed once this many of the devices are done. [default: all]"),
]


@app.command()
@if_interrupted(UNSENT)
@with_groups(sample_options, accuracy_options, bundle_options)
def deploy(
    model: Annotated[
        Path,
        Argument(help="A model file, a folder with an edge.toml, or a bundle from `edge build`."),
    ],
    *,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    file: SideFiles = None,
    options: Any,
    require: Annotated[
        str | None,
        keyword(
            "--require",
            "PROVIDER",
            "Have a device reject the model unless it runs on this provider: tensorrt, cuda or "
            "edgetpu.",
        ),
    ] = None,
    allow_interface_change: AllowInterfaceChange = False,
    allow_unguarded: Annotated[
        bool,
        Option(
            "--allow-unguarded",
            help="Let agents that are too old to have the guard run lossy variants.",
        ),
    ] = False,
    max_change: Annotated[
        float | None,
        Option(
            metavar="POINTS",
            help="Stop if more than this share of the answers to the samples differ from the "
            "running version's, or of the live answers of a canary. 100 deploys any version, even "
            "one that is worse on the labels. [default: 50]",
        ),
    ] = None,
    shadow: Annotated[
        bool,
        Option(
            "--shadow",
            help="Install the version beside the active one, and compare them on live calls. No "
            "app gets its answers until `edge promote`.",
        ),
    ] = False,
    max_latency: Annotated[
        str | None,
        Option(
            metavar="MS",
            help="Have a device roll back if most of its apps' calls take longer than this.",
        ),
    ] = None,
    max_threads: Annotated[
        int | None, Option(metavar="N", help="Let the model use at most this many CPU threads.")
    ] = None,
    canary: Annotated[
        str | None,
        Option(
            metavar="N|N%", help="Roll out in waves, starting with this many of the online devices."
        ),
    ] = None,
    soak: Annotated[
        float | None,
        Option(
            metavar="SECONDS", help="With --canary, watch each wave for this long. [default: 120]"
        ),
    ] = None,
    min_calls: Annotated[
        int | None,
        Option(
            metavar="N",
            help="With --canary, wait until a wave's apps have made this many calls. [default: "
            "100]",
        ),
    ] = None,
    max_failures: Annotated[
        int | None,
        Option(
            metavar="N",
            help="With --canary, stop once more than this many canaries have failed. [default: 0]",
        ),
    ] = None,
    min_active: MinActive = None,
    detach: Annotated[
        bool,
        Option(
            "--detach",
            help="Do not wait for the devices. They get the files from the hub or blob store.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Build and check it, show what would change, and send nothing."),
    ] = False,
    timeout: Timeout = 3600,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a model and deploy it to devices, or by default to this computer."""
    from host_tools.cli.views.deploy import announce_shipment, render_deployment
    from host_tools.cli.views.plan import render_dry_run

    latency = None if max_latency is None else parse_amount(max_latency, "--max-latency", "ms")
    with showing_progress() as progress:
        result = host_tools.deploy(
            model,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            files=file or (),
            require=require,
            max_change=max_change,
            shadow=shadow,
            max_latency_ms=latency,
            max_threads=max_threads,
            canary=canary,
            soak=soak,
            min_calls=min_calls,
            max_failures=max_failures,
            detach=detach,
            dry_run=dry_run,
            announce=announce_shipment,
            allow_interface_change=allow_interface_change,
            allow_unguarded=allow_unguarded,
            min_active=min_active,
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
            **options,
        )
    show(result, as_json, render_dry_run if dry_run else render_deployment)
    raise typer.Exit(0 if result.succeeded else 1)


@app.command()
@if_interrupted(WHOLE)
@with_groups(sample_options, accuracy_options, bundle_options)
def build(
    model: Annotated[
        Path,
        Argument(
            help="The model, as an ONNX, TFLite, TorchScript or .pt2 file, or a folder with an "
            "edge.toml."
        ),
    ],
    *,
    output: Annotated[Path, output_option("Write the bundle to this .edge file.")],
    target: Target = None,
    file: SideFiles = None,
    options: Any,
    as_json: JsonFlag = False,
) -> None:
    """Build and check a model's variants, and sign them into a bundle."""
    from host_tools.cli.views.deploy import render_bundle

    with showing_progress() as progress:
        result = host_tools.build(
            model, output, target=target or "local", files=file or (), progress=progress, **options
        )
    show(result, as_json, render_bundle)


@app.command()
@if_interrupted(UNSENT)
def promote(
    name: ModelName,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    version: Annotated[
        str | None,
        Option(
            "--version", metavar="VERSION", help="Change nothing unless the shadow is this version."
        ),
    ] = None,
    allow_interface_change: AllowInterfaceChange = False,
    min_active: MinActive = None,
    timeout: Timeout = 300,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a model's shadow its active version."""
    from host_tools.cli.views.deploy import render_promotion

    with showing_progress() as progress:
        result = host_tools.promote(
            name,
            target=target,
            devices=device or (),
            tags=parse_pairs(tag, "--tag"),
            version=version,
            allow_interface_change=allow_interface_change,
            min_active=min_active,
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
        )
    show(result, as_json, render_promotion)
    raise typer.Exit(0 if result.succeeded else 1)


@app.command()
@if_interrupted(UNSENT)
def rollback(
    name: ModelName,
    to: Annotated[
        str | None,
        Option(metavar="VERSION", help="Go to this version, which `edge versions` lists as kept."),
    ] = None,
    target: Target = None,
    device: Devices = None,
    tag: Tags = None,
    shadow: Annotated[
        bool, Option("--shadow", help="Drop only the model's shadow, and keep its active version.")
    ] = False,
    allow_interface_change: AllowInterfaceChange = False,
    min_active: MinActive = None,
    timeout: Timeout = 300,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Return a model to an earlier version. Repeating this does not go back further."""
    from host_tools.cli.views.deploy import render_withdrawal

    with showing_progress() as progress:
        result = host_tools.rollback(
            name,
            to=to,
            shadow=shadow,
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
@if_interrupted(UNSENT)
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
