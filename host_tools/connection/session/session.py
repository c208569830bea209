"""A host's conversation with devices: sends entries and requests, and takes what they send."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from host_tools.base.times import now_ms
from host_tools.connection.session.desired_state import DesiredState
from host_tools.connection.session.loop import SessionLoop
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.peer_group import PeerGroup
from host_tools.connection.session.recorder import Recorder
from host_tools.connection.session.saved_entries import recall, remember
from host_tools.fleet.history import History
from host_tools.fleet.home import Fleet
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError, LinkError, TrustError
from sdk.mqtt.events import Received
from sdk.protocol.channels import Channel
from sdk.protocol.entries import VerifiedEntry, merged, sign_entry
from sdk.protocol.messages import (
    Activity,
    Entry,
    Hello,
    HelloRequest,
    Message,
    Presence,
    Reply,
    Report,
    Request,
    Want,
)
from sdk.protocol.requests import Query
from sdk.protocol.sealing import unseal

T = TypeVar("T")

GREETING_SECONDS = 5
_QUIET_SECONDS = 20


class _Origin(NamedTuple):
    """Where a device's message came from."""

    peer: Peer
    group: PeerGroup
    # True for a retained message, which does not show that the device is online.
    retained: bool


class Session(SessionLoop):
    """Runs on its caller's thread: messages are handled only inside `wait`.

    A `keyless` session sends no hellos, and survives every fault of a broker. A `read_only` session
    is keyless, and also does not repair what the broker retains.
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
        self._keyless = keyless or read_only
        super().__init__(fleet, patient=self._keyless)
        self.history = history
        # By device and model: the last entry that this session gave.
        self.assigned: dict[tuple[str, str], VerifiedEntry] = {}
        self.desired = DesiredState(self, read_only=read_only)
        self._replies: dict[tuple[str, str], Reply | None] = {}
        self._unsaved: list[Callable[[], None]] = []
        self._recorder = Recorder(fleet, history.events, lambda save: self._unsaved.append(save))
        self._handlers: dict[Channel, Callable[[Any, _Origin], None]] = {
            Channel.REPORT: self._on_report,
            Channel.PROGRESS: self._on_activity,
            Channel.WANT: self._on_want,
            Channel.REPLY: self._on_reply,
            Channel.PRESENCE: self._on_presence,
        }
        self._key_lists = fleet.trust.chain
        # Fail early if it is missing.
        self._own_key = None if self._keyless else fleet.deploy_key()
        for peer in peers:
            self._add_peer(peer)

    def close(self) -> None:
        super().close()
        self._save()

    def greet(self, timeout: float = GREETING_SECONDS) -> None:
        """Wait for the devices to answer their hellos, for as long as answers keep coming."""

        def awaited() -> int:
            peers = (self.peers[name] for name in self._group_of)
            return sum(not (p.online or p.unreachable or p.present is False) for p in peers)

        if not self._keyless:
            self.wait_while_it_shrinks(awaited, timeout)

    def refresh(self, peer: Peer) -> None:
        """Send a hello, whose answer updates `peer.hello`. This needs the deploy key."""
        if (group := self._group_of.get(peer.device.name)) is None:
            return
        request = Request.of(HelloRequest(), secrets.token_hex(8))
        waiting = group.greetings.setdefault(peer.device.name, [])
        waiting[:] = [*waiting[-7:], request.id]
        peer.greeted_at = time.monotonic()
        self._send(peer, Channel.REQUEST, request)

    def assign(self, peer: Peer, entry: Entry) -> VerifiedEntry:
        """Publish an entry that outranks all known ones, and again whenever the broker drops it."""
        highest, now = peer.latest(entry.model), now_ms()
        entry = self._recorder.described(peer, entry, self.version_store)
        assigned = sign_entry(entry, highest, now, self.fleet.trust, self._key, peer.device.name)
        peer.entries[entry.model] = self.assigned[peer.device.name, entry.model] = assigned
        peer.entries = merged(peer.entries, ())  # A shadow may have ended.
        peer.offered.update(filter(None, [entry.version]))
        self._recorder.take_entries(peer)
        self.desired.merge(peer)
        return assigned

    def ask(self, peer: Peer, query: Query[T], timeout: float = 30) -> T:
        """Return the device's answer. The query is repeated while none comes."""
        name = peer.device.name
        if peer.present and not peer.unreachable:  # On a poor link, the hello may be late.
            self.wait(lambda: peer.hello is not None, timeout)
        if peer.hello is None:
            why = peer.unreachable or "Check its power and its link."
            raise LinkError(f"Device '{name}' does not answer. {why}")
        asked: list[tuple[str, str]] = []

        def answer() -> Reply | None:
            return next(filter(None, map(self._replies.get, asked)), None)

        def is_settled(request: Request) -> bool:
            """A request from an earlier session gets no answer, so it is repeated at once."""
            is_stale = peer.hello is not None and peer.hello.session != request.session
            return is_stale or answer() is not None

        deadline, retry_seconds = time.monotonic() + timeout, float(GREETING_SECONDS)
        while answer() is None and (left := deadline - time.monotonic()) > 0:
            if asked:  # The request was lost with a link, or the agent has a new session.
                self.refresh(peer)
            request = Request.of(query, secrets.token_hex(8), peer.hello.session)
            asked.append((name, request.id))
            self._replies[asked[-1]] = None
            self._send(peer, Channel.REQUEST, request)
            self.wait(partial(is_settled, request), min(left, retry_seconds))
            retry_seconds *= 1.5
        reply = answer()
        for key in asked:
            del self._replies[key]
        if reply is None:
            raise LinkError(f"Device '{name}' gave no answer within {timeout:g} s. Try again.")
        if reply.error is not None:
            raise EdgeError(f"Device '{name}' answered: {reply.error}")
        if query.is_sealed:
            reply = _unsealed(reply, self._key)
        return _body(reply, query.answer_type())

    def silence(self, peer: Peer) -> float | None:
        """Return how many seconds a device has been silent, once it has also missed a hello.

        This sends that hello when the device has been quiet for a while.
        """
        now = time.monotonic()
        group = self._group_of.get(peer.device.name)
        if group and group.caught_up and now - max(peer.heard_at, peer.greeted_at) > _QUIET_SECONDS:
            self._greet(peer)
        quiet = now - peer.heard_at
        return quiet if peer.heard_at and quiet > _QUIET_SECONDS + GREETING_SECONDS else None

    @property
    def _key(self) -> SigningKey:
        """The deploy key. If it was revoked or replaced, reloading it raises with the reason."""
        if self._own_key is None or self._own_key.public not in self.fleet.trust.deploy_keys:
            self._own_key = self.fleet.deploy_key()
        return self._own_key

    def _add_peer(self, peer: Peer) -> None:
        self.peers[peer.device.name] = peer
        peer.ungreeted = self._keyless
        recall(peer, self.fleet, self.history)

    def _on_caught_up(self, peer: Peer) -> None:
        self.desired.merge(peer)
        self._greet(peer)

    def _receive(self, group: PeerGroup, peer: Peer, channel: Channel, received: Received) -> None:
        payload, device = received.payload, peer.device
        if channel is Channel.DESIRED:  # Hosts write it, and repair it if it is unreadable.
            self.desired.take(peer, payload, must_read=not self._keyless)
            self._recorder.take_entries(peer, are_new=not received.retained)
        elif channel is Channel.REPORT:
            peer.retained_report = payload or None
        if channel in self._handlers and not channel.is_cleared_by(payload):
            message = channel.decode(payload, self.fleet.trust, device.name, device.key)
            if not received.retained:
                peer.heard_at = time.monotonic()
            self._handlers[channel](message, _Origin(peer, group, received.retained))

    def _on_want(self, want: Want, origin: _Origin) -> None:
        if want.version in origin.peer.offered:
            origin.group.queue_pieces(origin.peer.device.name, want)

    def _on_activity(self, activity: Activity, origin: _Origin) -> None:
        origin.peer.activity = activity if activity.text else None

    def _on_presence(self, presence: Presence, origin: _Origin) -> None:
        peer, present = origin.peer, presence.online
        if peer.report is not None and (present or peer.present):
            self._keep_report(peer, peer.report, online=True)
        peer.present = present
        if not present:
            peer.activity = None
        elif origin.group.caught_up:
            self._on_caught_up(peer)

    def _on_report(self, report: Report, origin: _Origin) -> None:
        peer, group, retained = origin
        self.fleet.learn_keys(report.keys)
        restarted = peer.hello is None or peer.hello.counter[0] != report.counter[0]
        greeted = peer.present and group.greetings.get(peer.device.name)
        if restarted and not retained and not greeted and not self._keyless:
            self.refresh(peer)
        is_new = not retained and report != peer.report
        peer.take_report(report, self.fleet.trust)
        self._recorder.take_report(peer, is_new=is_new)
        self._keep_report(peer, report, online=peer.online and not retained)
        self.desired.merge(peer)

    def _on_reply(self, reply: Reply, origin: _Origin) -> None:
        peer, group, _ = origin
        name = peer.device.name
        if reply.id in group.greetings.get(name, ()):
            del group.greetings[name]
            if reply.error is not None:
                peer.unreachable = f"Its agent cannot answer: {reply.error}"
                return
            self._take_hello(group, peer, _body(reply, Hello))
            self._recorder.take_hello(peer)
        elif (name, reply.id) in self._replies:
            self._replies[name, reply.id] = reply
        elif self._keyless:
            # The reply is to another host, perhaps to its hello.
            with suppress(msgspec.ValidationError):
                before = peer.report
                self._take_hello(group, peer, msgspec.convert(reply.body, Hello))
                if peer.report is not before:
                    self._recorder.take_confirmed_report(peer)

    def _take_hello(self, group: PeerGroup, peer: Peer, hello: Hello) -> None:
        peer.take_hello(hello, self.fleet.trust)
        peer.hello_at = time.monotonic()
        if peer.report is not None:
            self._keep_report(peer, peer.report, online=True)
        if peer.report is None or peer.report.counter < hello.counter:  # The broker dropped it.
            group.link.reread(group.topics.of(peer.device.name, Channel.REPORT))
        self._unsaved.append(partial(self.history.keep_metrics, peer.device, hello.figures))

    def _keep_report(self, peer: Peer, report: Report, *, online: bool) -> None:
        self._unsaved.append(partial(self.history.keep_report, peer.device, report, online=online))

    def _end_batch(self) -> None:
        if self._key_lists != self.fleet.trust.chain:
            self._key_lists = self.fleet.trust.chain
            if not self._keyless:
                _ = self._key  # Fail early if the new lists revoke our key.
            for each in self.peers.values():
                self.desired.merge(each)
            self._changed(*self.peers.values())
        self._save()
        self.desired.send_unsent()

    def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        changed = self.desired.take_changed()
        if unsaved or changed:
            with self.history.batch():
                for save in unsaved:
                    save()
                for peer in changed:
                    remember(peer, self.fleet.trust, self.history)

    def _greet(self, peer: Peer) -> None:
        if not self._keyless and peer.present is not False:
            self.refresh(peer)

    def _send(self, peer: Peer, channel: Channel, message: Message) -> None:
        payload = channel.encode(message, self._key, self.fleet.id, peer.device.name)
        self.publish(peer, channel, payload)


def _unsealed(reply: Reply, key: SigningKey) -> Reply:
    try:
        return Reply(reply.id, msgspec.msgpack.decode(unseal(_body(reply, bytes), key.reveal())))
    except (msgspec.DecodeError, RecursionError) as cause:
        raise TrustError(f"a reply is malformed: {cause}") from cause


def _body(reply: Reply, kind: type[T]) -> T:
    try:
        return msgspec.convert(reply.body, kind)
    except msgspec.ValidationError as cause:
        raise TrustError(f"a reply is malformed: {cause}") from cause
