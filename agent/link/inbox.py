"""Verifies each message that the link receives, and hands it to its channel's handler."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import msgspec

from agent.link.uplink import Uplink
from sdk.base.formats import is_too_new
from sdk.base.text import one_line
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.mqtt.events import Received
from sdk.protocol import wire
from sdk.protocol.channels import Channel, Signer
from sdk.protocol.records import FleetDocument, Grant
from sdk.protocol.trust import Refuse, Trust


class Arrival(NamedTuple):
    """What a handler gets along with a message."""

    # The size of the payload, in bytes.
    size: int
    # Refuses one part of the message. Raising `TrustError` refuses all of it.
    refuse: Refuse
    # The grant of the deploy key that signed the whole message, if one did.
    signer: Grant | None = None


Handler = Callable[[Any, Arrival], None]


class Inbox:
    """Logs each refused message. A format that is too new also shows in the device's report."""

    def __init__(
        self,
        uplink: Uplink,
        handlers: Mapping[Channel, Handler],
        on_key_lists: Handler,
        log_refusal: Refuse,
    ) -> None:
        self._uplink = uplink
        self._handlers = handlers
        self._on_key_lists = on_key_lists
        self._log_refusal = log_refusal
        # By topic: why its last message cannot be read without an upgrade.
        self._too_new: dict[str, str] = {}

    @property
    def too_new(self) -> str | None:
        """Why the agent needs an upgrade, if it does."""
        return min(self._too_new.values(), default=None)

    def receive(self, received: Received, trust: Trust) -> None:
        refusals: list[TrustError] = []
        try:
            self._dispatch(received, trust, Arrival(len(received.payload), refusals.append))
        except TrustError as error:
            refusals.append(error)
        self._too_new.pop(received.topic, None)
        for refusal in refusals:
            self._log_refusal(refusal)
            if is_too_new(refusal):
                self._too_new[received.topic] = one_line(refusal)

    def _dispatch(self, received: Received, trust: Trust, arrival: Arrival) -> None:
        channel, payload = self._uplink.channel_of(received.topic), received.payload
        if channel and channel in self._handlers and not channel.is_cleared_by(payload):
            message = self._uplink.decode(channel, payload, trust)
            if channel.signer is Signer.DEPLOY_KEY:  # Decoding has verified this key's signature.
                key = msgspec.json.decode(payload, type=Signed).key
                arrival = arrival._replace(signer=trust.grant_of(key))
            self._handlers[channel](message, arrival)
        elif received.topic == self._uplink.topics.keys and payload:
            self._on_key_lists(wire.decode(payload, FleetDocument), arrival)
