"""The device's end of the link: signs what goes out."""

from __future__ import annotations

from sdk.bundle.signing import SigningKey
from sdk.device_config import DeviceConfig
from sdk.protocol import wire
from sdk.protocol.link import Link
from sdk.protocol.mailbox import Mailbox
from sdk.protocol.messages import Message
from sdk.protocol.topics import TO_DEVICE, Channel, Topics


class Uplink:
    """With no broker in the config, it is simply never connected."""

    def __init__(self, config: DeviceConfig, mailbox: Mailbox) -> None:
        self._config = config
        self._key = SigningKey(config.device_key)
        self._topics = Topics(config.broker.prefix if config.broker else "", config.fleet)
        self._link: Link | None = None
        if config.broker is not None:
            topics = [self._topics.of(config.name, channel) for channel in TO_DEVICE]
            client = f"{config.fleet}-{config.name}"
            self._link = Link(config.broker, client, topics, mailbox, trust_clock=False)

    @property
    def connected(self) -> bool:
        return self._link is not None and self._link.connected

    def channel_of(self, topic: str) -> Channel | None:
        device, channel = self._topics.parse(topic) or (None, None)
        return channel if device == self._config.name else None

    def send(self, channel: Channel, message: Message) -> bool:
        if self._link is None:
            return False
        name = self._config.name
        payload = wire.encode(wire.sign(message, self._key, self._config.fleet, name))
        retain = channel is Channel.REPORT
        return self._link.publish(self._topics.of(name, channel), payload, retain=retain)

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
