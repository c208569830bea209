"""What a link puts in its mailbox."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sdk.mqtt.link import Link


class Connected(NamedTuple):
    """The broker has confirmed every subscription, and a far one has paused in what it retains."""

    link: Link


class Disconnected(NamedTuple):
    link: Link
    reason: str
    # Trying again will not help until someone changes a setting.
    lasting: bool


class Received(NamedTuple):
    link: Link
    topic: str
    payload: bytes
    retained: bool


class Oversized(NamedTuple):
    topic: str
    size: int


class Resumed(NamedTuple):
    """The link listens again to a topic that was flooded. What came meanwhile is lost."""

    topic: str
