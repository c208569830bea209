"""Decides when to ask each device for its figures, and which have stopped answering. No I/O.

A question and its answer cost a device's link a kilobyte or two. So each one lengthens the pause
before the next, and time shortens it again. However long a page stays open, the pause then settles
at `DASHBOARD_ASK_SECONDS`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from host_tools.connection.session.peer import Peer
from sdk.limits import DASHBOARD_ASK_SECONDS

FIRST_PAUSE_SECONDS = 10
_GROWTH = 1.1
ANSWER_SECONDS = 15
_MOST_AT_ONCE = 10


@dataclass
class _Questions:
    last_at: float
    # The questions so far, less one for each `DASHBOARD_ASK_SECONDS` that has passed.
    recent: float = 0
    # How many have been sent since the device was last heard.
    missed: int = 0

    def recent_at(self, now: float) -> float:
        return max(0, self.recent - (now - self.last_at) / DASHBOARD_ASK_SECONDS)


class Asking:
    """Its times are monotonic, like those of a `Peer`."""

    def __init__(self) -> None:
        self._sent: dict[str, _Questions] = {}

    def choose(self, online: Iterable[Peer], on_view: Collection[str], now: float) -> list[Peer]:
        """Return the devices to ask now. Those on view come first, and keep the shortest pause."""
        due = [peer for peer in online if self._is_due(peer, peer.device.name in on_view, now)]
        due.sort(key=lambda peer: (peer.device.name not in on_view, self._last_at(peer)))
        for peer in due[:_MOST_AT_ONCE]:
            sent = self._sent.get(name := peer.device.name, _Questions(now))
            recent = sent.recent_at(now) + (name not in on_view)
            self._sent[name] = _Questions(now, recent, self._missed(peer) + 1)
        return due[:_MOST_AT_ONCE]

    def is_silent(self, peer: Peer, now: float) -> bool:
        """Whether the device has ignored two questions in a row. A poor link may lose one."""
        missed = self._missed(peer)
        return missed > 2 or (missed == 2 and now - self._last_at(peer) > ANSWER_SECONDS)

    def excuse(self, now: float) -> None:
        """Drop the questions that are still open, since the broker may have lost them."""
        for sent in self._sent.values():
            if sent.missed < 2 or (sent.missed == 2 and now - sent.last_at <= ANSWER_SECONDS):
                sent.missed = 0

    def resume(self, now: float, slept: float) -> None:
        """Go on with new connections and peers, after `slept` seconds that `now` does not count."""
        self.excuse(now)
        for sent in self._sent.values():
            sent.last_at -= slept

    def keep_only(self, names: Collection[str]) -> None:
        self._sent = {name: sent for name, sent in self._sent.items() if name in names}

    def _is_due(self, peer: Peer, is_on_view: bool, now: float) -> bool:
        if (sent := self._sent.get(peer.device.name)) is None:
            return not peer.hello_at or now - peer.hello_at >= FIRST_PAUSE_SECONDS
        pause = FIRST_PAUSE_SECONDS * (1 if is_on_view else _GROWTH ** sent.recent_at(now))
        if self._missed(peer) == 1:
            pause = ANSWER_SECONDS
        # An answer to another host is as good as one to us.
        return now - max(sent.last_at, peer.hello_at) >= pause

    def _last_at(self, peer: Peer) -> float:
        sent = self._sent.get(peer.device.name)
        return sent.last_at if sent else 0

    def _missed(self, peer: Peer) -> int:
        if (sent := self._sent.get(peer.device.name)) is None:
            return 0
        if peer.heard_at and peer.heard_at >= sent.last_at:  # The next peer will not know of this.
            sent.missed = 0
        return sent.missed
