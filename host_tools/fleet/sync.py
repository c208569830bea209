"""Synchronises the key lists, the roster and the standing orders with the broker.

Each document is a set of signed items, and a merge keeps the highest of each. So reading or
restoring one needs no key. MQTT has no compare-and-swap: whoever finds that the broker's copy lacks
something publishes the merge, and checks again.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar

from host_tools.fleet.home import Fleet, log, log_refusal
from host_tools.fleet.order_store import merge_orders, orders_path, read_orders, verified_order
from host_tools.fleet.roster import RosterRow, open_roster
from sdk.base.formats import is_too_new
from sdk.base.paths import LOCAL_DEVICE
from sdk.bundle.signing import Signed
from sdk.errors import LinkError, TrustError
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.mqtt.settings import LinkSettings
from sdk.protocol import wire
from sdk.protocol.records import DeviceRecord, FleetDocument
from sdk.protocol.topics import ROSTER_SHARDS, Topics

T = TypeVar("T")

_SETTLE_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 60


def sync(fleet: Fleet, tries: int = 3) -> None:
    """Learn what the broker holds, and give it what it lacks. With no broker, do nothing."""
    if fleet.settings.broker is not None:
        with FleetSync(fleet, wait=False) as fleet_sync:
            fleet_sync.settle(tries)


def share(fleet: Fleet) -> str | None:
    """Publish a change that is already saved. Return why that failed, or None."""
    try:
        sync(fleet)
    except LinkError as error:
        return f"{error} The next command here that reaches it publishes the change."
    return None


class FleetSync(ExitStack):
    """Runs on its caller's thread, inside `poll`."""

    def __init__(self, fleet: Fleet, *, wait: bool = True) -> None:
        super().__init__()
        self._fleet, self._wait = fleet, wait
        self._broker = fleet.settings.broker
        self._topics = Topics(self._broker.prefix if self._broker else "", fleet.id)
        self._shards = {self._topics.roster(shard): shard for shard in range(ROSTER_SHARDS)}
        self._documents = [self._topics.keys, self._topics.standing, *self._shards]
        self._mailbox = Mailbox()
        self._link_of: dict[str, Link] = {}
        self._retained: dict[str, bytes] = {}
        # Topics whose retained copy we have yet to merge, and to compare with ours.
        self._unread: set[str] = set()
        self._unchecked: set[str] = set()
        # Topics that we must not publish to, because that would erase what a newer edgeship wrote.
        self._too_new: set[str] = set()
        # For each topic, when we last restored it and how long to leave it then.
        self._pauses: dict[str, tuple[float, float]] = {}
        # The links that are down, or whose marker has not come back. Once it has, everything that
        # the broker retained has arrived.
        self._awaited: dict[LinkSettings, bytes | None] = {}
        self._has_learnt = False
        self._fault: Disconnected | None = None
        self._failures: Counter[LinkSettings] = Counter()
        self._revision, self._key_lists = 0, fleet.trust.chain
        self._stamps: tuple[object, ...] = ()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._roster = stack.enter_context(open_roster(self._fleet))
            self._revision, _ = self._roster.changed_since(0)
            if self._broker is not None:
                each = (self._broker.max_subscriptions or len(self._documents) + 1) - 1
                for first in range(0, len(self._documents), each):
                    client = f"host-{secrets.token_hex(8)}"
                    topics = self._documents[first : first + each]
                    link = Link(
                        self._broker, client, [*topics, self._topics.echo(client)], self._mailbox
                    )
                    stack.callback(link.close)
                    self._link_of.update(dict.fromkeys(topics, link))
                    self._awaited[link.settings] = None
                if self._wait:
                    self.settle()
            self.push(stack.pop_all())
        return self

    @property
    def in_step(self) -> bool:
        """Whether the broker is connected, and neither it nor this home lacks anything."""
        return not (self._awaited or self._unread or self._unchecked)

    def poll(self, timeout: float = 0) -> bool:
        """Handle pending messages, and return whether the keys or the roster have changed."""
        for _ in range(2 * len(self._documents)):
            if (event := self._mailbox.get(timeout)) is None:
                break
            self._handle(event)
            timeout = 0
        caught_up = bool(self._link_of) and not self._awaited
        if caught_up:
            self._learn()
        changed = self._notice_changes()
        self._has_learnt |= caught_up and not self._unread
        if caught_up and not self._unread and not self._fleet.dry_run:
            self._restore()
        return changed

    def settle(self, tries: int = 3) -> None:
        """Wait until neither side lacks anything, or with a watch key until this side does not."""
        assert self._broker is not None
        deadline, heard = time.monotonic() + _SETTLE_SECONDS, 0
        while not self._is_settled():
            why = None
            if self._fault and (
                self._fault.lasting or self._failures[self._fault.settings] >= tries
            ):
                why = self._fault.reason
            elif time.monotonic() > deadline:
                why = "it does not pass our messages on. Check its access rules"
            if why is not None:
                hint = "" if self._fleet.is_owner else " This key may also have been revoked."
                raise LinkError(f"Cannot use the broker {self._broker.url}: {why}.{hint}")
            self.poll(0.05)
            if len(self._retained) > heard:  # A large fleet on a slow link is no failure.
                deadline, heard = time.monotonic() + _SETTLE_SECONDS, len(self._retained)

    def _is_settled(self) -> bool:
        restores = (self._fleet.is_owner or self._fleet.can_sign) and not self._fleet.dry_run
        return self.in_step if restores else self._has_learnt

    def _handle(self, event: object) -> None:
        if isinstance(event, Received):
            if event.topic in self._link_of:
                if event.topic in self._unread:  # Merge the previous copy before it is overwritten.
                    self._learn()
                self._retained[event.topic] = event.payload
                self._unread.add(event.topic)
            elif event.payload == self._awaited.get(event.settings):
                del self._awaited[event.settings]
        elif isinstance(event, Connected):
            self._unchecked.update(self._link_of.keys() & event.settings.topics)
            self._send_marker(self._link_of[event.settings.topics[0]])
        elif isinstance(event, Disconnected):
            self._fault, self._awaited[event.settings] = event, None
            self._failures[event.settings] += 1
            for topic in event.settings.topics:
                self._retained.pop(topic, None)
                self._pauses.pop(topic, None)

    def _send_marker(self, link: Link) -> None:
        marker = self._awaited[link.settings] = secrets.token_bytes(8)
        link.publish(self._topics.echo(link.settings.client_id), marker)

    def _learn(self) -> None:
        unread, self._unread = self._unread, set()
        self._unchecked |= unread
        self._too_new -= unread
        fleet, topics = self._fleet, self._topics
        if topics.keys in unread:
            fleet.learn_keys(self._new_items(topics.keys, lambda signed: signed))
        if topics.standing in unread:
            orders = self._new_items(topics.standing, lambda it: verified_order(it, fleet.trust))
            merge_orders(fleet, orders)
        shards = sorted(unread & self._shards.keys())
        if rows := [row for topic in shards for row in self._new_items(topic, self._verified_row)]:
            self._roster.merge(rows)

    def _verified_row(self, signed: Signed) -> RosterRow:
        name = wire.decode(signed.payload.encode(), DeviceRecord).name
        if name == LOCAL_DEVICE:
            raise TrustError("the roster cannot name the local device")
        trust = self._fleet.trust
        return RosterRow(wire.verify(signed, DeviceRecord, trust.roots, trust.fleet, name), signed)

    def _new_items(self, topic: str, verify: Callable[[Signed], T]) -> list[T]:
        ours, verified = set(self._ours(topic)), []
        for signed in self._theirs(topic):
            try:
                if signed not in ours and not self._fleet.trust.has_revoked(signed.key):
                    verified.append(verify(signed))
            except TrustError as error:
                self._refuse(topic, error)
        return verified

    def _theirs(self, topic: str) -> tuple[Signed, ...]:
        payload = self._retained.get(topic)
        try:
            return wire.decode(payload, FleetDocument).items if payload else ()
        except TrustError as error:
            self._retained[topic] = b""
            self._refuse(topic, error)
            return ()

    def _ours(self, topic: str) -> tuple[Signed, ...]:
        if topic == self._topics.keys:
            return self._fleet.trust.chain
        if topic == self._topics.standing:
            return tuple(order.given.signed for order in read_orders(self._fleet))
        return self._roster.shard(self._shards[topic])

    def _refuse(self, topic: str, error: TrustError) -> None:
        if is_too_new(error):
            self._too_new.add(topic)
        log_refusal(error)

    def _notice_changes(self) -> bool:
        files = (self._fleet.folder / "fleet.json", orders_path(self._fleet))
        stamps = tuple(map(_stamp, files))
        if stamps != self._stamps:
            self._stamps = stamps
            self._fleet.reload()
            self._unchecked.add(self._topics.standing)
        rekeyed = self._key_lists != self._fleet.trust.chain
        if rekeyed:  # Items that were refused may be valid now.
            self._key_lists = self._fleet.trust.chain
            self._unread.update(self._retained)
            self._unchecked.update(self._documents)
        self._revision, shards = self._roster.changed_since(self._revision)
        self._unchecked.update(map(self._topics.roster, shards))
        return rekeyed or bool(shards)

    def _restore(self) -> None:
        used = set()
        # The key lists go first: readers need them for the rest.
        for topic in sorted(self._unchecked, key=lambda each: (each != self._topics.keys, each)):
            ours = self._ours(topic)
            if topic in self._too_new or set(ours) <= set(self._theirs(topic)):
                self._unchecked.remove(topic)
            elif self._may_restore(topic):
                try:
                    self._link_of[topic].publish(
                        topic, wire.encode(FleetDocument(ours)), retain=True
                    )
                    used.add(self._link_of[topic])
                except LinkError as error:
                    log.error("Other hosts miss some devices. %s Give devices fewer tags.", error)
                    self._unchecked.remove(topic)
        for link in used:
            self._send_marker(link)

    def _may_restore(self, topic: str) -> bool:
        """Whether to republish now. Backoff keeps hosts that disagree from flooding the broker."""
        now = time.monotonic()
        last, pause = self._pauses.get(topic, (now, 0.0))
        if now < last + pause:
            return False
        longer = min(2 * pause + 0.01, _LONGEST_PAUSE_SECONDS)
        self._pauses[topic] = (now, longer if now < last + 2 * pause + 1 else 0.0)
        return True


def refresh(fleet: Fleet) -> bool:
    """Sync before a command reads the roster, and return whether that worked.

    The owner wrote the roster and can go on without the broker. For anyone else, a failure raises.
    """
    try:
        sync(fleet, tries=1 if fleet.is_owner else 3)
    except LinkError as error:
        if not fleet.is_owner:
            raise
        log.warning("Using this computer's own records of the fleet. %s", error)
        return False
    fleet.refuse_if_revoked()
    return True


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None
