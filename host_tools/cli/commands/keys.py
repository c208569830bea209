"""`edge key`."""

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
    credentials_from,
)
from host_tools.cli.option_groups import output_option
from host_tools.cli.output import JsonFlag, show

app = typer.Typer()
keys = typer.Typer(
    help="Give other operators and CI a key, or take one back.", no_args_is_help=True
)
app.add_typer(keys, name="key")

Adopt = Annotated[
    bool,
    Option("--adopt", help="Sign anew what the key deployed and devices have yet to get."),
]


@keys.command()
def add(
    name: Annotated[str, Argument(help="Whose it is, such as ci.")],
    output: Annotated[Path, output_option("The secret file to write.")],
    watch: Annotated[bool, Option("--watch", help="It may look on, and not deploy.")] = False,
    username: Username = None,
    password_file: PasswordFile = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    share_login: ShareLogin = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the one secret with which another computer deploys to this fleet."""
    from host_tools.cli.views.keys import render_added_key
    from host_tools.enrolment.keys import add_key

    credentials = credentials_from(username, password_file, certificate, private_key)
    added = add_key(name, output, watch=watch, credentials=credentials, share_login=share_login)
    show(added, as_json, render_added_key)


@keys.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the keys and join tokens."""
    from host_tools.cli.views.keys import render_keys
    from host_tools.enrolment.keys import list_keys

    show(list_keys(), as_json, render_keys)


@keys.command()
def revoke(
    name: Annotated[str, Argument(help="A key, or an image's join token.")],
    adopt: Adopt = False,
    as_json: JsonFlag = False,
) -> None:
    """Refuse a key or a join token from now on. What is installed goes on serving."""
    from host_tools.cli.views.keys import render_revocation
    from host_tools.enrolment.keys import revoke_key

    result = revoke_key(name, adopt=adopt)
    show(result, as_json, render_revocation)
    raise typer.Exit(1 if result.unpublished else 0)


@keys.command()
def replace(adopt: Adopt = False, as_json: JsonFlag = False) -> None:
    """Replace this computer's root key and deploy key. Devices follow by themselves."""
    from host_tools.cli.views.keys import render_revocation
    from host_tools.enrolment.keys import replace_keys

    result = replace_keys(adopt=adopt)
    show(result, as_json, render_revocation)
    raise typer.Exit(1 if result.unpublished else 0)
