"""A host's conversation with devices: merges desired state, serves pieces, collects reports."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from host_tools.fleet.history import History
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.fleet.peer import Peer
from host_tools.fleet.shelf import Shelf
from sdk.errors import EdgeError, LinkError, TrustError
from sdk.formats import TooNewError
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.entries import VerifiedEntry, next_sequence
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
from sdk.protocol.topics import FROM_DEVICE, Channel, Topics

T = TypeVar("T")
M = TypeVar("M", bound=Message)

GREETING_SECONDS = 5
_CONNECT_SECONDS = 30
_FIRST_TRIES = 3
_QUIET_SECONDS = 20
_TICK_SECONDS = 0.2


@dataclass
class _Route:
    """One broker, and the devices behind it."""

    link: Link
    topics: Topics
    peers: Sequence[Peer]
    # Our own marker has come back, so the retained messages before it have all been read.
    caught_up: bool = False
    fault: str | None = None
    failures: int = 0
    # The ids of the hellos that each device has yet to answer.
    greetings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_given_up(self) -> bool:
        return self.failures >= _FIRST_TRIES and not self.caught_up


class Session:
    """Runs on its caller's thread: messages are handled only inside `wait`."""

    def __init__(self, fleet: Fleet, history: History, peers: Sequence[Peer]) -> None:
        self.fleet = fleet
        self.peers = {peer.device.name: peer for peer in peers}
        self.shelf = Shelf(fleet)
        self.history = history
        # Called between messages; one raises if something that the session needs has died.
        self.watchdogs: list[Callable[[], None]] = []
        self._key = fleet.deploy_key()
        self._mailbox = Mailbox()
        self._routes: dict[Link, _Route] = {}
        self._route_of: dict[str, _Route] = {}
        self._replies: dict[tuple[str, str], Reply | None] = {}
        for peer in peers:
            if last := history.last_report(peer.device):
                peer.take_report(last.report, fleet.trust)

    def add_route(self, broker: Broker, peers: Sequence[Peer]) -> None:
        topics, client = Topics(broker.prefix, self.fleet.id), f"host-{secrets.token_hex(8)}"
        channels = (Channel.DESIRED, *FROM_DEVICE)
        names = [topics.of(peer.device.name, channel) for peer in peers for channel in channels]
        link = Link(broker, client, [*names, topics.echo(client)], self._mailbox)
        route = self._routes[link] = _Route(link, topics, peers)
        self._route_of.update((peer.device.name, route) for peer in peers)

    def start(self) -> None:
        """Wait until every broker has given us what it retains, or has kept failing."""
        routes = self._routes.values()
        self.wait(
            lambda: all(each.caught_up or each.failures >= _FIRST_TRIES for each in routes),
            _CONNECT_SECONDS,
        )
        for route in routes:
            if not route.caught_up:
                self._give_up(route, "it does not pass our messages on. Check its access rules")

    def close(self) -> None:
        for link in self._routes:
            link.close()

    def wait(
        self, until: Callable[[], bool], timeout: float, tick: Callable[[], None] = lambda: None
    ) -> bool:
        """Handle messages until `until` holds; False if `timeout` passes first."""
        deadline, next_tick = time.monotonic() + timeout, 0.0
        while not until():
            now = time.monotonic()
            if now >= deadline:
                return False
            if now >= next_tick:
                next_tick = now + _TICK_SECONDS
                for watchdog in (*self.watchdogs, tick):
                    watchdog()
            self._handle(self._mailbox.get(min(_TICK_SECONDS, deadline - now)))
        return True

    def drain(self) -> None:
        """Take in the last reports."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (event := self._mailbox.get(0.02)) is not None:
            if isinstance(event, Received):
                self._handle(event)

    def greet(self, timeout: float = GREETING_SECONDS) -> None:
        """Give the devices a moment to say that they are online."""
        reachable = [self.peers[name] for name in self._route_of]
        self.wait(lambda: all(peer.online or peer.unreachable for peer in reachable), timeout)

    def assign(self, peer: Peer, entry: Entry) -> VerifiedEntry:
        """Publish an entry above all known ones. It is put back whenever a merge drops it."""
        sequence = next_sequence(time.time_ns() // 1_000_000, peer.entries.get(entry.model))
        entry = replace(entry, sequence=sequence)
        signed = wire.sign(entry, self._key, self.fleet.id, peer.device.name)
        mine = peer.entries[entry.model] = VerifiedEntry(entry, signed)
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
                self._say_hello(peer)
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
        route = self._route_of.get(peer.device.name)
        if route and route.caught_up and now - max(peer.heard_at, peer.greeted_at) > _QUIET_SECONDS:
            self._say_hello(peer)
        quiet = now - peer.heard_at
        return quiet if peer.heard_at and quiet > _QUIET_SECONDS + GREETING_SECONDS else None

    def link_fault(self, peer: Peer) -> str | None:
        route = self._route_of.get(peer.device.name)
        return peer.unreachable or (route.fault if route else None)

    def _handle(self, event: object) -> None:
        if isinstance(event, Received):
            try:
                self._receive(self._routes[event.link], event)
            except TrustError as error:
                log_refusal(error)
        elif isinstance(event, Oversized):
            log_refusal(TrustError(f"{event.size} bytes on {event.topic} is over the limit"))
        elif isinstance(event, Connected):
            route = self._routes[event.link]
            route.fault, route.failures = None, 0
            route.link.publish(route.topics.echo(route.link.client_id), b"echo")
        elif isinstance(event, Disconnected):
            route = self._routes[event.link]
            route.caught_up, route.fault = False, event.reason
            route.failures += 1
            for peer in route.peers:
                peer.retained = peer.published = None
            if event.lasting:
                self._give_up(route, event.reason)

    def _give_up(self, route: _Route, why: str) -> None:
        """One broker's failure ends the session only if there is no other."""
        error = LinkError(f"Cannot use the broker {route.link.broker.url}: {route.fault or why}.")
        route.failures = _FIRST_TRIES
        for peer in route.peers:
            peer.unreachable = str(error)
        if all(each is route or each.is_given_up for each in self._routes.values()):
            raise error

    def _receive(self, route: _Route, message: Received) -> None:
        if message.topic == route.topics.echo(route.link.client_id):
            route.caught_up = True
            for each in route.peers:
                self._merge(each)
                self._say_hello(each)
            return
        name, channel = route.topics.parse(message.topic) or ("", None)
        if (peer := self.peers.get(name)) is None:
            return
        if channel is Channel.WANT:
            want = self._verified(peer, message, Want)
            for piece in self.shelf.pieces(want) if want.version in peer.offered else ():
                route.link.publish(route.topics.of(name, Channel.PIECE), piece.encode())
        elif channel is Channel.DESIRED:
            self._take_desired(peer, message.payload)
        elif channel is Channel.REPORT and message.payload:
            self._take_report(peer, self._verified(peer, message, Report), message.retained)
        elif channel is Channel.PROGRESS:
            activity = self._verified(peer, message, Activity)
            peer.activity = activity if activity.text else None
        elif channel is Channel.REPLY:
            self._take_reply(route, peer, self._verified(peer, message, Reply))

    def _take_desired(self, peer: Peer, payload: bytes) -> None:
        peer.retained = None
        try:
            if payload:
                peer.retained = wire.decode(payload, Desired)
                self.fleet.trust = self.fleet.trust.updated(peer.retained.keys, log_refusal)
                peer.learn(peer.retained.entries, self.fleet.trust)
        except TrustError as error:
            if isinstance(error.__cause__, TooNewError):
                # Merging would erase what a newer host has published.
                raise EdgeError(f"For device '{peer.device.name}', {error}") from error
            log_refusal(error)
        if peer.retained == peer.published:
            peer.published = None
        self._merge(peer)

    def _take_report(self, peer: Peer, report: Report, retained: bool) -> None:
        restarted = peer.hello is None or peer.hello.counter[0] != report.counter[0]
        if restarted and not retained:
            self._say_hello(peer)
        peer.take_report(report, self.fleet.trust)
        self.history.keep_report(peer.device, report, online=peer.online and not retained)

    def _take_reply(self, route: _Route, peer: Peer, reply: Reply) -> None:
        name = peer.device.name
        if reply.id in route.greetings.get(name, ()):
            del route.greetings[name]
            if reply.error is not None:
                peer.unreachable = f"Its agent cannot answer: {reply.error}"
                return
            peer.take_hello(_body(reply, Hello), self.fleet.trust)
            if peer.report is not None:
                self.history.keep_report(peer.device, peer.report, online=True)
        elif (name, reply.id) in self._replies:
            self._replies[name, reply.id] = reply

    def _merge(self, peer: Peer) -> None:
        """MQTT has no compare-and-swap: publish the merge again whenever the broker's is less."""
        route = self._route_of.get(peer.device.name)
        desired = peer.desired(self.fleet.trust)
        if route is None or not route.caught_up or desired in (peer.retained, peer.published):
            return
        topic = route.topics.of(peer.device.name, Channel.DESIRED)
        if route.link.publish(topic, wire.encode(desired), retain=True):
            peer.published = desired

    def _say_hello(self, peer: Peer) -> None:
        request = Request(secrets.token_hex(8), "hello")
        waiting = self._route_of[peer.device.name].greetings.setdefault(peer.device.name, [])
        waiting[:] = [*waiting[-7:], request.id]
        peer.greeted_at = time.monotonic()
        self._send(peer, request)

    def _send(self, peer: Peer, request: Request) -> None:
        name = peer.device.name
        route = self._route_of[name]
        payload = wire.encode(wire.sign(request, self._key, self.fleet.id, name))
        route.link.publish(route.topics.of(name, Channel.REQUEST), payload)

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
