"""The table of a device's channels. Each is one MQTT topic that carries one type of message.

What the agent and hosts subscribe to, and what the hub's broker allows, derive from the table.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from sdk.bundle.signing import SigningKey
from sdk.protocol import wire
from sdk.protocol.messages import Activity, Desired, Message, Presence, Reply, Report, Request, Want
from sdk.protocol.records import Trace
from sdk.protocol.trust import Trust


class Direction(Enum):
    TO_DEVICE = auto()
    FROM_DEVICE = auto()
    # The device both writes and reads the channel. Hosts do neither.
    DEVICE_ONLY = auto()


class Signer(Enum):
    # The message has signed parts, or a hash that is known beforehand.
    NOBODY = auto()
    DEPLOY_KEY = auto()
    DEVICE = auto()


_RETAINED, _TRANSIENT = True, False


class Channel(Enum):
    DESIRED = "desired", Direction.TO_DEVICE, _RETAINED, Signer.NOBODY, Desired
    PIECE = "piece", Direction.TO_DEVICE, _TRANSIENT, Signer.NOBODY, wire.Piece
    REQUEST = "request", Direction.TO_DEVICE, _TRANSIENT, Signer.DEPLOY_KEY, Request
    REPORT = "report", Direction.FROM_DEVICE, _RETAINED, Signer.DEVICE, Report
    PROGRESS = "progress", Direction.FROM_DEVICE, _TRANSIENT, Signer.DEVICE, Activity
    WANT = "want", Direction.FROM_DEVICE, _TRANSIENT, Signer.DEVICE, Want
    REPLY = "reply", Direction.FROM_DEVICE, _TRANSIENT, Signer.DEVICE, Reply
    PRESENCE = "presence", Direction.FROM_DEVICE, _RETAINED, Signer.DEVICE, Presence
    TRACE = "trace", Direction.DEVICE_ONLY, _RETAINED, Signer.DEVICE, Trace

    def __init__(
        self, suffix: str, direction: Direction, retained: bool, signer: Signer, message: type[Any]
    ) -> None:
        # The last level of the topic.
        self.suffix = suffix
        self.direction = direction
        self.retained = retained
        self.signer = signer
        self.message = message

    def is_cleared_by(self, payload: bytes) -> bool:
        """MQTT deletes a retained message by publishing an empty one."""
        return self.retained and not payload

    def encode(self, message: Message, key: SigningKey, fleet: str, device: str) -> bytes:
        """Return the payload of a message to `device` or from it, signed if the channel is."""
        if self.signer is Signer.NOBODY:
            return wire.encode(message)
        return wire.encode(wire.sign(message, key, fleet, device))

    def decode(self, payload: bytes, trust: Trust, device: str, device_key: str) -> Any:
        """Return the channel's message. Raise `TrustError` unless its signer has signed it."""
        if self.message is wire.Piece:
            return wire.Piece.decode(payload)
        if self.signer is Signer.NOBODY:
            return wire.decode(payload, self.message)
        keys = trust.deploy_keys if self.signer is Signer.DEPLOY_KEY else (device_key,)
        return wire.verify(payload, self.message, keys, trust.fleet, device)


TO_DEVICE = tuple(each for each in Channel if each.direction is Direction.TO_DEVICE)
FROM_DEVICE = tuple(each for each in Channel if each.direction is Direction.FROM_DEVICE)
DEVICE_ONLY = tuple(each for each in Channel if each.direction is Direction.DEVICE_ONLY)
RETAINED = tuple(each for each in Channel if each.retained)

READ_BY_DEVICE = (*TO_DEVICE, *DEVICE_ONLY)
# A host merges its own state with what other hosts have left on the broker, so it reads that too.
READ_BY_HOST = (*(each for each in TO_DEVICE if each.retained), *FROM_DEVICE)
