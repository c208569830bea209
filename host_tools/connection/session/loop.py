"""A session's broker connections, and the loop that dispatches their messages."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from host_tools.artifacts.version_store import VersionStore
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.peer_group import FIRST_TRIES, PeerGroup, group_size
from host_tools.fleet.home import Fleet, log_refusal
from sdk.errors import LinkError, TrustError
from sdk.limits import MAX_INBOX_BYTES
from sdk.mqtt.events import Connected, Disconnected, Oversized, Received
from sdk.mqtt.mailbox import Mailbox
from sdk.mqtt.settings import LinkSettings
from sdk.protocol.broker import Broker
from sdk.protocol.channels import Channel

_CONNECT_SECONDS = 30
_TICK_SECONDS = 0.2
_BATCH_SECONDS = 0.05
_PIECE_POLL_SECONDS = 0.002


class SessionLoop(ABC):
    """Runs on its caller's thread. A `patient` loop survives every fault of a broker."""

    def __init__(self, fleet: Fleet, *, patient: bool) -> None:
        self.fleet = fleet
        self.peers: dict[str, Peer] = {}
        self.version_store = VersionStore(fleet)
        # Called between messages; one raises if something that the session needs has died.
        self.watchdogs: list[Callable[[], None]] = []
        # Called with each peer that a message may have changed.
        self.observers: list[Callable[[Peer], None]] = []
        self._patient = patient
        self._mailbox = Mailbox()
        self._groups: dict[LinkSettings, PeerGroup] = {}
        self._group_of: dict[str, PeerGroup] = {}

    def add_route(self, broker: Broker, peers: Sequence[Peer]) -> None:
        """Reach some of the session's peers through `broker`."""
        for first in range(0, len(peers) or 1, group_size(broker)):
            self._mailbox.capacity = MAX_INBOX_BYTES * (len(self._groups) + 1)
            members = peers[first : first + group_size(broker)]
            group = PeerGroup(broker, self.fleet.id, members, self._mailbox)
            self._groups[group.link.settings] = group
            self._group_of.update(dict.fromkeys(group.peers, group))

    def add_peers(self, broker: Broker, peers: Sequence[Peer]) -> None:
        """Follow more devices, replacing any peers of the same names."""
        if not peers:
            return
        for peer in peers:
            self.drop_peer(peer.device.name)
            self._add_peer(peer)
        groups = [group for settings, group in self._groups.items() if settings.broker == broker]
        emptiest = min(groups, key=lambda group: len(group.peers), default=None)
        if emptiest is not None and len(emptiest.peers) < group_size(broker):
            del self._groups[emptiest.link.settings]
            emptiest.link.close()
            for peer in emptiest.peers.values():
                peer.forget_broker()
            peers = [*emptiest.peers.values(), *peers]
        self.add_route(broker, peers)

    def drop_peer(self, name: str) -> None:
        self.peers.pop(name, None)
        if group := self._group_of.pop(name, None):
            del group.peers[name]

    def start(self) -> None:
        """Wait until every broker has given us what it retains, or has kept failing."""
        groups = self._groups.values()
        self.wait_while_it_shrinks(
            lambda: sum(not (group.caught_up or group.is_given_up) for group in groups),
            _CONNECT_SECONDS,
        )
        for group in groups:
            if not group.caught_up:
                self._give_up(group, "it does not pass our messages on. Check its access rules")

    def close(self) -> None:
        for group in self._groups.values():
            group.link.close()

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

    def wait_while_it_shrinks(self, count: Callable[[], int], patience: float) -> None:
        """Wait until `count` is 0, or has not fallen for `patience` seconds."""
        least, deadline = math.inf, 0.0

        def is_over() -> bool:
            nonlocal least, deadline
            if (left := count()) < least:
                least, deadline = left, time.monotonic() + patience
            return not left or time.monotonic() >= deadline

        self.wait(is_over, math.inf)

    def drain(self) -> None:
        """Take in the last reports."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (event := self._mailbox.get(0.02)) is not None:
            if isinstance(event, Received):
                self._handle(event)
        self._end_batch()

    def link_fault(self, peer: Peer) -> str | None:
        group = self._group_of.get(peer.device.name)
        return peer.unreachable or (group.fault if group else None)

    def is_caught_up(self, peer: Peer) -> bool:
        """Whether the device's retained messages have all been read, and the link is still up."""
        group = self._group_of.get(peer.device.name)
        return group is not None and group.caught_up

    def publish(self, peer: Peer, channel: Channel, payload: bytes) -> bool:
        group = self._group_of.get(peer.device.name)
        return group is not None and group.send(peer.device.name, channel, payload)

    @abstractmethod
    def _add_peer(self, peer: Peer) -> None:
        """Add `peer` to `peers`."""

    @abstractmethod
    def _on_caught_up(self, peer: Peer) -> None:
        """Called once the device's retained messages have all been read."""

    @abstractmethod
    def _receive(self, group: PeerGroup, peer: Peer, channel: Channel, received: Received) -> None:
        """Handle one message, or raise `TrustError` to refuse it."""

    @abstractmethod
    def _end_batch(self) -> None:
        """Called after each batch of messages."""

    def _handle_batch(self, timeout: float) -> None:
        """Wait for a message, and take those that have come with it."""
        sending = any(group.has_queued_pieces for group in self._groups.values())
        event = self._mailbox.get(min(timeout, _PIECE_POLL_SECONDS) if sending else timeout)
        deadline = time.monotonic() + _BATCH_SECONDS
        while event is not None:
            self._handle(event)
            event = self._mailbox.get(0) if time.monotonic() < deadline else None
        for group in self._groups.values():
            if group.has_queued_pieces:
                group.send_pieces(self.version_store)
        self._end_batch()

    def _handle(self, event: object) -> None:
        if isinstance(event, Oversized):
            log_refusal(TrustError(f"{event.size} bytes on {event.topic} is over the limit"))
        if not isinstance(event, (Received, Connected, Disconnected)):
            return
        if (group := self._groups.get(event.settings)) is None:  # `add_peers` has replaced it.
            return
        if isinstance(event, Connected):
            group.fault, group.failures = None, 0
            group.link.publish(group.echo, b"echo")
        elif isinstance(event, Disconnected):
            group.lost(event.reason)
            self._changed(*group.peers.values())
            if event.lasting:
                self._give_up(group, event.reason)
        elif event.topic == group.echo:
            self._catch_up(group)
        else:
            name, channel = group.topics.parse(event.topic) or ("", None)
            if channel is not None and (peer := group.peers.get(name)) is not None:
                try:
                    self._receive(group, peer, channel, event)
                except TrustError as error:
                    log_refusal(error)
                self._changed(peer)

    def _changed(self, *peers: Peer) -> None:
        for observer in self.observers:
            for peer in peers:
                observer(peer)

    def _give_up(self, group: PeerGroup, why: str) -> None:
        """Mark the group's devices unreachable, and raise if no other connection is left."""
        error = LinkError(
            f"Cannot use the broker {group.link.settings.broker.url}: {group.fault or why}."
        )
        group.failures, group.final_error = FIRST_TRIES, str(error)
        for peer in group.peers.values():
            peer.unreachable = group.final_error
        others = (each for each in self._groups.values() if each is not group)
        if not self._patient and all(each.is_given_up for each in others):
            raise error

    def _catch_up(self, group: PeerGroup) -> None:
        group.caught_up = True
        for peer in group.peers.values():
            if peer.unreachable == group.final_error:
                peer.unreachable = None
            self._on_caught_up(peer)
        self._changed(*group.peers.values())
