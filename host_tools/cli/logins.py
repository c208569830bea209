"""Reads logins. A password is never an option's value, because other users could see that."""

import getpass
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sdk.base.text import read_text_file
from sdk.errors import InputError

if TYPE_CHECKING:
    from host_tools.fleet.logins import Credentials

Username = Annotated[str | None, Option(metavar="NAME", help="Log in at the broker as this user.")]
PasswordFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Read the broker password from this file, or - for stdin."),
]
Certificate = Annotated[
    str | None,
    Option(metavar="FILE", help="Log in at the broker with this PEM client certificate."),
]
PrivateKey = Annotated[
    str | None, Option(metavar="FILE", help="Read the client certificate's key from this PEM file.")
]
ShareLogin = Annotated[
    bool, Option("--share-login", help="Put your own broker login into the config or key file.")
]


def credentials_from(
    username: str | None, password_file: Path | None, certificate: str | None, key: str | None
) -> "Credentials | None":
    from host_tools.fleet.logins import Credentials

    if not (username or password_file or certificate or key):
        return None
    return Credentials(username, broker_password(username, password_file), certificate, key)


def broker_password(username: str | None, file: Path | None) -> str | None:
    if file is not None:
        return _password_in(file, "--password-file")
    if username and sys.stdin.isatty():
        return getpass.getpass(f"Password of {username} at the broker: ") or None
    return None


def sudo_password(file: Path | None) -> Callable[[str], str] | None:
    """Return the function that answers sudo's prompt, or None if nothing can answer it."""
    if file is None:
        return getpass.getpass if sys.stdin.isatty() else None
    password = _password_in(file, "--sudo-password-file")
    return lambda prompt: password


def _password_in(file: Path, option: str) -> str:
    if str(file) == "-":
        password = sys.stdin.readline(4096).removeprefix("\ufeff").rstrip("\r\n")
    else:
        password = read_text_file(file).partition("\n")[0]
    if not password:
        raise InputError(f"{option} {file} holds no password on its first line.")
    return password
