"""One connection to a broker, and the devices that a session follows through it."""

import secrets
from collections.abc import Sequence

from host_tools.artifacts.version_store import VersionStore
from host_tools.connection.session.peer import Peer
from sdk.limits import PIECES_IN_FLIGHT
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.protocol.channels import READ_BY_HOST, Channel
from sdk.protocol.messages import Want
from sdk.protocol.topics import Topics

# Mosquitto, EMQX and HiveMQ queue 1,000 messages for a client, and silently drop the rest. This
# many devices retain, or send at one moment, far fewer than that.
_MOST_DEVICES = 100
FIRST_TRIES = 3
# Pieces wait here and not in the link, where they would hold up everything else.
_PIECES_UNDER_WAY = 2 * PIECES_IN_FLIGHT
_QUEUED_PER_DEVICE = 2 * PIECES_IN_FLIGHT


def group_size(broker: Broker) -> int:
    """How many devices one connection follows."""
    if broker.max_subscriptions is None:
        return _MOST_DEVICES
    return min(_MOST_DEVICES, (broker.max_subscriptions - 1) // len(READ_BY_HOST))


class PeerGroup:
    def __init__(self, broker: Broker, fleet: str, peers: Sequence[Peer], mailbox: Mailbox) -> None:
        self.peers = {peer.device.name: peer for peer in peers}
        self.topics = Topics(broker.prefix, fleet)
        # True once our marker has come back, which shows that all retained messages have been read.
        self.caught_up = False
        self.fault: str | None = None
        self.failures = 0
        # The error that the devices were marked unreachable with, when the connection was given up.
        self.final_error: str | None = None
        # The ids of the hellos that each device has yet to answer.
        self.greetings: dict[str, list[str]] = {}
        # The pieces that each device has asked for, one to a `Want`. Devices take turns in this
        # order.
        self._queued: dict[str, dict[Want, None]] = {}
        client = f"host-{secrets.token_hex(8)}"
        self.echo = self.topics.echo(client)
        names = [self.topics.of(name, channel) for name in self.peers for channel in READ_BY_HOST]
        self.link = Link(broker, client, [*names, self.echo], mailbox)

    @property
    def is_given_up(self) -> bool:
        return self.failures >= FIRST_TRIES and not self.caught_up

    @property
    def has_queued_pieces(self) -> bool:
        return bool(self._queued)

    def send(self, device: str, channel: Channel, payload: bytes) -> bool:
        return self.link.publish(self.topics.of(device, channel), payload, retain=channel.retained)

    def queue_pieces(self, device: str, want: Want) -> None:
        """Queue the wanted pieces. A device that asks again still gets each piece once."""
        queued = self._queued.setdefault(device, {})
        for number in range(want.first, min(want.first + want.count, 2**31)):
            queued[Want(want.version, want.blob, number, 1)] = None
        for oldest in list(queued)[:-_QUEUED_PER_DEVICE]:
            del queued[oldest]

    def send_pieces(self, version_store: VersionStore) -> None:
        """Send as many pieces as the link takes without waiting, one to each device in turn."""
        for _ in range(_PIECES_UNDER_WAY - self.link.backlog):
            if not self._queued:
                return
            device = next(iter(self._queued))
            queued = self._queued.pop(device)
            want = next(iter(queued))
            del queued[want]
            if queued:
                self._queued[device] = queued
            for piece in version_store.pieces(want):
                self.send(device, Channel.PIECE, piece.encode())

    def lost(self, reason: str) -> None:
        """Record a lost connection, and forget what was learned through it."""
        self.caught_up, self.fault = False, reason
        self.failures += 1
        self._queued.clear()
        for peer in self.peers.values():
            peer.forget_broker()
