"""A short connection to the broker, for one caller that waits for each answer."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from sdk.errors import LinkError
from sdk.mqtt.events import Cause, Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.protocol.topics import Topics

_CONNECT_SECONDS = 50
_TRIES = 3


class QosError(LinkError):
    """The broker accepts the login, but does not grant QoS 1."""


class BlockingLink:
    """A context manager that connects on entry.

    `topics` takes the client's id, and returns the topics to subscribe to.
    """

    def __init__(
        self, broker: Broker, fleet: str, topics: Callable[[str], Sequence[str]] = lambda _: ()
    ) -> None:
        self.client = f"host-{secrets.token_hex(8)}"
        self.echo = Topics(broker.prefix, fleet).echo(self.client)
        self._broker = broker
        self._topics = [*topics(self.client), self.echo]
        self._mailbox = Mailbox()
        self._early: list[Received] = []

    def __enter__(self) -> Self:
        self._link = Link(self._broker, self.client, self._topics, self._mailbox)
        try:
            self._await_connection()
        except BaseException:
            self._link.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._link.close()

    def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        return self._link.publish(topic, payload, retain=retain)

    def messages(self, seconds: float) -> Iterator[Received]:
        """Yield the messages that arrive within `seconds`, across reconnections."""
        return (event for event in self._events(seconds) if isinstance(event, Received))

    def catch_up(self, seconds: float = 20) -> list[Received]:
        """Publish a marker, and return the messages that arrive before it comes back.

        By then the broker has handled everything that was sent earlier.
        """
        marker, received = secrets.token_bytes(8), list[Received]()
        self.publish(self.echo, marker)
        for event in self._events(seconds):
            if isinstance(event, Disconnected):
                raise self._failure(event.reason, event.cause)
            if isinstance(event, Received):
                if (event.topic, event.payload) == (self.echo, marker):
                    return received
                received.append(event)
        raise self._failure("it does not pass our messages on. Check its access rules")

    def _await_connection(self) -> None:
        failures, early = 0, list[Received]()
        for event in self._events(_CONNECT_SECONDS):
            if isinstance(event, Connected):
                self._early = early
                return
            if isinstance(event, Received):
                early.append(event)
            elif isinstance(event, Disconnected):
                failures += 1
                if event.lasting or failures == _TRIES:
                    raise self._failure(event.reason, event.cause)
        raise self._failure("it did not answer")

    def _events(self, seconds: float) -> Iterator[object]:
        while self._early:
            yield self._early.pop(0)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            yield self._mailbox.get(left)

    def _failure(self, why: str, cause: Cause = Cause.OTHER) -> LinkError:
        kind = QosError if cause is Cause.QOS_0 else LinkError
        return kind(f"Cannot use the broker {self._broker.url}: {why}.")
