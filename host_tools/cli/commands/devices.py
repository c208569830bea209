"""`edge init` and `edge device`."""

import getpass
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from host_tools.cli.output import JsonFlag, PlainConsole, show, showing_progress
from host_tools.cli.values import parse_pairs
from sdk.errors import InputError

app = typer.Typer()
devices = typer.Typer(help="Enrol, list and remove devices.", no_args_is_help=True)
app.add_typer(devices, name="device")

Name = Annotated[str, Argument(help="The device's name.")]
Username = Annotated[str | None, Option(metavar="NAME", help="The user at the broker.")]
PasswordFile = Annotated[
    Path | None, Option(metavar="FILE", help="Holds that user's password; - is standard input.")
]
Certificate = Annotated[str | None, Option(metavar="PEM", help="A client certificate's file.")]
PrivateKey = Annotated[
    str | None, Option(metavar="PEM", help="The file of that certificate's key.")
]


@app.command()
def init(
    broker: Annotated[
        str | None, Option(metavar="URL", help="A stock broker: mqtts://HOST[:PORT].")
    ] = None,
    ca: Annotated[
        str | None, Option(metavar="PEM", help="Its authority, if the system does not trust it.")
    ] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    prefix: Annotated[str | None, Option(metavar="TOPIC", help="Starts every topic.")] = None,
    allow_plaintext: Annotated[
        bool, Option("--allow-plaintext", help="Accept mqtt:// or http:// off this computer.")
    ] = False,
    no_check: Annotated[bool, Option("--no-check", help="Try nothing first.")] = False,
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

    from host_tools.cli.devices_view import render_fleet
    from host_tools.enrolment import brokers
    from sdk.protocol.broker import Broker

    settings = None
    if broker is not None:
        password = _broker_password(username, password_file)
        settings = Broker(broker, "edgeship", username, password, ca, certificate, private_key)
        settings = replace(settings, allow_plaintext=allow_plaintext)
        settings = settings if prefix is None else replace(settings, prefix=prefix)
    elif any((ca, username, password_file, certificate, private_key, prefix)) or (
        allow_plaintext and blobs is None
    ):
        raise InputError("Those options describe a broker. Give --broker URL with them.")
    with showing_progress() as progress:
        result = brokers.init(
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
        Path | None, Option("-o", "--output", metavar="FILE", help="Write its config instead.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="KIND", help="jetson, coral or rpi. Over ssh it is found out.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Set a tag; KEY= removes it.")
    ] = None,
    python: Annotated[
        str | None, Option(metavar="PATH", help="The device's Python, if not the system's.")
    ] = None,
    package: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A .whl or .deb to install there too.")
    ] = None,
    sudo_password_stdin: Annotated[
        bool, Option("--sudo-password-stdin", help="Read sudo's password from standard input.")
    ] = False,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    as_json: JsonFlag = False,
) -> None:
    """Install the agent on a device and enrol it. Repeat to upgrade it."""
    from host_tools.cli.devices_view import render_enrolment
    from host_tools.enrolment.adding import add_device
    from host_tools.enrolment.offers import Credentials

    credentials = None
    if username or password_file or certificate or private_key:
        password = _broker_password(username, password_file)
        credentials = Credentials(username, password, certificate, private_key)
    result = add_device(
        name,
        ssh=ssh,
        output=output,
        target=target,
        tags=parse_pairs(tag, "--tag"),
        python=python,
        packages=package or (),
        credentials=credentials,
        ask_password=_sudo_password(sudo_password_stdin),
        progress=PlainConsole(stderr=True).line_of,  # A spinner would wipe the prompts.
    )
    show(result, as_json, render_enrolment)
    raise typer.Exit(1 if result.unreachable else 0)


@devices.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the enrolled devices. `edge status` asks them how they are."""
    from host_tools.cli.devices_view import render_devices
    from host_tools.enrolment.register import list_devices

    show(list_devices(), as_json, render_devices)


@devices.command()
def remove(name: Name, as_json: JsonFlag = False) -> None:
    """Take a device out of the fleet. Its agent and models stay on it."""
    from host_tools.cli.devices_view import render_removal
    from host_tools.enrolment.register import remove_device

    show(remove_device(name), as_json, render_removal)


def _broker_password(username: str | None, file: Path | None) -> str | None:
    """Never an option's value, which other users and the shell's history would see."""
    from sdk.text import read_text_file

    if file is None:
        asked = username and sys.stdin.isatty()
        return (asked and getpass.getpass(f"Password of {username} at the broker: ")) or None
    password = _line_of_input() if str(file) == "-" else read_text_file(file).partition("\n")[0]
    if not password:
        raise InputError(f"--password-file {file} holds no password on its first line.")
    return password


def _sudo_password(from_stdin: bool) -> Callable[[str], str] | None:
    if from_stdin:
        password = _line_of_input()
        return lambda prompt: password
    return getpass.getpass if sys.stdin.isatty() else None


def _line_of_input() -> str:
    return sys.stdin.readline(4096).removeprefix("\ufeff").rstrip("\r\n")
