"""MQTT topics, always subscribed to by their exact name.

A device's are `PREFIX/FLEET/DEVICE/CHANNEL`. The others have an underscore in the place of its
name, with which no name starts.
"""

from __future__ import annotations

import hashlib
from enum import Enum
from typing import NamedTuple

# 100,000 devices fill each to under half of a message.
ROSTER_SHARDS = 1024


class Channel(str, Enum):
    DESIRED = "desired"
    PIECE = "piece"
    REQUEST = "request"
    REPORT = "report"
    PROGRESS = "progress"
    WANT = "want"
    REPLY = "reply"
    PRESENCE = "presence"
    # The device both writes and reads it, to notice a twin. Hosts do neither.
    TRACE = "trace"


TO_DEVICE = (Channel.DESIRED, Channel.PIECE, Channel.REQUEST)
FROM_DEVICE = (Channel.REPORT, Channel.PROGRESS, Channel.WANT, Channel.REPLY, Channel.PRESENCE)


class Topics(NamedTuple):
    prefix: str
    fleet: str

    def of(self, device: str, channel: Channel) -> str:
        return f"{self.prefix}/{self.fleet}/{device}/{channel.value}"

    def echo(self, client: str) -> str:
        """A host's topic to itself."""
        return f"{self.prefix}/{self.fleet}/_echo/{client}"

    @property
    def keys(self) -> str:
        return f"{self.prefix}/{self.fleet}/_fleet/keys"

    @property
    def standing(self) -> str:
        return f"{self.prefix}/{self.fleet}/_fleet/standing"

    def roster(self, shard: int) -> str:
        return f"{self.prefix}/{self.fleet}/_fleet/roster/{shard:03x}"

    def roll_call(self, token: str) -> str:
        """Here and below, `token` is the fingerprint of a join token."""
        return f"{self.prefix}/{self.fleet}/_join/{token}/_call"

    def join_requests(self, token: str) -> str:
        return f"{self.prefix}/{self.fleet}/_join/{token}/_ask"

    def admission(self, token: str, device: str) -> str:
        return f"{self.prefix}/{self.fleet}/_join/{token}/{device}"

    def parse(self, topic: str) -> tuple[str, Channel] | None:
        start, _, rest = topic.partition(f"{self.prefix}/{self.fleet}/")
        device, _, channel = rest.partition("/")
        try:
            return None if start else (device, Channel(channel))
        except ValueError:
            return None


def shard_of(device: str) -> int:
    return int.from_bytes(hashlib.sha256(device.encode()).digest()[:2], "big") % ROSTER_SHARDS
