"""What a link puts in its mailbox."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from sdk.mqtt.settings import LinkSettings


class Cause(Enum):
    """Why a connection ended, as far as any caller acts on the difference."""

    OTHER = auto()
    # It broke, and the broker did not say why.
    LOST = auto()
    UNTRUSTED_CERTIFICATE = auto()
    # The TLS handshake failed for another reason.
    TLS = auto()
    # The broker accepted the login, but does not grant QoS 1.
    QOS_0 = auto()


class Connected(NamedTuple):
    """The broker has confirmed every subscription. For a host, the retained messages are next.

    A broker that does not answer in order has sent those already, and then paused.
    """

    settings: LinkSettings


class Disconnected(NamedTuple):
    settings: LinkSettings
    reason: str
    # Trying again will not help until someone changes a setting.
    lasting: bool
    cause: Cause


class Received(NamedTuple):
    settings: LinkSettings
    topic: str
    payload: bytes
    retained: bool


class Oversized(NamedTuple):
    topic: str
    size: int


class Resumed(NamedTuple):
    """The link listens again to a topic that was flooded. What came meanwhile is lost."""

    topic: str
