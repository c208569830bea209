"""The options that give a login at the broker."""

import getpass
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sdk.errors import InputError

if TYPE_CHECKING:
    from host_tools.enrolment.offers import Credentials

Username = Annotated[str | None, Option(metavar="NAME", help="The user at the broker.")]
PasswordFile = Annotated[
    Path | None, Option(metavar="FILE", help="Holds that user's password; - is standard input.")
]
Certificate = Annotated[str | None, Option(metavar="PEM", help="A client certificate's file.")]
PrivateKey = Annotated[
    str | None, Option(metavar="PEM", help="The file of that certificate's key.")
]


def credentials_from(
    username: str | None, password_file: Path | None, certificate: str | None, key: str | None
) -> "Credentials | None":
    from host_tools.enrolment.offers import Credentials

    if not (username or password_file or certificate or key):
        return None
    return Credentials(username, broker_password(username, password_file), certificate, key)


def broker_password(username: str | None, file: Path | None) -> str | None:
    """Never an option's value, which other users and the shell's history would see."""
    from sdk.text import read_text_file

    if file is None:
        asked = username and sys.stdin.isatty()
        return (asked and getpass.getpass(f"Password of {username} at the broker: ")) or None
    password = line_of_input() if str(file) == "-" else read_text_file(file).partition("\n")[0]
    if not password:
        raise InputError(f"--password-file {file} holds no password on its first line.")
    return password


def line_of_input() -> str:
    return sys.stdin.readline(4096).removeprefix("\ufeff").rstrip("\r\n")
