"""MQTT topics: `PREFIX/FLEET/DEVICE/CHANNEL`, always subscribed to by their exact name."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Channel(str, Enum):
    DESIRED = "desired"
    PIECE = "piece"
    REQUEST = "request"
    REPORT = "report"
    PROGRESS = "progress"
    WANT = "want"
    REPLY = "reply"


TO_DEVICE = (Channel.DESIRED, Channel.PIECE, Channel.REQUEST)
FROM_DEVICE = (Channel.REPORT, Channel.PROGRESS, Channel.WANT, Channel.REPLY)


class Topics(NamedTuple):
    prefix: str
    fleet: str

    def of(self, device: str, channel: Channel) -> str:
        return f"{self.prefix}/{self.fleet}/{device}/{channel.value}"

    def echo(self, client: str) -> str:
        """A host's topic to itself. No device's name starts with an underscore."""
        return f"{self.prefix}/{self.fleet}/_echo/{client}"

    def parse(self, topic: str) -> tuple[str, Channel] | None:
        start, _, rest = topic.partition(f"{self.prefix}/{self.fleet}/")
        device, _, channel = rest.partition("/")
        try:
            return None if start else (device, Channel(channel))
        except ValueError:
            return None
