"""The retained messages that say whether a device is connected, without asking it."""

from __future__ import annotations

from typing import NamedTuple

from sdk.bundle.signing import SigningKey
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Presence
from sdk.protocol.topics import Topics


class Beacon(NamedTuple):
    """What the broker retains on `topic` while a link is up, and once it is down."""

    topic: str
    up: bytes
    down: bytes


def beacon_of(device: str, key: SigningKey, topics: Topics) -> Beacon:
    def signed(online: bool) -> bytes:
        return Channel.PRESENCE.encode(Presence(online), key, topics.fleet, device)

    return Beacon(topics.of(device, Channel.PRESENCE), signed(True), signed(False))
