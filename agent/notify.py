"""Tells systemd that the agent is ready and alive. Outside a unit it does nothing."""

from __future__ import annotations

import contextlib
import os
import socket
import time


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks for the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval = int(os.environ.pop("WATCHDOG_USEC", "0")) / 4e6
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
