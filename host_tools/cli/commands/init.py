"""Defines `edge init`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import host_tools
from host_tools.cli.interruption import REPEAT, if_interrupted
from host_tools.cli.logins import (
    Certificate,
    PasswordFile,
    PrivateKey,
    Username,
    broker_password,
)
from host_tools.cli.output import JsonFlag, show, showing_progress
from sdk.errors import InputError

app = typer.Typer()


@app.command()
@if_interrupted(f"The new settings may not be saved yet. {REPEAT}")
def init(
    broker: Annotated[
        str | None, Option(metavar="URL", help="Use the MQTT broker at mqtts://HOST[:PORT].")
    ] = None,
    ca: Annotated[
        str | None,
        Option(metavar="FILE", help="Trust this PEM certificate authority for the broker."),
    ] = None,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    prefix: Annotated[
        str | None,
        Option(metavar="TOPIC", help="Start every MQTT topic with this. [default: edgeship]"),
    ] = None,
    max_subscriptions: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Make at most this many subscriptions on one connection. AWS IoT allows 50.",
        ),
    ] = None,
    alpn: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Name this protocol in the TLS handshake. AWS IoT needs x-amzn-mqtt-ca on port "
            "443.",
        ),
    ] = None,
    allow_plaintext: Annotated[
        bool,
        Option(
            "--allow-plaintext",
            help="Allow an unencrypted mqtt:// or http:// address on another computer.",
        ),
    ] = False,
    no_check: Annotated[
        bool,
        Option(
            "--no-check", help="Save the settings without testing the broker or the blob store."
        ),
    ] = False,
    embedded: Annotated[
        bool,
        Option(
            "--embedded", help="Go back to the embedded broker, which reaches devices through ssh."
        ),
    ] = False,
    blobs: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Have devices fetch models from this blob store: s3://BUCKET/PREFIX or "
            "https://HOST/PATH.",
        ),
    ] = None,
    no_blobs: Annotated[
        bool, Option("--no-blobs", help="Go back to sending models through the broker.")
    ] = False,
    key_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="Join an existing fleet with this file from `edge key add`."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Create the fleet's keys and choose its broker. You can skip this if you use ssh."""
    from msgspec.structs import replace

    from host_tools.cli.views.devices import render_fleet
    from sdk.protocol.broker import Broker

    settings = None
    if broker is not None:
        password = broker_password(username, password_file)
        settings = Broker(broker, "edgeship", username, password, ca, certificate, private_key)
        settings = replace(
            settings,
            allow_plaintext=allow_plaintext,
            max_subscriptions=max_subscriptions,
            alpn=alpn,
        )
        settings = settings if prefix is None else replace(settings, prefix=prefix)
    elif any(
        (ca, username, password_file, certificate, private_key, prefix, max_subscriptions, alpn)
    ) or (allow_plaintext and blobs is None):
        raise InputError("Those options describe a broker. Give --broker URL with them.")
    with showing_progress() as progress:
        result = host_tools.init(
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
