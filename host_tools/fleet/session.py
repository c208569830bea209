"""A host's conversation with devices: merges desired state, serves pieces, collects reports."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec

from host_tools.fleet.history import History
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.fleet.lane import FIRST_TRIES, Lane, lane_size
from host_tools.fleet.peer import Peer
from host_tools.fleet.shelf import Shelf
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError, LinkError, TrustError
from sdk.formats import TooNewError
from sdk.limits import MAX_INBOX_BYTES
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.entries import VerifiedEntry, sign_entry, still_trusted
from sdk.protocol.link import Connected, Disconnected, Link, Oversized, Received
from sdk.protocol.mailbox import Mailbox
from sdk.protocol.messages import (
    Activity,
    Desired,
    Entry,
    Hello,
    Message,
    Reply,
    Report,
    Request,
    Want,
)
from sdk.protocol.presence import Presence
from sdk.protocol.topics import Channel

T = TypeVar("T")
M = TypeVar("M", bound=Message)

GREETING_SECONDS = 5
_CONNECT_SECONDS = 30
_QUIET_SECONDS = 20
_TICK_SECONDS = 0.2
_BATCH_SECONDS = 0.05
_PIECE_POLL_SECONDS = 0.002


class Session:
    """Runs on its caller's thread: messages are handled only inside `wait`.

    One that is `keyless` greets no one, and outlasts every fault of a broker. One that is
    `read_only` is keyless, and does not mend what the broker retains.
    """

    def __init__(
        self,
        fleet: Fleet,
        history: History,
        peers: Sequence[Peer],
        *,
        keyless: bool = False,
        read_only: bool = False,
    ) -> None:
        self.fleet = fleet
        self.peers: dict[str, Peer] = {}
        self.shelf = Shelf(fleet)
        self.history = history
        # Called between messages; one raises if something that the session needs has died.
        self.watchdogs: list[Callable[[], None]] = []
        # Called with each peer that a message may have changed.
        self.observers: list[Callable[[Peer], None]] = []
        self._keyless = keyless or read_only
        self._read_only = read_only
        self._mailbox = Mailbox()
        self._lanes: dict[Link, Lane] = {}
        self._lane_of: dict[str, Lane] = {}
        self._replies: dict[tuple[str, str], Reply | None] = {}
        self._unsaved: list[Callable[[], None]] = []
        if not self._keyless:
            _ = self._key  # Say now if it is missing.
        for peer in peers:
            self._admit(peer)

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

        `until` is tried once for each batch of messages, so it may look at every peer.
        """
        deadline, next_tick = time.monotonic() + timeout, 0.0
        while not until():
            now = time.monotonic()
            if now >= deadline:
                return False
            if now >= next_tick:
                for watchdog in (*self.watchdogs, tick):
                    watchdog()
                next_tick = time.monotonic() + _TICK_SECONDS
            self._handle_batch(min(_TICK_SECONDS, deadline - now))
        return True

    def drain(self) -> None:
        """Take in the last reports."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (event := self._mailbox.get(0.02)) is not None:
            if isinstance(event, Received):
                self._handle(event)
        self._save_reports()

    def greet(self, timeout: float = GREETING_SECONDS) -> None:
        """Give the devices a moment to say that they are online, and more while they still do."""

        def awaited() -> int:
            peers = (self.peers[name] for name in self._lane_of)
            return sum(not (p.online or p.unreachable or p.present is False) for p in peers)

        if not self._keyless:
            self._wait_while_it_shrinks(awaited, timeout)

    def refresh(self, peer: Peer) -> None:
        """Say hello. Its answer brings `peer.hello` up to the moment. Needs the deploy key."""
        if (lane := self._lane_of.get(peer.device.name)) is None:
            return
        request = Request(secrets.token_hex(8), "hello")
        waiting = lane.greetings.setdefault(peer.device.name, [])
        waiting[:] = [*waiting[-7:], request.id]
        peer.greeted_at = time.monotonic()
        self._send(peer, request)

    def assign(self, peer: Peer, entry: Entry) -> VerifiedEntry:
        """Publish an entry above all known ones. It is put back whenever a merge drops it."""
        highest, now_ms = peer.entries.get(entry.model), time.time_ns() // 1_000_000
        mine = sign_entry(entry, highest, now_ms, self.fleet.trust, self._key, peer.device.name)
        peer.entries[entry.model] = mine
        peer.offered.update(filter(None, [entry.version]))
        self._merge(peer)
        return mine

    def ask(
        self, peer: Peer, action: str, kind: type[T], timeout: float = 30, **arguments: Any
    ) -> T:
        """The question is repeated while no answer comes, so `action` must bear that."""
        name = peer.device.name
        if peer.hello is None:
            why = peer.unreachable or "Check its power and its link."
            raise LinkError(f"Device '{name}' does not answer. {why}")
        asked: list[tuple[str, str]] = []

        def answer() -> Reply | None:
            return next(filter(None, map(self._replies.get, asked)), None)

        deadline, patience = time.monotonic() + timeout, float(GREETING_SECONDS)
        while answer() is None and (left := deadline - time.monotonic()) > 0:
            if asked:  # It was lost with a link, or the agent has a new session.
                self.refresh(peer)
            request = Request(secrets.token_hex(8), action, peer.hello.session, arguments)
            asked.append((name, request.id))
            self._replies[asked[-1]] = None
            self._send(peer, request)
            self.wait(lambda: answer() is not None, min(left, patience))
            patience *= 1.5
        reply = answer()
        for key in asked:
            del self._replies[key]
        if reply is None:
            raise LinkError(f"Device '{name}' gave no answer within {timeout:g} s. Try again.")
        if reply.error is not None:
            raise EdgeError(f"Device '{name}' answered: {reply.error}")
        return _body(reply, kind)

    def silence(self, peer: Peer) -> float | None:
        """Seconds since a device spoke, if it has also let a hello pass. Sends the hellos."""
        now = time.monotonic()
        lane = self._lane_of.get(peer.device.name)
        if lane and lane.caught_up and now - max(peer.heard_at, peer.greeted_at) > _QUIET_SECONDS:
            self._greet(peer)
        quiet = now - peer.heard_at
        return quiet if peer.heard_at and quiet > _QUIET_SECONDS + GREETING_SECONDS else None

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

    @cached_property
    def _key(self) -> SigningKey:
        return self.fleet.deploy_key()

    def _admit(self, peer: Peer) -> None:
        self.peers[peer.device.name] = peer
        peer.ungreeted = self._keyless
        if last := self.history.last_report(peer.device):
            peer.take_report(last.report, self.fleet.trust)

    def _wait_while_it_shrinks(self, count: Callable[[], int], patience: float) -> None:
        """A large fleet takes longer to answer. Only `patience` without progress ends the wait."""
        least = count()
        while least and self.wait(lambda: count() < least, patience):  # noqa: B023
            least = count()

    def _handle_batch(self, timeout: float) -> None:
        """Wait for a message, and take those that have come with it."""
        owing = any(lane.owes_pieces for lane in self._lanes.values())
        event = self._mailbox.get(min(timeout, _PIECE_POLL_SECONDS) if owing else timeout)
        deadline = time.monotonic() + _BATCH_SECONDS
        while event is not None:
            self._handle(event)
            event = self._mailbox.get(0) if time.monotonic() < deadline else None
        for lane in self._lanes.values():
            lane.send_pieces(self.shelf)
        self._save_reports()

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
        if not self._keyless and all(each.is_given_up for each in others):
            raise error

    def _catch_up(self, lane: Lane) -> None:
        lane.caught_up = True
        for peer in lane.peers.values():
            if peer.unreachable == lane.verdict:
                peer.unreachable = None
            self._merge(peer)
            self._greet(peer)
        self._changed(*lane.peers.values())

    def _receive(self, lane: Lane, peer: Peer, channel: Channel | None, message: Received) -> None:
        if channel is Channel.WANT:
            want = self._verified(peer, message, Want)
            if want.version in peer.offered:
                lane.owe(peer.device.name, want)
        elif channel is Channel.DESIRED:
            self._take_desired(peer, message.payload)
        elif channel is Channel.REPORT:
            peer.retained_report = message.payload or None
            if message.payload:
                report = self._verified(peer, message, Report)
                self._take_report(lane, peer, report, message.retained)
        elif channel is Channel.PROGRESS:
            activity = self._verified(peer, message, Activity)
            peer.activity = activity if activity.text else None
        elif channel is Channel.REPLY:
            self._take_reply(lane, peer, self._verified(peer, message, Reply))
        elif channel is Channel.PRESENCE and message.payload:
            self._take_presence(lane, peer, self._verified(peer, message, Presence).online)

    def _take_desired(self, peer: Peer, payload: bytes) -> None:
        peer.retained, peer.too_new = None, False
        try:
            if payload:
                peer.retained = wire.decode(payload, Desired)
                self.fleet.learn_keys(peer.retained.keys)
                peer.learn(peer.retained.entries, self.fleet.trust)
        except TrustError as error:
            peer.too_new = isinstance(error.__cause__, TooNewError)
            if peer.too_new and not self._keyless:
                raise EdgeError(f"For device '{peer.device.name}', {error}") from error
            log_refusal(error)
        if peer.retained == peer.published:
            peer.published = None
        self._merge(peer)

    def _take_presence(self, lane: Lane, peer: Peer, present: bool) -> None:
        if peer.report is not None and (present or peer.present):
            self._keep_report(peer, peer.report, online=True)
        peer.present = present
        if not present:
            peer.activity = None
        elif lane.caught_up:
            self._greet(peer)

    def _take_report(self, lane: Lane, peer: Peer, report: Report, retained: bool) -> None:
        restarted = peer.hello is None or peer.hello.counter[0] != report.counter[0]
        greeted = peer.present and lane.greetings.get(peer.device.name)
        if restarted and not retained and not greeted and not self._keyless:
            self.refresh(peer)
        peer.take_report(report, self.fleet.trust)
        self._keep_report(peer, report, online=peer.online and not retained)

    def _take_reply(self, lane: Lane, peer: Peer, reply: Reply) -> None:
        name = peer.device.name
        if reply.id in lane.greetings.get(name, ()):
            del lane.greetings[name]
            if reply.error is not None:
                peer.unreachable = f"Its agent cannot answer: {reply.error}"
                return
            self._take_hello(lane, peer, _body(reply, Hello))
        elif (name, reply.id) in self._replies:
            self._replies[name, reply.id] = reply
        elif self._keyless:
            with suppress(msgspec.ValidationError):  # It answers another host, perhaps its hello.
                self._take_hello(lane, peer, msgspec.convert(reply.body, Hello))

    def _take_hello(self, lane: Lane, peer: Peer, hello: Hello) -> None:
        peer.take_hello(hello, self.fleet.trust)
        peer.hello_at = time.monotonic()
        if peer.report is not None:
            self._keep_report(peer, peer.report, online=True)
        if peer.report is None or peer.report.counter < hello.counter:  # The broker dropped it.
            lane.link.reread(lane.topics.of(peer.device.name, Channel.REPORT))
        self._unsaved.append(partial(self.history.keep_figures, peer.device, hello.figures))

    def _keep_report(self, peer: Peer, report: Report, *, online: bool) -> None:
        self._unsaved.append(partial(self.history.keep_report, peer.device, report, online=online))

    def _save_reports(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if unsaved:
            with self.history.batch():
                for save in unsaved:
                    save()

    def _merge(self, peer: Peer) -> None:
        """MQTT has no compare-and-swap: publish the merge again whenever the broker's is less."""
        peer.entries = still_trusted(peer.entries, self.fleet.trust)
        if self._read_only or peer.too_new or not self.is_caught_up(peer):
            return
        desired = peer.desired(self.fleet.trust)
        if desired in (peer.retained, peer.published):
            return
        if self.publish(peer, Channel.DESIRED, wire.encode(desired), retain=True):
            peer.published = desired

    def _greet(self, peer: Peer) -> None:
        if not self._keyless and peer.present is not False:
            self.refresh(peer)

    def _send(self, peer: Peer, request: Request) -> None:
        name = peer.device.name
        payload = wire.encode(wire.sign(request, self._key, self.fleet.id, name))
        self.publish(peer, Channel.REQUEST, payload)

    def _verified(self, peer: Peer, message: Received, kind: type[M]) -> M:
        device = peer.device
        verified = wire.verify(message.payload, kind, [device.key], self.fleet.id, device.name)
        if not message.retained:
            peer.heard_at = time.monotonic()
        return verified


def _body(reply: Reply, kind: type[T]) -> T:
    try:
        return msgspec.convert(reply.body, kind)
    except msgspec.ValidationError as cause:
        raise TrustError(f"a reply is malformed: {cause}") from cause
