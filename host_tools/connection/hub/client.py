"""A host's side of the hub: learns whether one is alive, hands it versions, and fetches them."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from host_tools.artifacts.retention import Stored
from host_tools.artifacts.version_store import VersionStore
from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.hub.history_client import handing_over_history
from host_tools.connection.hub.messages import (
    HubAnswer,
    HubRequest,
    HubStatus,
    HubTopics,
    Listing,
    ListingRequest,
)
from host_tools.fleet.home import Fleet, log_refusal
from sdk.base.progress import Progress
from sdk.base.text import format_size, one_line
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, LinkError, TrustError
from sdk.limits import PIECES_IN_FLIGHT
from sdk.mqtt.events import Received
from sdk.protocol import wire
from sdk.protocol.messages import Want
from sdk.protocol.wire import Piece
from sdk.transfer.download import Download
from sdk.transfer.partial import verify_file

log = logging.getLogger("edgeship")

_ASK_SECONDS = 2
_FIRST_ANSWER_SECONDS = 10
_SILENCE_SECONDS = 15
# Long enough for the hub or the broker to be restarted.
_STALL_SECONDS = 120
_ASK_AGAIN_SECONDS = 5
_LISTING_TRIES = 6
_PRUNED_AT_ONCE = 500


class HubClient:
    """Polls the hub from a thread every few seconds, and sends the pieces that it asks for."""

    def __init__(self, fleet: Fleet, link: BlockingLink, topics: HubTopics) -> None:
        self._fleet, self._link, self._topics = fleet, link, topics
        self._key = fleet.deploy_key()
        self._version_store = VersionStore(fleet)
        self._request = HubRequest(link.client)
        self._ask_at = 0.0
        self._heard_at: float | None = None
        self._changed = threading.Condition()
        self._closing = threading.Event()
        # The last answer, and the last that concerns the catalog on offer.
        self.answer: HubAnswer | None = None
        self._offer_answer: HubAnswer | None = None
        # For `download`: the pieces that have come, and the last blob that the hub did not have.
        self._pieces: deque[Piece] = deque(maxlen=2 * PIECES_IN_FLIGHT)
        self._lacked: str | None = None
        self._listing: Listing | None = None
        self._thread = threading.Thread(target=self._poll, name="hub", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._heard_at is not None and time.monotonic() - self._heard_at < _SILENCE_SECONDS

    def wait_until_alive(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.alive, seconds)

    def hand_over(self, version: str, catalog: Blob, progress: Progress) -> None:
        """Send the hub a catalog and all its files, and return once they are on its disk."""
        try:
            self._offer(version, catalog, progress)
        finally:
            with self._changed:
                self._request = HubRequest(self._link.client)

    def download(self, version: str, blob: Blob, path: Path) -> None:
        """Fetch a catalog of `version`, or a blob that one names, and verify it."""
        if not (self.answer and self.answer.gives_pieces):
            raise LinkError("The hub is too old to give a version back. Upgrade its edgeship.")
        download, moved_at = Download(blob, None), time.monotonic()
        with path.open("wb") as file:
            while not download.complete:
                if wanted := download.next_request(PIECES_IN_FLIGHT):
                    want = Want(version, blob.sha256, wanted.start, len(wanted))
                    self._send(HubRequest(self._link.client, want=want))
                if (piece := self._next_piece(version, blob)) is None:
                    download.ask_again()
                elif piece.blob == blob.sha256:
                    file.writelines(download.accept(piece.number, piece.data))
                    moved_at = time.monotonic()
                if time.monotonic() - moved_at > _STALL_SECONDS:
                    raise LinkError(f"The hub has stopped sending {short(version)}. See its log.")
        verify_file(path, blob)

    def versions(self) -> tuple[list[Stored], int]:
        """Return the hub's versions, and the bytes of those that nothing needs."""
        found = list[Stored]()
        while (page := self._list(after=found[-1].version if found else "")).versions:
            if found and page.versions[-1].version <= found[-1].version:
                raise LinkError("The hub lists its versions out of order. See its log.")
            found += page.versions
        return found, page.spare_bytes

    def prune(self, versions: Sequence[str]) -> None:
        """Have the hub drop these versions, except any that it finds to be needed."""
        for first in range(0, len(versions), _PRUNED_AT_ONCE):
            self._list(prune=tuple(versions[first : first + _PRUNED_AT_ONCE]))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _list(self, after: str = "", prune: tuple[str, ...] = ()) -> Listing:
        if not (self.answer and self.answer.lists_versions):
            raise LinkError("The hub is too old to list its versions. Upgrade its edgeship.")
        request = ListingRequest(secrets.token_hex(8), after, prune)

        def answer() -> Listing | None:
            return self._listing if self._listing and self._listing.id == request.id else None

        for _ in range(_LISTING_TRIES):
            self._send(HubRequest(self._link.client, listing=request))
            with self._changed:
                if listing := self._changed.wait_for(answer, _ASK_AGAIN_SECONDS):
                    return listing
        raise LinkError("The hub does not list its versions. See its log.")

    def _next_piece(self, version: str, blob: Blob) -> Piece | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._pieces or self._lacked == blob.sha256, _ASK_AGAIN_SECONDS
            )
            if self._lacked == blob.sha256:
                raise LinkError(f"The hub does not have {short(version)}.")
            return self._pieces.popleft() if self._pieces else None

    def _offer(self, version: str, catalog: Blob, progress: Progress) -> None:
        with self._changed:
            self._request, self._offer_answer = (
                HubRequest(self._link.client, version, catalog),
                None,
            )
        self._ask()
        done, moved_at = 0, time.monotonic()
        while time.monotonic() - moved_at < _STALL_SECONDS:
            with self._changed:
                if not (self._offer_answer and self._offer_answer.held):
                    self._changed.wait(0.2)
                answer = self._offer_answer
            if answer is None:
                continue
            if answer.held:
                return
            if answer.refusal:
                raise EdgeError(f"The hub refuses {short(version)}: {one_line(answer.refusal)}")
            if answer.done != done:
                done, moved_at = answer.done, time.monotonic()
                sizes = f"{format_size(done)} of {format_size(answer.total)}"
                progress(f"handing the files to the hub: {sizes}")
        raise LinkError(
            f"The hub has taken no more of {short(version)} for {_STALL_SECONDS} s. See its log, "
            "then repeat this command: it carries on from where it stopped."
        )

    def _poll(self) -> None:
        while not self._closing.is_set():
            if time.monotonic() >= self._ask_at:
                self._ask()
            for message in self._link.messages(0.02):  # `close` waits for this long.
                try:
                    self._take(message)
                except (TrustError, OSError) as error:
                    log_refusal(error)

    def _ask(self) -> None:
        self._ask_at = time.monotonic() + _ASK_SECONDS
        self._send(self._request)

    def _send(self, request: HubRequest) -> None:
        signed = wire.sign(request, self._key, self._fleet.id)
        self._link.publish(self._topics.request, wire.encode(signed))

    def _take(self, message: Received) -> None:
        if message.topic == self._topics.status:
            if not _is_running(message):
                self._heard_at = None
            return
        if message.topic == self._topics.answer_piece(self._link.client):
            with self._changed:
                self._pieces.append(Piece.decode(message.payload))
                self._heard_at = time.monotonic()
                self._changed.notify_all()
            return
        answer = wire.decode(message.payload, HubAnswer)
        with self._changed:
            self._lacked = answer.lacks or self._lacked
            self._listing = answer.listing or self._listing
            request, self.answer, self._heard_at = self._request, answer, time.monotonic()
            if request.catalog and answer.catalog == request.catalog.sha256:
                self._offer_answer = answer
            self._changed.notify_all()
        if answer.want and answer.want.version == request.version:
            for piece in self._version_store.pieces(answer.want):
                self._link.publish(self._topics.piece, piece.encode())


@contextmanager
def seek_hub(fleet: Fleet) -> Iterator[HubClient | None]:
    """Yield a client whose hub may not be `alive`, or None if the fleet has never had a hub."""
    broker = fleet.settings.broker
    if broker is None:
        yield None
        return
    topics = HubTopics(broker.prefix, fleet.id)
    with BlockingLink(
        broker,
        fleet.id,
        lambda client: [topics.status, topics.answer(client), topics.answer_piece(client)],
    ) as link:
        announced = [each for each in link.catch_up() if each.payload]
        if not announced:
            yield None
            return
        hub = HubClient(fleet, link, topics)
        try:
            hub.wait_until_alive(_FIRST_ANSWER_SECONDS if _is_running(announced[-1]) else 0)
            yield hub
        finally:
            hub.close()


@contextmanager
def find_hub(fleet: Fleet) -> Iterator[HubClient | None]:
    """Yield a client of the fleet's hub, or None if no hub answers."""
    with seek_hub(fleet) as hub:
        if hub is not None and not hub.alive:
            log.warning("The fleet's hub does not answer. Start `edge hub` on its server.")
        if hub is None or not hub.alive:
            yield None
            return
        with handing_over_history(fleet):
            yield hub


def _is_running(status: Received) -> bool:
    try:
        return wire.decode(status.payload, HubStatus).running
    except TrustError as error:
        log_refusal(error)
        return False
