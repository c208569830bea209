"""MQTT topics, always subscribed to by their exact name.

A device's are `PREFIX/FLEET/DEVICE/CHANNEL`. The others have an underscore in the place of its
name, with which no name starts.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from sdk.protocol.channels import Channel

# 100,000 devices fill each to under half of a message.
ROSTER_SHARDS = 1024
_CHANNELS = {channel.suffix: channel for channel in Channel}


class Topics(NamedTuple):
    prefix: str
    fleet: str

    def of(self, device: str, channel: Channel) -> str:
        return f"{self.prefix}/{self.fleet}/{device}/{channel.suffix}"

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

    def discovery(self, token: str) -> str:
        """The topic for `DiscoveryCall`. Here and below, `token` is a join token's fingerprint."""
        return f"{self.prefix}/{self.fleet}/_join/{token}/_call"

    def join_requests(self, token: str) -> str:
        return f"{self.prefix}/{self.fleet}/_join/{token}/_ask"

    def admission(self, token: str, device: str) -> str:
        return f"{self.prefix}/{self.fleet}/_join/{token}/{device}"

    def parse(self, topic: str) -> tuple[str, Channel] | None:
        start, _, rest = topic.partition(f"{self.prefix}/{self.fleet}/")
        device, _, suffix = rest.partition("/")
        return None if start or suffix not in _CHANNELS else (device, _CHANNELS[suffix])


def shard_of(device: str) -> int:
    return int.from_bytes(hashlib.sha256(device.encode()).digest()[:2], "big") % ROSTER_SHARDS
