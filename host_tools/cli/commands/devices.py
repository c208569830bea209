"""Defines `edge device`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.base.values import parse_pairs
from host_tools.cli.interruption import REPEAT, UNCHANGED, if_interrupted
from host_tools.cli.logins import (
    Certificate,
    PasswordFile,
    PrivateKey,
    ShareLogin,
    Username,
    credentials_from,
    sudo_password,
)
from host_tools.cli.option_groups import (
    Tags,
    Target,
    Timeout,
    Yes,
    confirmation,
    keyword,
    one_of,
    output_option,
    repeated,
)
from host_tools.cli.output import JsonFlag, remark, show, showing_progress
from sdk.hardware.targets import DEVICE_TARGETS

app = typer.Typer()
devices = typer.Typer(help="Enrol, tag, list and remove devices.", no_args_is_help=True)
app.add_typer(devices, name="device")

Name = Annotated[str, Argument(help="The device's name.")]
_KINDS = f"Set the kind of device: {one_of(DEVICE_TARGETS)}."


@devices.command()
@if_interrupted(f"The device may not be enrolled yet, or may lack its models. {REPEAT}")
def add(
    name: Name,
    ssh: Annotated[
        str | None,
        Option(metavar="USER@HOST", help="Install the agent through ssh at this address."),
    ] = None,
    output: Annotated[
        Path | None, output_option("Write a config to this file, to install the agent by hand.")
    ] = None,
    target: Annotated[
        str | None, keyword("--target", "KIND", f"{_KINDS} Over ssh, the kind is detected.")
    ] = None,
    tag: Annotated[
        list[str] | None,
        repeated("--tag", "KEY=VALUE", "Set a tag on the device, or remove one with KEY=."),
    ] = None,
    python: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Run the agent on this Python of the device, in place of the system's.",
        ),
    ] = None,
    package: Annotated[
        list[Path] | None, repeated("--package", "FILE", "Also install this .whl or .deb file.")
    ] = None,
    sudo_password_file: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Read the device's sudo password from this file, or - for stdin."
        ),
    ] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    share_login: ShareLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Install the agent on a device and enrol it. Repeat this to install it afresh."""
    from host_tools.cli.views.devices import render_enrolment

    result = host_tools.add_device(
        name,
        ssh=ssh,
        output=output,
        target=target,
        tags=parse_pairs(tag, "--tag"),
        python=python,
        packages=package or (),
        credentials=credentials_from(username, password_file, certificate, private_key),
        share_login=share_login,
        ask_password=sudo_password(sudo_password_file),
        progress=remark,  # A spinner would wipe the prompts.
    )
    show(result, as_json, render_enrolment)
    raise typer.Exit(1 if result.unreachable else 0)


@devices.command()
@if_interrupted("If `edge key list` shows the token and you have no file for it, revoke it.")
def image(
    name: Annotated[
        str, Argument(help="The name of the join token. Each clone's name starts with it.")
    ],
    output: Annotated[Path, output_option("Write the config to this file.")],
    target: Annotated[str, keyword("--target", "KIND", _KINDS)],
    tag: Annotated[
        list[str] | None, repeated("--tag", "KEY=VALUE", "Set this tag on each clone.")
    ] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    share_login: ShareLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the config for a disk image. Each clone makes its own key, and asks to join."""
    from host_tools.cli.views.devices import render_image

    login = credentials_from(username, password_file, certificate, private_key)
    tags = parse_pairs(tag, "--tag")
    result = host_tools.create_join_token(
        name, output, target=target, tags=tags, credentials=login, share_login=share_login
    )
    show(result, as_json, render_image)


@devices.command()
@if_interrupted(f"The devices that were approved stay approved. {REPEAT}")
def approve(
    names: Annotated[
        list[str] | None,
        Argument(help="The clones to approve. With no names, the waiting clones are listed."),
    ] = None,
    everyone: Annotated[bool, Option("--all", help="Approve every clone that is waiting.")] = False,
    wait: Annotated[
        float, Option(metavar="SECONDS", help="Listen this long for each further clone.")
    ] = 5,
    timeout: Annotated[
        float,
        Option(
            metavar="SECONDS", help="Wait at most this long for the clones to install their models."
        ),
    ] = 600,
    as_json: JsonFlag = False,
) -> None:
    """Let clones of an image join the fleet, and send them the models for their target and tags."""
    from host_tools.cli.views.devices import render_approval

    with showing_progress() as progress:
        result = host_tools.approve_devices(
            names or (), everyone=everyone, wait=wait, timeout=timeout, progress=progress
        )
    show(result, as_json, render_approval)
    raise typer.Exit(0 if result.succeeded else 1)


@devices.command()
@if_interrupted(REPEAT)
def upgrade(
    names: Annotated[
        list[str] | None, Argument(help="The devices to upgrade. [default: all]")
    ] = None,
    target: Target = None,
    tag: Tags = None,
    canary: Annotated[
        str, Option(metavar="N|N%", help="Start with this many of the online devices.")
    ] = "1",
    soak: Annotated[
        float, Option(metavar="SECONDS", help="Watch each wave for this long before the next.")
    ] = 120,
    max_failures: Annotated[
        int, Option(metavar="N", help="Stop once more than this many devices have failed.")
    ] = 0,
    wheels: Annotated[
        list[Path] | None,
        repeated(
            "--wheels",
            "PATH",
            "Take wheels from this folder or file, and not from pip's index. A file that is "
            "edgeship's wheel is sent as the agent.",
        ),
    ] = None,
    cancel: Annotated[
        bool, Option("--cancel", help="Send no agent, and cancel the upgrades that are pending.")
    ] = False,
    timeout: Timeout = 3600,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Upgrade agents to this computer's edgeship, in waves. They need no ssh and no internet."""
    from host_tools.cli.views.upgrade import render_cancelled, render_upgrade

    tags = parse_pairs(tag, "--tag")
    if cancel:
        with showing_progress() as progress:
            cancelled = host_tools.cancel_upgrades(
                names or (), target=target, tags=tags, progress=progress
            )
        show(cancelled, as_json, render_cancelled)
        return
    with showing_progress() as progress:
        result = host_tools.upgrade_devices(
            names or (),
            target=target,
            tags=tags,
            wheels=wheels or (),
            canary=canary,
            soak=soak,
            max_failures=max_failures,
            timeout=timeout,
            confirm=confirmation(yes),
            progress=progress,
        )
    show(result, as_json, render_upgrade)
    raise typer.Exit(0 if result.succeeded else 1)


@devices.command("tag")
@if_interrupted(f"The tags may not have changed yet. {REPEAT}")
def tag_(
    name: Name,
    tags: Annotated[
        list[str], Argument(metavar="KEY=VALUE", help="The tags to set. KEY= removes one.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Change a device's tags, and send it the models that were deployed to its new ones."""
    from host_tools.cli.views.devices import render_tagging

    with showing_progress() as progress:
        pairs = parse_pairs(tags, "`edge device tag`")
        result = host_tools.tag_device(name, pairs, progress=progress)
    show(result, as_json, render_tagging)
    raise typer.Exit(0 if result.succeeded else 1)


@devices.command("list")
@if_interrupted(UNCHANGED)
def list_(as_json: JsonFlag = False) -> None:
    """List the enrolled devices. To see what they run, use `edge status`."""
    from host_tools.cli.views.devices import render_devices

    show(host_tools.list_devices(), as_json, render_devices)


@devices.command()
@if_interrupted("If `edge device list` still shows the device, remove it again.")
def remove(name: Name, as_json: JsonFlag = False) -> None:
    """Remove a device from the fleet. Its agent and models stay on it."""
    from host_tools.cli.views.devices import render_removal

    result = host_tools.remove_device(name)
    show(result, as_json, render_removal)
    raise typer.Exit(1 if result.unpublished else 0)
