"""An MQTT broker for as long as one command runs. It listens on loopback only."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sdk.children import Child
from sdk.errors import ChildError, LinkError
from sdk.protocol.broker import Broker


@contextmanager
def embedded_broker(port: int = 0) -> Iterator[Broker]:
    """Start one on `port`, or on any free port."""
    with Child() as child:
        try:
            port = child.call(_serve, port, timeout=60)
        except ChildError as cause:
            raise LinkError(f"The embedded broker did not start: {cause}") from cause
        yield Broker.on_loopback(port)


def _serve(port: int) -> int:
    from amqtt.broker import Broker as Amqtt

    class LoopbackBroker(Amqtt):  # type: ignore[misc]
        async def _publish_retained_messages_for_subscription(
            self, subscription: tuple[str, int], session: Any
        ) -> None:
            # amqtt would send a new client what is retained for everyone's subscriptions.
            if any(holder is session for holder, _ in self.subscriptions.get(subscription[0], ())):
                await super()._publish_retained_messages_for_subscription(subscription, session)

    async def start() -> int:
        anonymous = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
        listener = {"type": "tcp", "bind": f"127.0.0.1:{port}"}
        broker = LoopbackBroker({"listeners": {"default": listener}, "plugins": anonymous})
        await broker.start()
        server: Any = broker._servers["default"].instance
        return int(server.sockets[0].getsockname()[1])

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(start(), loop).result()
