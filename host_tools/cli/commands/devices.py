"""`edge init` and `edge device`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from host_tools.cli.logins import (
    Certificate,
    PasswordFile,
    PrivateKey,
    ShareLogin,
    Username,
    broker_password,
    credentials_from,
    sudo_password,
)
from host_tools.cli.option_groups import keyword, one_of, output_option, repeated
from host_tools.cli.output import JsonFlag, remark, show, showing_progress
from host_tools.cli.values import parse_pairs
from sdk.errors import InputError
from sdk.hardware.targets import DEVICE_TARGETS

app = typer.Typer()
devices = typer.Typer(help="Enrol, list and remove devices.", no_args_is_help=True)
app.add_typer(devices, name="device")

Name = Annotated[str, Argument(help="The device's name.")]
_KINDS = f"The kind of device: {one_of(DEVICE_TARGETS)}."


@app.command()
def init(
    broker: Annotated[
        str | None, Option(metavar="URL", help="A stock broker: mqtts://HOST[:PORT].")
    ] = None,
    ca: Annotated[
        str | None, Option(metavar="FILE", help="Its authority as PEM, if the system lacks it.")
    ] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    prefix: Annotated[
        str | None, Option(metavar="TOPIC", help="Starts every topic. [default: edgeship]")
    ] = None,
    max_subscriptions: Annotated[
        int | None, Option(metavar="N", help="The broker's limit on a connection: 50 on AWS IoT.")
    ] = None,
    allow_plaintext: Annotated[
        bool, Option("--allow-plaintext", help="Accept mqtt:// or http:// off this computer.")
    ] = False,
    no_check: Annotated[
        bool, Option("--no-check", help="Save without trying the broker or the blob store.")
    ] = False,
    embedded: Annotated[
        bool, Option("--embedded", help="Go back to the embedded broker, through ssh.")
    ] = False,
    blobs: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Where devices fetch models from: s3://BUCKET/PREFIX or https://HOST/PATH.",
        ),
    ] = None,
    no_blobs: Annotated[
        bool, Option("--no-blobs", help="Go back to sending models through the broker.")
    ] = False,
    key_file: Annotated[
        Path | None, Option(metavar="FILE", help="Work on the fleet of this `edge key add` key.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make the fleet's keys, and choose its broker. Devices on ssh need neither step."""
    from msgspec.structs import replace

    from host_tools.cli.views.devices import render_fleet
    from host_tools.enrolment import fleet_setup
    from sdk.protocol.broker import Broker

    settings = None
    if broker is not None:
        password = broker_password(username, password_file)
        settings = Broker(broker, "edgeship", username, password, ca, certificate, private_key)
        settings = replace(
            settings, allow_plaintext=allow_plaintext, max_subscriptions=max_subscriptions
        )
        settings = settings if prefix is None else replace(settings, prefix=prefix)
    elif any(
        (ca, username, password_file, certificate, private_key, prefix, max_subscriptions)
    ) or (allow_plaintext and blobs is None):
        raise InputError("Those options describe a broker. Give --broker URL with them.")
    with showing_progress() as progress:
        result = fleet_setup.init(
            settings,
            embedded=embedded,
            blobs=blobs,
            no_blobs=no_blobs,
            allow_plaintext=allow_plaintext,
            key_file=key_file,
            check=not no_check,
            progress=progress,
        )
    show(result, as_json, render_fleet)


@devices.command()
def add(
    name: Name,
    ssh: Annotated[str | None, Option(metavar="USER@HOST", help="Install through ssh.")] = None,
    output: Annotated[
        Path | None, output_option("The config to write, for installing by hand.")
    ] = None,
    target: Annotated[
        str | None, keyword("--target", "KIND", f"{_KINDS} Over ssh it is found out.")
    ] = None,
    tag: Annotated[
        list[str] | None, repeated("--tag", "KEY=VALUE", "Set a tag; KEY= removes it.")
    ] = None,
    python: Annotated[
        str | None, Option(metavar="PATH", help="The device's Python, if not the system's.")
    ] = None,
    package: Annotated[
        list[Path] | None, repeated("--package", "FILE", "A .whl or .deb to install too.")
    ] = None,
    sudo_password_file: Annotated[
        Path | None, Option(metavar="FILE", help="The password for sudo; - is standard input.")
    ] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    share_login: ShareLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Install the agent on a device and enrol it. Repeat to upgrade it."""
    from host_tools.cli.views.devices import render_enrolment
    from host_tools.enrolment.adding import add_device

    result = add_device(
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
def image(
    name: Annotated[str, Argument(help="Names the join token, and starts each clone's name.")],
    output: Annotated[Path, output_option("The config to write.")],
    target: Annotated[str, keyword("--target", "KIND", _KINDS)],
    tag: Annotated[list[str] | None, repeated("--tag", "KEY=VALUE", "Tag each clone.")] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    share_login: ShareLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the config for a disk image. Each clone makes its own key, and asks to join."""
    from host_tools.cli.views.devices import render_image
    from host_tools.enrolment.join_tokens import create_join_token

    login = credentials_from(username, password_file, certificate, private_key)
    tags = parse_pairs(tag, "--tag")
    result = create_join_token(
        name, output, target=target, tags=tags, credentials=login, share_login=share_login
    )
    show(result, as_json, render_image)


@devices.command()
def approve(
    names: Annotated[list[str] | None, Argument(help="With none, list those that wait.")] = None,
    everyone: Annotated[bool, Option("--all", help="Approve all that wait.")] = False,
    wait: Annotated[
        float, Option(metavar="SECONDS", help="How long to listen for one more clone.")
    ] = 5,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long to wait for their models.")
    ] = 600,
    as_json: JsonFlag = False,
) -> None:
    """Let clones of an image into the fleet. They get what their tags were given."""
    from host_tools.cli.views.devices import render_approval
    from host_tools.enrolment.approval import approve_devices

    with showing_progress() as progress:
        result = approve_devices(
            names or (), everyone=everyone, wait=wait, timeout=timeout, progress=progress
        )
    show(result, as_json, render_approval)
    raise typer.Exit(0 if result.succeeded else 1)


@devices.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the enrolled devices. `edge status` asks them how they are."""
    from host_tools.cli.views.devices import render_devices
    from host_tools.enrolment.register import list_devices

    show(list_devices(), as_json, render_devices)


@devices.command()
def remove(name: Name, as_json: JsonFlag = False) -> None:
    """Take a device out of the fleet. Its agent and models stay on it."""
    from host_tools.cli.views.devices import render_removal
    from host_tools.enrolment.register import remove_device

    result = remove_device(name)
    show(result, as_json, render_removal)
    raise typer.Exit(1 if result.unpublished else 0)
