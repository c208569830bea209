"""Validates the HTTP address. The supervisor imports this module, so it loads no web library."""

from __future__ import annotations

import errno
import ipaddress
import os
import re
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sdk.base.network import is_loopback
from sdk.base.process import python_command
from sdk.errors import InputError, UnavailableError
from sdk.hardware.fixes import pip
from sdk.ipc.channel import SUPPORTED

_ADDRESS = re.compile(r"(?:\[([^\]]+)\]|([^:]+)):([0-9]{1,5})")
_TOKEN = re.compile(r"[!-~]{16,256}")
_LIBRARIES = ("starlette", "uvicorn")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def checked_address(text: str, token: str | None) -> Address:
    """Parse HOST:PORT. Only an IP address or `localhost` is allowed, so DNS cannot widen access."""
    match = _ADDRESS.fullmatch(text)
    host = (match[1] or match[2]) if match else ""
    try:
        host = str(ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host))
    except ValueError:
        match = None
    if match is None or not 0 < int(match[3]) < 2**16:
        raise InputError(
            f"{text!r} is not an HTTP address. Give an IP address and a port from 1 to 65535, "
            "such as 127.0.0.1:8000 or [::1]:8000."
        )
    make_one = "`openssl rand -hex 32` makes one."
    if token is None and not is_loopback(host):
        raise InputError(
            f"Other computers can reach {text}, so it needs a token. Set `http_token` in the "
            f"agent's config: {make_one}"
        )
    if token is not None and not _TOKEN.fullmatch(token):
        raise InputError(f"`http_token` needs 16 to 256 ASCII characters and no space: {make_one}")
    return Address(host, int(match[3]))


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as cause:
        advice = {
            errno.EADDRINUSE: "Stop the program that has that port, or choose another.",
            errno.EACCES: "Choose a port from 1024 up.",
        }.get(cause.errno or 0, "Choose an address that this computer has.")
        why = os.strerror(cause.errno) if cause.errno else cause
        raise InputError(f"Cannot serve HTTP on {address}: {why}. {advice}") from cause


def server_command(text: str, token: str | None, config: Path) -> list[str]:
    """Return the command that starts the HTTP server, or raise if the server could not start.

    The token is not in the command: the server reads it from `config`.
    """
    address = checked_address(text, token)
    if not SUPPORTED:
        raise UnavailableError("HTTP uses shared serving, which needs Linux. Use `sdk.infer`.")
    if not all(map(find_spec, _LIBRARIES)):
        raise UnavailableError(f"HTTP needs the `http` extra. Run: {pip('install', *_LIBRARIES)}")
    listen(address).close()
    return python_command("agent.http.server", str(address), str(config.absolute()))
