"""The names by which the hub's broker is known. They stand for no address, so the hub can move.

Each replacement of the hub's credentials starts a generation with a new name. A certificate bears
the names up to its own, so whoever has heard of a later generation refuses it in the handshake.
"""

from __future__ import annotations

import re

from msgspec.structs import replace

from sdk.protocol.broker import Broker

DOMAIN = ".edgeship.invalid"
# A device that has slept through more replacements than this is enrolled again.
_GENERATIONS_SERVED = 100


def server_name(fleet: str, generation: int) -> str:
    return f"g{generation}.{fleet}{DOMAIN}" if generation else f"{fleet}{DOMAIN}"


def server_names(fleet: str, generation: int) -> list[str]:
    """Return the names in one generation's certificate."""
    first = max(0, generation - _GENERATIONS_SERVED)
    return [server_name(fleet, each) for each in range(first, generation + 1)]


def generation_of(broker: Broker, fleet: str) -> int | None:
    """Return the generation that `broker` expects, or None if it is not this fleet's hub."""
    pattern = rf"(?:g(\d{{1,9}})\.)?{re.escape(server_name(fleet, 0))}"
    found = re.fullmatch(pattern, broker.server_name or "")
    return int(found[1] or 0) if found else None


def at_least(broker: Broker, fleet: str, generation: int) -> Broker:
    """Return `broker`, changed to expect at least `generation` if it is this fleet's hub."""
    expected = generation_of(broker, fleet)
    if expected is None or expected >= generation:
        return broker
    return replace(broker, server_name=server_name(fleet, generation))
