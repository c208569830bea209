"""Defines `edge hub` and `edge hub init`."""

import logging
import shlex
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import host_tools
from host_tools.cli.interruption import REPEAT, if_interrupted
from host_tools.cli.logins import (
    Certificate,
    PasswordFile,
    PrivateKey,
    Username,
    credentials_from,
)
from host_tools.cli.option_groups import output_option
from host_tools.cli.output import JsonFlag, PlainConsole, show
from sdk.errors import InputError

if TYPE_CHECKING:
    from host_tools.hub.setup import HubSetup

app = typer.Typer()
hub = typer.Typer()
app.add_typer(hub, name="hub")


@hub.callback(invoke_without_command=True)
@if_interrupted("The hub is not running.")
def run(
    context: typer.Context,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Read the config that `edge hub init` wrote.")
    ] = None,
    data: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Keep the hub's state in this folder. [default: hub-data, beside the config]",
        ),
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Also log the messages of the hub's Mosquitto.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the hub, which serves models to devices that were offline, and can run the broker."""
    if context.invoked_subcommand is not None:
        if config or data or verbose or as_json:
            raise InputError("Options before `init` would be ignored. See `edge hub init --help`.")
        return
    if config is None:
        raise InputError("Give --config FILE. The fleet's owner writes one with `edge hub init`.")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("edgeship").setLevel(logging.DEBUG if verbose else logging.INFO)
    stop = threading.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda *_: stop.set())
    show(host_tools.run_hub(config, data=data, stop=stop), as_json, lambda *_: None)


@hub.command()
@if_interrupted(f"The hub may not be set up yet. {REPEAT}")
def init(
    output: Annotated[Path, output_option("Write the config to this file.")],
    address: Annotated[
        str | None,
        Option(
            metavar="HOST[:PORT]",
            help="Have the hub run Mosquitto as the fleet's broker, which devices reach at this "
            "address.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        Option(
            metavar="IP[:PORT]",
            help="Have Mosquitto listen on this address. [default: every interface]",
        ),
    ] = None,
    max_disk: Annotated[
        str | None,
        Option(metavar="SIZE", help="Keep at most this much model data. [default: 20GB]"),
    ] = None,
    revoke_old: Annotated[
        bool, Option("--revoke-old", help="Have devices refuse a hub that uses any earlier config.")
    ] = False,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a hub's config. The config holds no key that can sign a deployment."""
    result = host_tools.init_hub(
        output,
        address=address,
        listen=listen,
        max_disk=max_disk,
        credentials=credentials_from(username, password_file, certificate, private_key),
        revoke_old=revoke_old,
    )
    show(result, as_json, _render_setup)


def _render_setup(console: PlainConsole, setup: "HubSetup") -> None:
    does = "runs the fleet's broker, at" if setup.runs_mosquitto else "uses the broker"
    console.line_of(f"Wrote {setup.config}, which holds secrets. The hub {does} {setup.broker}.")
    needs = "edgeship[host] and Mosquitto 2" if setup.runs_mosquitto else "edgeship[host]"
    console.line_of(f"Move it to a server that has {needs}. On that server, run:")
    console.line_of(f"  edge hub --config {shlex.quote(setup.config.name)}")
    for note in setup.notes:
        console.line_of(note, style="yellow")
