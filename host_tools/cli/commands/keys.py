"""Defines `edge key`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import host_tools
from host_tools.cli.interruption import REPEAT, UNCHANGED, if_interrupted
from host_tools.cli.logins import (
    Certificate,
    PasswordFile,
    PrivateKey,
    ShareLogin,
    Username,
    credentials_from,
)
from host_tools.cli.option_groups import output_option
from host_tools.cli.output import JsonFlag, show

app = typer.Typer()
keys = typer.Typer(
    help="Create, list and revoke the keys of other operators and CI.", no_args_is_help=True
)
app.add_typer(keys, name="key")

Adopt = Annotated[
    bool,
    Option(
        "--adopt",
        help="Re-sign the old key's pending deployments with your key, so that devices still "
        "install them.",
    ),
]


@keys.command()
@if_interrupted("If `edge key list` shows the key and you have no file for it, revoke it.")
def add(
    name: Annotated[str, Argument(help="A name for the key, such as ci.")],
    output: Annotated[Path, output_option("Write the secret key to this file.")],
    watch: Annotated[
        bool, Option("--watch", help="Let the key watch the fleet but not deploy.")
    ] = False,
    collect: Annotated[
        bool, Option("--collect", help="Also let the key fetch live inputs with `edge collect`.")
    ] = False,
    upgrade: Annotated[
        bool,
        Option("--upgrade", help="Also let the key upgrade agents, and so run code on devices."),
    ] = False,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    share_login: ShareLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Create a key file, which is all that another computer needs to deploy to this fleet."""
    from host_tools.cli.views.keys import render_added_key

    credentials = credentials_from(username, password_file, certificate, private_key)
    added = host_tools.add_key(
        name,
        output,
        watch=watch,
        collect=collect,
        upgrade=upgrade,
        credentials=credentials,
        share_login=share_login,
    )
    show(added, as_json, render_added_key)


@keys.command("list")
@if_interrupted(UNCHANGED)
def list_(as_json: JsonFlag = False) -> None:
    """List the keys and join tokens."""
    from host_tools.cli.views.keys import render_keys

    show(host_tools.list_keys(), as_json, render_keys)


@keys.command()
@if_interrupted(f"Devices may still accept the key. {REPEAT}")
def revoke(
    name: Annotated[str, Argument(help="The name of a key, or of an image's join token.")],
    adopt: Adopt = False,
    as_json: JsonFlag = False,
) -> None:
    """Revoke a key or a join token. The models that are installed keep serving."""
    from host_tools.cli.views.keys import render_revocation

    result = host_tools.revoke_key(name, adopt=adopt)
    show(result, as_json, render_revocation)
    raise typer.Exit(1 if result.unpublished else 0)


@keys.command()
@if_interrupted(f"Devices may still accept the old keys. {REPEAT}")
def replace(adopt: Adopt = False, as_json: JsonFlag = False) -> None:
    """Replace this computer's root key and deploy key. Devices adopt the new keys."""
    from host_tools.cli.views.keys import render_revocation

    result = host_tools.replace_keys(adopt=adopt)
    show(result, as_json, render_revocation)
    raise typer.Exit(1 if result.unpublished else 0)
