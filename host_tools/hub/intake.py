"""Answers hosts, receives the versions that they hand over, and gives those back on request."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from host_tools.artifacts.version_store import VersionStore
from host_tools.connection.hub.messages import (
    HubAnswer,
    HubRequest,
    HubStatus,
    HubTopics,
    Listing,
    ListingRequest,
)
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.hub.pull import Pull
from host_tools.hub.storage import HubStorage
from sdk.base.text import format_size, one_line
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, TrustError
from sdk.limits import MAX_HANDOVERS, MAX_MESSAGE_BYTES
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.messages import Want
from sdk.protocol.presence import Beacon
from sdk.protocol.wire import Piece
from sdk.version import VERSION

log = logging.getLogger("edgeship")

# A host repeats its offer every few seconds, but on a slow link that waits behind its pieces.
_SILENCE_SECONDS = 20
_STALL_SECONDS = 10


@dataclass
class _Handover:
    pull: Pull
    client: str
    heard_at: float
    moved_at: float


class Intake:
    """Has its own link and runs on its own thread, so that hashing does not hold up devices."""

    def __init__(
        self,
        fleet: Fleet,
        broker: Broker,
        storage: HubStorage,
        on_revocations: Callable[[bytes], None],
    ) -> None:
        self._fleet, self._storage, self._on_revocations = fleet, storage, on_revocations
        self._topics = topics = HubTopics(broker.prefix, fleet.id)
        self._version_store = VersionStore(fleet)
        self._mailbox = Mailbox()
        # By version: two catalogs of one version share files, so they take turns.
        self._handovers: dict[str, _Handover] = {}
        # Each client's catalogs that were found whole, so that a repeated offer reads nothing.
        self._finished: deque[tuple[str, str, Blob]] = deque(maxlen=64)
        self._fault: str | None = None
        names = [topics.status, topics.request, topics.piece, topics.revoked]
        up, down = (
            wire.encode(HubStatus(running, keeps_history=True)) for running in (True, False)
        )
        self._beacon = Beacon(topics.status, up, down)
        client = f"hub-{secrets.token_hex(8)}"
        self._link = Link(broker, client, names, self._mailbox, beacon=self._beacon)

    def step(self, timeout: float) -> None:
        """Handle the next event, and end the handovers whose hosts have gone silent."""
        event = self._mailbox.get(timeout)
        if isinstance(event, Connected):
            self._fault = None
            log.info("The hub is connected to %s.", self._link.settings.broker.url)
        elif isinstance(event, Disconnected) and event.reason != self._fault:
            self._fault = event.reason
            log.warning("The hub is not connected to the broker: %s.", one_line(event.reason))
        elif isinstance(event, Received) and event.payload:
            try:
                self._receive(event)
            except TrustError as error:
                log_refusal(error)
        for handover in list(self._handovers.values()):
            if time.monotonic() - handover.heard_at > _SILENCE_SECONDS:
                self._end(handover.pull.version)

    def close(self) -> None:
        self._link.close()

    def _receive(self, message: Received) -> None:
        if message.topic == self._topics.status:
            # The will of an earlier connection may come long after this one has begun.
            if message.payload == self._beacon.down and not message.retained:
                self._link.publish(self._topics.status, self._beacon.up, retain=True)
        elif message.topic == self._topics.revoked:
            self._on_revocations(message.payload)
        elif message.topic == self._topics.piece:
            piece = Piece.decode(message.payload)
            for handover in list(self._handovers.values()):
                self._take_piece(handover, piece)
        else:
            keys = self._fleet.trust.deploy_keys
            request = wire.verify(message.payload, HubRequest, keys, self._fleet.id)
            if request.want is not None:
                self._give(request.client, request.want)
            elif request.listing is not None:
                self._list(request.client, request.listing)
            elif request.version is None or request.catalog is None:
                self._answer(request.client, self._summary())
            else:
                self._take_offer(request.client, request.version, request.catalog)

    def _give(self, client: str, want: Want) -> None:
        pieces = list(self._version_store.pieces(want))
        for piece in pieces:
            self._link.publish(self._topics.answer_piece(client), piece.encode())
        if not pieces:
            self._answer(client, replace(self._summary(), lacks=want.blob))

    def _list(self, client: str, request: ListingRequest) -> None:
        self._storage.prune(request.prune)
        page, size = [], 0
        for stored in self._storage.listing(request.after):
            page.append(stored)
            if (size := size + len(msgspec.json.encode(stored))) > MAX_MESSAGE_BYTES / 2:
                break
        listing = Listing(request.id, tuple(page), self._storage.spare_bytes())
        self._answer(client, replace(self._summary(), listing=listing))

    def _take_offer(self, client: str, version: str, catalog: Blob) -> None:
        handover = self._handovers.get(version)
        if (client, version, catalog) in self._finished:
            self._answer(client, replace(self._summary(catalog), held=True))
        elif handover is not None and (handover.client, handover.pull.catalog) == (client, catalog):
            now = handover.heard_at = time.monotonic()
            if now - handover.moved_at > _STALL_SECONDS:
                handover.moved_at = now
                handover.pull.ask_again()
            self._advance(handover)
        elif handover is not None or len(self._handovers) >= MAX_HANDOVERS:
            ahead = (handover or next(iter(self._handovers.values()))).pull
            self._answer(client, self._summary(catalog, ahead))
        else:
            self._storage.offered(version)
            try:
                pull = Pull(self._storage, version, catalog)
            except (EdgeError, OSError) as error:
                self._refuse(client, version, catalog, error)
                return
            now = time.monotonic()
            handover = self._handovers[version] = _Handover(pull, client, now, now)
            self._advance(handover)

    def _take_piece(self, handover: _Handover, piece: Piece) -> None:
        pull = handover.pull
        try:
            if pull.take(piece):
                handover.heard_at = handover.moved_at = time.monotonic()
                self._advance(handover)
        except (EdgeError, OSError) as error:
            self._refuse(handover.client, pull.version, pull.catalog, error)

    def _advance(self, handover: _Handover) -> None:
        pull = handover.pull
        self._storage.offered(pull.version)
        if pull.complete:
            self._end(pull.version)
            self._finished.append((handover.client, pull.version, pull.catalog))
            log.info("The hub holds %s (%s).", short(pull.version), format_size(pull.total))
        summary = self._summary(pull.catalog, pull)
        self._answer(handover.client, replace(summary, held=pull.complete, want=pull.next_want()))

    def _refuse(self, client: str, version: str, catalog: Blob, error: Exception) -> None:
        self._end(version)
        log.warning("The hub refuses %s: %s", short(version), one_line(error))
        self._answer(client, replace(self._summary(catalog), refusal=one_line(error)))

    def _end(self, version: str) -> None:
        self._handovers.pop(version, None)
        self._storage.recount(version)

    def _summary(self, catalog: Blob | None = None, pull: Pull | None = None) -> HubAnswer:
        about = catalog.sha256 if catalog else None
        used, limit = self._storage.used, self._storage.limit
        answer = HubAnswer(
            VERSION,
            used,
            limit,
            about,
            gives_pieces=True,
            serves_shadows=True,
            serves_upgrades=True,
            lists_versions=True,
        )
        return replace(answer, done=pull.done, total=pull.total) if pull else answer

    def _answer(self, client: str, answer: HubAnswer) -> None:
        self._link.publish(self._topics.answer(client), wire.encode(answer))
