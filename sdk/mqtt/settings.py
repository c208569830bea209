"""Where a link connects, and what it subscribes to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from sdk.protocol.broker import Broker
from sdk.protocol.presence import Beacon


@dataclass(eq=False)
class LinkSettings:
    """One link's settings. They compare by identity, and so tell which link an event is from."""

    # A change takes effect at the next connection.
    broker: Broker
    client_id: str
    topics: Sequence[str]
    # A device trusts no clock, and unsubscribes for a while from a flooded topic.
    on_device: bool = False
    beacon: Beacon | None = None
    # The topic whose retained message must arrive before any message on the others. It must also
    # be the first of `topics`.
    first: str | None = None
