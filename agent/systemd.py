"""Tells systemd that the agent is ready and alive. Outside a unit it does nothing."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time


@functools.lru_cache(maxsize=None)
def _take_from_environment() -> tuple[str, int]:
    """Take systemd's variables out of the environment, so that no child inherits them.

    The result is cached, because an admitted clone starts a second supervisor.
    """
    return os.environ.pop("NOTIFY_SOCKET", ""), int(os.environ.pop("WATCHDOG_USEC", "0"))


class Notifier:
    def __init__(self) -> None:
        address, watchdog_microseconds = _take_from_environment()
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval = watchdog_microseconds / 4e6
        self._last_sign_of_life = 0.0
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def alive(self, status: str) -> None:
        if status != self._status:
            self._status = status
            self._send(f"STATUS={status}")
        if self._interval and time.monotonic() - self._last_sign_of_life > self._interval:
            self._last_sign_of_life = time.monotonic()
            self._send("WATCHDOG=1")

    def _send(self, text: str) -> None:
        if self._address:
            sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with sender, contextlib.suppress(OSError):
                sender.setblocking(False)
                sender.sendto(text.encode(), self._address)
