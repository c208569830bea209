"""Notes which versions devices are given, so that the hub knows which to keep."""

import time
from collections import deque

from host_tools.artifacts.retention import Deployed, merge_records
from host_tools.connection.session.peer import Peer
from sdk.base.formats import is_upgrade

# One for each entry of a large deployment, which the intake's thread takes within moments.
_MOST_WAITING = 100_000


class Sightings:
    """`observe` runs on the session's thread, and `take` on the intake's."""

    def __init__(self) -> None:
        self._waiting: deque[Deployed] = deque(maxlen=_MOST_WAITING)
        self._seen: dict[str, set[tuple[str, int]]] = {}

    def observe(self, peer: Peer) -> None:
        seen = self._seen.get(peer.device.name, ())
        for name, (entry, signed) in peer.entries.items():
            if entry.version and not is_upgrade(name) and (name, entry.sequence) not in seen:
                at = min(entry.sequence / 1000, time.time())
                self._waiting.append(Deployed.of(entry, peer.device.target, signed.key, at))
        self._seen[peer.device.name] = {(it, e.entry.sequence) for it, e in peer.entries.items()}

    def take(self) -> list[Deployed]:
        return merge_records([self._waiting.popleft() for _ in range(len(self._waiting))])
