"""A host's conversation with devices: merges desired state, serves pieces, collects reports."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from host_tools.connection.peer import Peer
from host_tools.connection.peer_group import PeerGroup
from host_tools.connection.saved_entries import recall, remember
from host_tools.connection.session_loop import SessionLoop
from host_tools.fleet.history import History
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.fleet.order_store import ordered_models
from sdk.base.formats import is_too_new
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError, LinkError, TrustError
from sdk.mqtt.events import Received
from sdk.protocol import wire
from sdk.protocol.entries import VerifiedEntry, sign_entry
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
_QUIET_SECONDS = 20


class Session(SessionLoop):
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
        self._keyless = keyless or read_only
        super().__init__(fleet, patient=self._keyless)
        self.history = history
        # By device and model: the last entry that this session gave.
        self.assigned: dict[tuple[str, str], VerifiedEntry] = {}
        self._read_only = read_only
        self._replies: dict[tuple[str, str], Reply | None] = {}
        self._unsaved: list[Callable[[], None]] = []
        # The devices whose desired state the link was too far behind to take.
        self._unsent: list[str] = []
        # The devices whose entries may have changed since the home last got them.
        self._touched: dict[str, Peer] = {}
        # The models that standing orders give. A long session renews them.
        self.ordered = ordered_models(fleet)
        self._key_lists = fleet.trust.chain
        self._own_key = None if self._keyless else fleet.deploy_key()  # Say now if it is missing.
        for peer in peers:
            self._admit(peer)

    def close(self) -> None:
        super().close()
        self._save()

    def greet(self, timeout: float = GREETING_SECONDS) -> None:
        """Give the devices a moment to say that they are online, and more while they still do."""

        def awaited() -> int:
            peers = (self.peers[name] for name in self._group_of)
            return sum(not (p.online or p.unreachable or p.present is False) for p in peers)

        if not self._keyless:
            self.wait_while_it_shrinks(awaited, timeout)

    def refresh(self, peer: Peer) -> None:
        """Say hello. Its answer brings `peer.hello` up to the moment. Needs the deploy key."""
        if (group := self._group_of.get(peer.device.name)) is None:
            return
        request = Request(secrets.token_hex(8), "hello")
        waiting = group.greetings.setdefault(peer.device.name, [])
        waiting[:] = [*waiting[-7:], request.id]
        peer.greeted_at = time.monotonic()
        self._send(peer, request)

    def assign(self, peer: Peer, entry: Entry) -> VerifiedEntry:
        """Publish an entry above all known ones. It is put back whenever a merge drops it."""
        highest, now_ms = peer.latest(entry.model), time.time_ns() // 1_000_000
        mine = sign_entry(entry, highest, now_ms, self.fleet.trust, self._key, peer.device.name)
        peer.entries[entry.model] = self.assigned[peer.device.name, entry.model] = mine
        peer.offered.update(filter(None, [entry.version]))
        self._merge(peer)
        return mine

    def ask(
        self, peer: Peer, action: str, kind: type[T], timeout: float = 30, **arguments: Any
    ) -> T:
        """The question is repeated while no answer comes, so `action` must bear that."""
        name = peer.device.name
        if peer.present and not peer.unreachable:  # On a poor link, the greeting was too short.
            self.wait(lambda: peer.hello is not None, timeout)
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
        group = self._group_of.get(peer.device.name)
        if group and group.caught_up and now - max(peer.heard_at, peer.greeted_at) > _QUIET_SECONDS:
            self._greet(peer)
        quiet = now - peer.heard_at
        return quiet if peer.heard_at and quiet > _QUIET_SECONDS + GREETING_SECONDS else None

    @property
    def _key(self) -> SigningKey:
        """Asking the home again fails with the reason, if ours was revoked or replaced."""
        if self._own_key is None or self._own_key.public not in self.fleet.trust.deploy_keys:
            self._own_key = self.fleet.deploy_key()
        return self._own_key

    def _admit(self, peer: Peer) -> None:
        self.peers[peer.device.name] = peer
        peer.ungreeted = self._keyless
        recall(peer, self.fleet, self.history)

    def _begin_with(self, peer: Peer) -> None:
        self._merge(peer)
        self._greet(peer)

    def _receive(
        self, group: PeerGroup, peer: Peer, channel: Channel | None, message: Received
    ) -> None:
        if channel is Channel.WANT:
            want = self._verified(peer, message, Want)
            if want.version in peer.offered:
                group.owe(peer.device.name, want)
        elif channel is Channel.DESIRED:
            self._take_desired(peer, message.payload)
        elif channel is Channel.REPORT:
            peer.retained_report = message.payload or None
            if message.payload:
                report = self._verified(peer, message, Report)
                self._take_report(group, peer, report, message.retained)
        elif channel is Channel.PROGRESS:
            activity = self._verified(peer, message, Activity)
            peer.activity = activity if activity.text else None
        elif channel is Channel.REPLY:
            self._take_reply(group, peer, self._verified(peer, message, Reply))
        elif channel is Channel.PRESENCE and message.payload:
            self._take_presence(group, peer, self._verified(peer, message, Presence).online)

    def _take_desired(self, peer: Peer, payload: bytes) -> None:
        peer.retained, refusals = None, list[TrustError]()
        try:
            if payload:
                peer.retained = wire.decode(payload, Desired)
                self.fleet.learn_keys(peer.retained.keys)
                peer.learn(peer.retained.entries, self.fleet.trust, refusals.append)
        except TrustError as error:
            refusals.append(error)
        too_new = [each for each in refusals if is_too_new(each)]
        peer.too_new = bool(too_new)
        if too_new and not self._keyless:
            raise EdgeError(f"For device '{peer.device.name}', {too_new[0]}") from too_new[0]
        for refusal in refusals:
            log_refusal(refusal)
        if peer.retained == peer.published:
            peer.published = None
        self._merge(peer)

    def _take_presence(self, group: PeerGroup, peer: Peer, present: bool) -> None:
        if peer.report is not None and (present or peer.present):
            self._keep_report(peer, peer.report, online=True)
        peer.present = present
        if not present:
            peer.activity = None
        elif group.caught_up:
            self._greet(peer)

    def _take_report(self, group: PeerGroup, peer: Peer, report: Report, retained: bool) -> None:
        self.fleet.learn_keys(report.keys)
        restarted = peer.hello is None or peer.hello.counter[0] != report.counter[0]
        greeted = peer.present and group.greetings.get(peer.device.name)
        if restarted and not retained and not greeted and not self._keyless:
            self.refresh(peer)
        peer.take_report(report, self.fleet.trust)
        self._keep_report(peer, report, online=peer.online and not retained)
        self._merge(peer)

    def _take_reply(self, group: PeerGroup, peer: Peer, reply: Reply) -> None:
        name = peer.device.name
        if reply.id in group.greetings.get(name, ()):
            del group.greetings[name]
            if reply.error is not None:
                peer.unreachable = f"Its agent cannot answer: {reply.error}"
                return
            self._take_hello(group, peer, _body(reply, Hello))
        elif (name, reply.id) in self._replies:
            self._replies[name, reply.id] = reply
        elif self._keyless:
            with suppress(msgspec.ValidationError):  # It answers another host, perhaps its hello.
                self._take_hello(group, peer, msgspec.convert(reply.body, Hello))

    def _take_hello(self, group: PeerGroup, peer: Peer, hello: Hello) -> None:
        peer.take_hello(hello, self.fleet.trust)
        peer.hello_at = time.monotonic()
        if peer.report is not None:
            self._keep_report(peer, peer.report, online=True)
        if peer.report is None or peer.report.counter < hello.counter:  # The broker dropped it.
            group.link.reread(group.topics.of(peer.device.name, Channel.REPORT))
        self._unsaved.append(partial(self.history.keep_figures, peer.device, hello.figures))

    def _keep_report(self, peer: Peer, report: Report, *, online: bool) -> None:
        self._unsaved.append(partial(self.history.keep_report, peer.device, report, online=online))

    def _end_batch(self) -> None:
        if self._key_lists != self.fleet.trust.chain:
            self._key_lists = self.fleet.trust.chain
            if not self._keyless:
                _ = self._key  # Say now if the new lists have taken it away.
            for each in self.peers.values():
                self._merge(each)
            self._changed(*self.peers.values())
        self._save()
        while self._unsent:
            if peer := self.peers.get(name := self._unsent.pop()):
                self._merge(peer)
            if self._unsent[-1:] == [name]:
                break

    def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        touched, self._touched = self._touched, {}
        changed = [peer for peer in touched.values() if peer.unspent() != peer.stored]
        if unsaved or changed:
            with self.history.batch():
                for save in unsaved:
                    save()
                for peer in changed:
                    remember(peer, self.fleet.trust, self.history)

    def _merge(self, peer: Peer) -> None:
        """MQTT has no compare-and-swap: publish the merge again whenever the broker's is less."""
        peer.follow(self.fleet.trust)
        self._touched[peer.device.name] = peer
        if self._read_only or peer.too_new or not self.is_caught_up(peer):
            return
        desired = peer.desired(self.fleet.trust, self.ordered)
        if _covers(peer.retained, desired) or _covers(peer.published, desired):
            return
        if self.publish(peer, Channel.DESIRED, wire.encode(desired), retain=True):
            peer.published = desired
        elif peer.device.name not in self._unsent:
            self._unsent.append(peer.device.name)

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


def _covers(document: Desired | None, ours: Desired) -> bool:
    """One that has more is left alone, or two hosts would undo each other's without end."""
    return (
        document is not None
        and document.keys == ours.keys
        and set(document.entries).issuperset(ours.entries)
    )


def _body(reply: Reply, kind: type[T]) -> T:
    try:
        return msgspec.convert(reply.body, kind)
    except msgspec.ValidationError as cause:
        raise TrustError(f"a reply is malformed: {cause}") from cause
