"""A session's connections, and the loop that hands on what they bring."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from host_tools.fleet.connection.lane import FIRST_TRIES, Lane, lane_size
from host_tools.fleet.connection.peer import Peer
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.fleet.supply.shelf import Shelf
from sdk.errors import LinkError, TrustError
from sdk.limits import MAX_INBOX_BYTES
from sdk.protocol.broker import Broker
from sdk.protocol.link import Connected, Disconnected, Link, Oversized, Received
from sdk.protocol.mailbox import Mailbox
from sdk.protocol.topics import Channel

_CONNECT_SECONDS = 30
_TICK_SECONDS = 0.2
_BATCH_SECONDS = 0.05
_PIECE_POLL_SECONDS = 0.002


class Switchboard(ABC):
    """Runs on its caller's thread. One that is `patient` outlasts every fault of a broker."""

    def __init__(self, fleet: Fleet, *, patient: bool) -> None:
        self.fleet = fleet
        self.peers: dict[str, Peer] = {}
        self.shelf = Shelf(fleet)
        # Called between messages; one raises if something that the session needs has died.
        self.watchdogs: list[Callable[[], None]] = []
        # Called with each peer that a message may have changed.
        self.observers: list[Callable[[Peer], None]] = []
        self._patient = patient
        self._mailbox = Mailbox()
        self._lanes: dict[Link, Lane] = {}
        self._lane_of: dict[str, Lane] = {}

    def add_route(self, broker: Broker, peers: Sequence[Peer]) -> None:
        """Reach some of the session's peers through `broker`."""
        for first in range(0, len(peers) or 1, lane_size(broker)):
            self._mailbox.capacity = MAX_INBOX_BYTES * (len(self._lanes) + 1)
            share = peers[first : first + lane_size(broker)]
            lane = Lane(broker, self.fleet.id, share, self._mailbox)
            self._lanes[lane.link] = lane
            self._lane_of.update(dict.fromkeys(lane.peers, lane))

    def add_peers(self, broker: Broker, peers: Sequence[Peer]) -> None:
        """Follow more devices, in the place of any that have their names."""
        if not peers:
            return
        for peer in peers:
            self.drop_peer(peer.device.name)
            self._admit(peer)
        lanes = [lane for lane in self._lanes.values() if lane.link.broker == broker]
        emptiest = min(lanes, key=lambda lane: len(lane.peers), default=None)
        if emptiest is not None and len(emptiest.peers) < lane_size(broker):
            del self._lanes[emptiest.link]
            emptiest.link.close()
            for peer in emptiest.peers.values():
                peer.forget_broker()
            peers = [*emptiest.peers.values(), *peers]
        self.add_route(broker, peers)

    def drop_peer(self, name: str) -> None:
        self.peers.pop(name, None)
        if lane := self._lane_of.pop(name, None):
            del lane.peers[name]

    def start(self) -> None:
        """Wait until every broker has given us what it retains, or has kept failing."""
        lanes = self._lanes.values()
        self._wait_while_it_shrinks(
            lambda: sum(not (lane.caught_up or lane.is_given_up) for lane in lanes),
            _CONNECT_SECONDS,
        )
        for lane in lanes:
            if not lane.caught_up:
                self._give_up(lane, "it does not pass our messages on. Check its access rules")

    def close(self) -> None:
        for link in self._lanes:
            link.close()

    def wait(
        self, until: Callable[[], bool], timeout: float, tick: Callable[[], None] = lambda: None
    ) -> bool:
        """Handle messages until `until` holds; False if `timeout` passes first.

        `until` gets at most a tenth of the time, so it may look at every peer.
        """
        deadline, next_tick = time.monotonic() + timeout, 0.0
        while True:
            began = time.monotonic()
            if until():
                return True
            now = time.monotonic()
            if now >= deadline:
                return False
            next_try = now + min(9 * (now - began), _TICK_SECONDS)
            if now >= next_tick:
                for watchdog in (*self.watchdogs, tick):
                    watchdog()
                next_tick = time.monotonic() + _TICK_SECONDS
            self._handle_batch(min(_TICK_SECONDS, deadline - now))
            while (left := next_try - time.monotonic()) > 0:
                self._handle_batch(left)

    def drain(self) -> None:
        """Take in the last reports."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (event := self._mailbox.get(0.02)) is not None:
            if isinstance(event, Received):
                self._handle(event)
        self._end_batch()

    def link_fault(self, peer: Peer) -> str | None:
        lane = self._lane_of.get(peer.device.name)
        return peer.unreachable or (lane.fault if lane else None)

    def is_caught_up(self, peer: Peer) -> bool:
        """All that the broker retains of the device has been read, and the link is still up."""
        lane = self._lane_of.get(peer.device.name)
        return lane is not None and lane.caught_up

    def publish(
        self, peer: Peer, channel: Channel, payload: bytes, *, retain: bool = False
    ) -> bool:
        lane = self._lane_of.get(peer.device.name)
        return lane is not None and lane.send(peer.device.name, channel, payload, retain=retain)

    @abstractmethod
    def _admit(self, peer: Peer) -> None:
        """Make it one of `peers`."""

    @abstractmethod
    def _begin_with(self, peer: Peer) -> None:
        """All that the broker retains of it has come."""

    @abstractmethod
    def _receive(self, lane: Lane, peer: Peer, channel: Channel | None, message: Received) -> None:
        """A `TrustError` refuses the message."""

    @abstractmethod
    def _end_batch(self) -> None:
        """The messages that came together have been received."""

    def _wait_while_it_shrinks(self, count: Callable[[], int], patience: float) -> None:
        """A large fleet takes longer to answer. Only `patience` without progress ends the wait."""
        least, deadline = math.inf, 0.0

        def is_over() -> bool:
            nonlocal least, deadline
            if (left := count()) < least:
                least, deadline = left, time.monotonic() + patience
            return not left or time.monotonic() >= deadline

        self.wait(is_over, math.inf)

    def _handle_batch(self, timeout: float) -> None:
        """Wait for a message, and take those that have come with it."""
        owing = any(lane.owes_pieces for lane in self._lanes.values())
        event = self._mailbox.get(min(timeout, _PIECE_POLL_SECONDS) if owing else timeout)
        deadline = time.monotonic() + _BATCH_SECONDS
        while event is not None:
            self._handle(event)
            event = self._mailbox.get(0) if time.monotonic() < deadline else None
        for lane in self._lanes.values():
            if lane.owes_pieces:
                lane.send_pieces(self.shelf)
        self._end_batch()

    def _handle(self, event: object) -> None:
        if isinstance(event, Oversized):
            log_refusal(TrustError(f"{event.size} bytes on {event.topic} is over the limit"))
        if not isinstance(event, (Received, Connected, Disconnected)):
            return
        if (lane := self._lanes.get(event.link)) is None:  # `add_peers` has replaced it.
            return
        if isinstance(event, Connected):
            lane.fault, lane.failures = None, 0
            lane.link.publish(lane.echo, b"echo")
        elif isinstance(event, Disconnected):
            lane.lost(event.reason)
            self._changed(*lane.peers.values())
            if event.lasting:
                self._give_up(lane, event.reason)
        elif event.topic == lane.echo:
            self._catch_up(lane)
        else:
            name, channel = lane.topics.parse(event.topic) or ("", None)
            if (peer := lane.peers.get(name)) is not None:
                try:
                    self._receive(lane, peer, channel, event)
                except TrustError as error:
                    log_refusal(error)
                self._changed(peer)

    def _changed(self, *peers: Peer) -> None:
        for observer in self.observers:
            for peer in peers:
                observer(peer)

    def _give_up(self, lane: Lane, why: str) -> None:
        """One broker's failure ends the session only if there is no other."""
        error = LinkError(f"Cannot use the broker {lane.link.broker.url}: {lane.fault or why}.")
        lane.failures, lane.verdict = FIRST_TRIES, str(error)
        for peer in lane.peers.values():
            peer.unreachable = lane.verdict
        others = (each for each in self._lanes.values() if each is not lane)
        if not self._patient and all(each.is_given_up for each in others):
            raise error

    def _catch_up(self, lane: Lane) -> None:
        lane.caught_up = True
        for peer in lane.peers.values():
            if peer.unreachable == lane.verdict:
                peer.unreachable = None
            self._begin_with(peer)
        self._changed(*lane.peers.values())
