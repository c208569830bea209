"""The MQTT connection that host and device both use. Its callbacks only fill a mailbox."""

from __future__ import annotations

import random
import threading
import time
from typing import Sequence

from sdk.base.text import format_size
from sdk.errors import LinkError
from sdk.limits import KIB, MAX_MESSAGE_BYTES
from sdk.mqtt.connection import Connection
from sdk.mqtt.events import Cause, Disconnected
from sdk.mqtt.mailbox import Mailbox
from sdk.mqtt.settings import LinkSettings
from sdk.protocol.broker import Broker
from sdk.protocol.presence import Beacon

_LONGEST_RETRY_SECONDS = 60


class Link:
    """Stays connected until closed.

    Every connection starts clean: nothing is queued while it is down, and whoever gets `Connected`
    says again what matters.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        topics: Sequence[str],
        mailbox: Mailbox,
        *,
        on_device: bool = False,
        beacon: Beacon | None = None,
        first: str | None = None,
    ) -> None:
        self.settings = LinkSettings(broker, client_id, topics, on_device, beacon, first)
        self._mailbox = mailbox
        self._connection: Connection | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stay_connected, name="link", daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        connection = self._connection
        return connection is not None and connection.ready and not connection.ended.is_set()

    @property
    def backlog(self) -> int:
        """Messages that the broker has yet to acknowledge."""
        connection = self._connection
        return connection.backlog() if connection else 0

    def reread(self, topic: str) -> None:
        """Have the broker send what it retains on one of our topics again."""
        if (connection := self._connection) is not None:
            connection.resubscribe(topic)

    def expect(self, topic: str, count: int) -> None:
        """Exempt `count` messages that are about to be requested from the topic's rate limit."""
        if (connection := self._connection) is not None:
            connection.rate_limiters[topic].expect(count)

    def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        """Send at QoS 1. False when the link is down or too far behind."""
        if len(payload) > MAX_MESSAGE_BYTES:
            raise LinkError(
                f"A message for {topic} has {len(payload)} bytes; the limit is {MAX_MESSAGE_BYTES}."
            )
        connection = self._connection
        return connection is not None and connection.publish(topic, payload, retain)

    def close(self) -> None:
        """Give the broker a moment to take what was sent, then disconnect."""
        self._closing.set()
        if (connection := self._connection) is not None:
            if (beacon := self.settings.beacon) is not None:  # An orderly end cancels the will.
                connection.publish(beacon.topic, beacon.down, retain=True)
            connection.wait_for_backlog(0, timeout=2)
            connection.end("closed")
        self._thread.join(timeout=2)

    def _stay_connected(self) -> None:
        failures = 0
        cut_short = 0
        ask_version = True
        while not self._closing.is_set():
            began = time.monotonic()
            connection = self._connection = Connection(self.settings, self._mailbox, ask_version)
            connection.run(self._closing)
            if connection.version_denied:
                ask_version = False
                continue
            # A broker answers a message over its size limit by hanging up, and says no more.
            cut_short = cut_short + 1 if connection.refused_bytes() else 0
            if cut_short >= 3:
                connection.lasting, connection.cause = True, Cause.OTHER
                connection.reason = (
                    f"it hangs up on a message of {format_size(connection.refused_bytes())}. "
                    f"Raise its packet size limit to {MAX_MESSAGE_BYTES // KIB + 8} KiB"
                )
            self._mailbox.put(
                Disconnected(self.settings, connection.reason, connection.lasting, connection.cause)
            )
            failures = 1 if connection.ready and time.monotonic() - began > 10 else failures + 1
            one_of_many = self.settings.beacon is not None
            self._closing.wait(retry_delay(failures, self.settings.broker.is_loopback, one_of_many))


def retry_delay(failures: int, loopback: bool, one_of_many: bool = False) -> float:
    """Return a random delay, so that a fleet does not return at once. It is short on loopback."""
    if one_of_many and not loopback:
        return random.uniform(0.5, min(5 * 2 ** min(failures, 4), _LONGEST_RETRY_SECONDS))
    first, most = (0.1, 1) if loopback else (1, _LONGEST_RETRY_SECONDS)
    longest = min(first * 2 ** min(failures, 6), most)
    return float(random.uniform(longest / 4, longest))
