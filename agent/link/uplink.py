"""The device's connection to the broker, which signs every message that it sends."""

from __future__ import annotations

import hashlib
from typing import Any

from sdk.base.paths import LOCAL_DEVICE
from sdk.bundle.signing import SigningKey
from sdk.mqtt.events import Disconnected
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.protocol.channels import READ_BY_DEVICE, Channel
from sdk.protocol.messages import Message, Want
from sdk.protocol.presence import beacon_of
from sdk.protocol.topics import Topics
from sdk.protocol.trust import Trust
from sdk.setup.device_config import DeviceConfig

# A hub and several commands may each answer the same want.
_SENDERS = 4


def client_id(config: DeviceConfig) -> str:
    """Return a client id that only this device knows, since its holder can disconnect it."""
    secret = hashlib.sha256(f"client id {config.device_key}".encode()).hexdigest()
    return f"{config.name}-{secret[:16]}"


class Uplink:
    """Sends and decodes the device's messages. Without a broker, it never connects."""

    def __init__(self, config: DeviceConfig, trust: Trust, mailbox: Mailbox) -> None:
        self._config = config
        self._key = SigningKey(config.device_key)
        self.topics = Topics(config.broker.prefix if config.broker else "", config.fleet)
        self._link: Link | None = None
        if (broker := config.broker) is not None:
            if config.device_certificate and broker.server_name and not broker.certificate:
                broker = broker.with_login(config.device_certificate, self._key)
            own = [self.topics.of(config.name, each) for each in READ_BY_DEVICE]
            self._link = Link(
                trust.narrowed(broker),
                client_id(config),
                [self.topics.keys, *own],
                mailbox,
                on_device=True,
                beacon=beacon_of(config.name, self._key, self.topics),
                # A revocation must come before the entries that it voids. The embedded broker
                # retains no key lists, because its host sends them along with the entries.
                first=None if self._is_at_desk(broker) else self.topics.keys,
            )

    @property
    def connected(self) -> bool:
        return self._link is not None and self._link.connected

    @property
    def report_gap(self) -> float:
        """The least seconds between reports. AWS IoT takes one retained message a second."""
        broker = self._config.broker
        return 0.0 if broker is None or (broker.is_loopback and not broker.has_quotas) else 1.25

    def absence(self, event: Disconnected) -> str:
        broker = event.settings.broker
        if self._is_at_desk(broker) and not event.lasting:
            return "waiting for an `edge` command"
        return f"not connected to {broker.url}: {event.reason}"

    def follow(self, trust: Trust) -> None:
        """Apply the fleet's current keys to the broker's settings, from the next connection on."""
        if self._link is not None:
            self._link.settings.broker = trust.narrowed(self._link.settings.broker)

    def channel_of(self, topic: str) -> Channel | None:
        device, channel = self.topics.parse(topic) or (None, None)
        return channel if device == self._config.name else None

    def send(self, channel: Channel, message: Message) -> bool:
        if self._link is None:
            return False
        name = self._config.name
        payload = channel.encode(message, self._key, self._config.fleet, name)
        return self._link.publish(self.topics.of(name, channel), payload, retain=channel.retained)

    def ask_for(self, want: Want) -> None:
        if self._link is not None:
            pieces = self.topics.of(self._config.name, Channel.PIECE)
            self._link.expect(pieces, _SENDERS * want.count)
            self.send(Channel.WANT, want)

    def decode(self, channel: Channel, payload: bytes, trust: Trust) -> Any:
        return channel.decode(payload, trust, self._config.name, self._key.public)

    def close(self) -> None:
        if self._link is not None:
            self._link.close()

    def _is_at_desk(self, broker: Broker) -> bool:
        """Describe a disconnection. A local broker or tunnel exists only during a command."""
        return broker.is_tunnel or (self._config.name == LOCAL_DEVICE and broker.is_loopback)
