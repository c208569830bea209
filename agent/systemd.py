"""Tells systemd that the agent is ready and alive. Outside a unit it does nothing."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time

# The unit's `TimeoutStartSec`.
START_SECONDS = 120
_EXTENSION_GAP_SECONDS = 5


@functools.lru_cache(maxsize=None)
def _take_from_environment() -> tuple[str, int]:
    """Take systemd's variables out of the environment, so that no child inherits them.

    The result is cached, because an admitted clone starts a second supervisor.
    """
    return os.environ.pop("NOTIFY_SOCKET", ""), int(os.environ.pop("WATCHDOG_USEC", "0"))


class Notifier:
    def __init__(self) -> None:
        self._address, watchdog_microseconds = _take_from_environment()
        self._interval = watchdog_microseconds / 4e6
        self._last_sign_of_life = 0.0
        self._status = ""

    def ready(self) -> None:
        _send(self._address, "READY=1")

    def alive(self, status: str) -> None:
        if status != self._status:
            self._status = status
            _send(self._address, f"STATUS={status}")
        if self._interval and time.monotonic() - self._last_sign_of_life > self._interval:
            self._last_sign_of_life = time.monotonic()
            _send(self._address, "WATCHDOG=1")


class SlowStart:
    """Tells systemd that the launcher is getting on. It leaves the variables for the agent."""

    def __init__(self) -> None:
        self._due = 0.0

    def extend(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _EXTENSION_GAP_SECONDS
            text = f"EXTEND_TIMEOUT_USEC={START_SECONDS * 10**6}"
            _send(os.environ.get("NOTIFY_SOCKET", ""), text)


def _send(address: str, text: str) -> None:
    if address:
        sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with sender, contextlib.suppress(OSError):
            sender.setblocking(False)
            sender.sendto(text.encode(), "\0" + address[1:] if address.startswith("@") else address)
