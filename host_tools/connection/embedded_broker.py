"""An MQTT broker for as long as one command runs.

It listens on loopback only, and admits the host and the devices that it was started for. A device
may use only its own topics.
"""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from sdk.base.process import Child
from sdk.errors import ChildError, LinkError, TrustError
from sdk.mqtt.connection import EMBEDDED_VERSION, VERSION_TOPIC
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Presence
from sdk.protocol.topics import Topics

# No device's name starts like this.
HOST = "_host"


def new_password() -> str:
    return secrets.token_hex(16)


def loopback_login(port: int, name: str, password: str | None) -> Broker:
    return replace(Broker.on_loopback(port), username=password and name, password=password)


@dataclass(frozen=True)
class BrokerClient:
    """A device that may connect. Devices that the first release enrolled have no password."""

    key: str
    password: str | None = field(repr=False)


@dataclass(frozen=True)
class Endpoint:
    """The broker's access rules. `find_client` looks up a device, in the broker's process."""

    fleet: str
    find_client: Callable[[str], BrokerClient | None]
    password: str = field(default_factory=new_password, repr=False)

    def login(
        self, username: str | None, password: str | None, will_topic: str | None, will: bytes
    ) -> str | None:
        """Return the name of the device or host that is connecting, or None to refuse it."""
        if username == HOST:
            return HOST if _matches(password, self.password) else None
        name, _ = self._topics.parse(will_topic or "") or (username or "", None)
        client = self.find_client(name)
        if client is None or will_topic not in (None, self._topics.of(name, Channel.PRESENCE)):
            return None
        if client.password is not None:
            return name if _matches(password, client.password) else None
        try:  # Every agent's will is signed with its key.
            is_will = not wire.verify(will, Presence, [client.key], self.fleet, name).online
        except TrustError:
            return None
        return name if is_will else None

    def allows(self, login: str, topic: str, *, writing: bool) -> bool:
        if login == HOST or (topic in (self._topics.keys, VERSION_TOPIC) and not writing):
            return True
        device, _ = self._topics.parse(topic) or (None, None)
        return device == login

    @property
    def _topics(self) -> Topics:
        return Topics(Broker.on_loopback(0).prefix, self.fleet)


def _matches(given: str | None, password: str) -> bool:
    return secrets.compare_digest((given or "").encode(), password.encode())


@contextmanager
def embedded_broker(endpoint: Endpoint, port: int = 0) -> Iterator[Broker]:
    """Start the broker on `port`, or on any free port, and yield the host's login."""
    with Child() as child:
        try:
            port = child.call(_serve, endpoint, port, timeout=60)
        except ChildError as cause:
            raise LinkError(f"The embedded broker did not start: {cause}") from cause
        yield loopback_login(port, HOST, endpoint.password)


def _serve(endpoint: Endpoint, port: int) -> int:
    from amqtt.broker import Broker as Amqtt
    from amqtt.contexts import Action

    class LoopbackBroker(Amqtt):  # type: ignore[misc]
        async def _authenticate(self, session: Any, _: object) -> bool:
            will = bytes(session.will_message or b"")
            login = endpoint.login(session.username, session.password, session.will_topic, will)
            session.username = login or ""
            return login is not None

        async def _topic_filtering(self, session: Any, topic: str, action: Action) -> bool:
            return endpoint.allows(session.username, topic, writing=action is Action.PUBLISH)

        async def _publish_retained_messages_for_subscription(
            self, subscription: tuple[str, int], session: Any
        ) -> None:
            # amqtt would send a new client what is retained for everyone's subscriptions.
            if any(holder is session for holder, _ in self.subscriptions.get(subscription[0], ())):
                await super()._publish_retained_messages_for_subscription(subscription, session)

    async def start() -> int:
        listener = {"type": "tcp", "bind": f"127.0.0.1:{port}"}
        broker = LoopbackBroker({"listeners": {"default": listener}, "plugins": {}})
        await broker.start()
        await broker.retain_message(None, VERSION_TOPIC, EMBEDDED_VERSION, 0)
        server: Any = broker._servers["default"].instance
        return int(server.sockets[0].getsockname()[1])

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(start(), loop).result()
