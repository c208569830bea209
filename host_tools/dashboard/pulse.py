"""Checks that the broker and the hub still answer. MQTT's keepalive takes minutes to tell."""

import re
import secrets
import time
from contextlib import suppress

from host_tools.connection.hub.messages import HubRequest, HubStatus, HubTopics
from host_tools.fleet.home import Fleet
from sdk.errors import TrustError
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.hub_names import generation_of
from sdk.protocol.topics import Topics

_BEAT_SECONDS = 2
_BROKER_SECONDS = 6
_HUB_SECONDS = 15
_WITHOUT_HUB = "Devices that come online get no new version. Check `edge hub` on its server."


class Pulse:
    """Has a link of its own, and runs on its caller's thread."""

    def __init__(self, fleet: Fleet, broker: Broker) -> None:
        self._fleet, self._broker, self._mailbox = fleet, broker, Mailbox()
        self._client = f"host-{secrets.token_hex(8)}"
        self._echo = Topics(broker.prefix, fleet.id).echo(self._client)
        self._hub = HubTopics(broker.prefix, fleet.id)
        topics = [self._hub.status, self._hub.answer(self._client), self._echo]
        self._link = Link(broker, self._client, topics, self._mailbox)
        self._lost_because: str | None = None
        # None while nothing shows that the fleet has a hub.
        self._hub_runs: bool | None = None
        # True from a lost connection until the hub's status is read again: a broker may forget it.
        self._misses_hub = False
        self._beat_at = self._echoed_at = float("-inf")
        # When the oldest message that still lacks its answer was sent.
        self._broker_asked_at: float | None = time.monotonic()
        self._hub_asked_at: float | None = None

    def close(self) -> None:
        self._link.close()

    def listen(self) -> None:
        while (event := self._mailbox.get(0)) is not None:
            if isinstance(event, Disconnected):
                self._lost_because, self._misses_hub = event.reason, bool(self._hub_runs)
            elif isinstance(event, Connected):
                self._link.publish(self._echo, b"echo")
            elif isinstance(event, Received):
                self._receive(event)

    def beat(self, *, can_sign: bool) -> None:
        """Ask the broker and the hub for a sign of life. The hub answers only a deploy key."""
        if (now := time.monotonic()) - self._beat_at < _BEAT_SECONDS:
            return
        self._beat_at, self._broker_asked_at = now, self._broker_asked_at or now
        self._link.publish(self._echo, b"echo")
        if self._hub_runs and can_sign and not self.broker_fault:
            self._hub_asked_at = self._hub_asked_at or now
            request = wire.sign(HubRequest(self._client), self._fleet.deploy_key(), self._fleet.id)
            self._link.publish(self._hub.request, wire.encode(request))

    @property
    def is_confirmed(self) -> bool:
        """Whether the broker has answered within the last few seconds."""
        return time.monotonic() - self._echoed_at < _BEAT_SECONDS + _BROKER_SECONDS

    @property
    def broker_fault(self) -> str | None:
        if self._lost_because:
            return self.describe(self._lost_because)
        is_silent = _is_overdue(self._broker_asked_at, _BROKER_SECONDS)
        return self.describe("it does not answer") if is_silent else None

    @property
    def hub_fault(self) -> str | None:
        if self._hub_runs is False:
            return f"The fleet's hub has stopped. {_WITHOUT_HUB}"
        is_silent = self._misses_hub or _is_overdue(self._hub_asked_at, _HUB_SECONDS)
        if is_silent and not self.broker_fault:
            return f"The fleet's hub does not answer. {_WITHOUT_HUB}"
        return None

    def describe(self, why: str) -> str:
        is_hub = generation_of(self._broker, self._fleet.id) is not None
        step = "`edge hub` runs on its server" if is_hub else "it runs"
        why = re.sub(r"\[Errno -?\d+\] ", "", why)
        return (
            f"Cannot use the {'hub and its ' * is_hub}broker at {self._broker.url}: {why}. "
            f"Check that {step}, and that this computer can reach it."
        )

    def _receive(self, message: Received) -> None:
        if message.topic == self._echo:
            if self.broker_fault:  # The hub could not have answered meanwhile.
                self._hub_asked_at = None
            self._echoed_at = time.monotonic()
            self._broker_asked_at = self._lost_because = None
        elif message.topic == self._hub.status:
            with suppress(TrustError):
                status = wire.decode(message.payload, HubStatus) if message.payload else None
                self._hub_runs = status.running if status else None
                self._misses_hub, self._hub_asked_at = False, None
        else:
            self._hub_asked_at = None


def _is_overdue(asked_at: float | None, seconds: float) -> bool:
    return asked_at is not None and time.monotonic() - asked_at > seconds
