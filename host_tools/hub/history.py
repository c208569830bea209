"""Answers questions about the hub's history, and adds what hosts recorded without the hub."""

import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from host_tools.base.times import now_ms
from host_tools.connection.hub.history_messages import (
    HistoryAnswer,
    HistoryReply,
    HistoryRequest,
    history_topic,
    pack,
    unpack,
)
from host_tools.connection.hub.messages import HubTopics
from host_tools.fleet.events.log import Record
from host_tools.fleet.events.schema import EXACT_MS
from host_tools.fleet.events.types import Action
from host_tools.fleet.history import History, open_history
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.hub.config import HubConfig
from sdk.base.formats import decode_versioned, is_digest, is_name, is_upgrade, model_of
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.text import one_line
from sdk.bundle.signing import Signed, SigningKey
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES
from sdk.mqtt.events import Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.records import DEPLOY, OWNER, WATCH, Grant
from sdk.protocol.topics import Topics


class HistoryServer:
    """Has its own link, thread and connection to the database, so that no device waits for it."""

    def __init__(self, fleet: Fleet, config: HubConfig) -> None:
        self._fleet, self._broker = fleet, config.own_broker()
        self._topics = HubTopics(self._broker.prefix, fleet.id)
        signer = config.signer
        self._key = SigningKey(signer.secret if signer else None)
        self._grant = signer.grant if signer else None

    def run(self, ending: threading.Event) -> None:
        mailbox, topic = Mailbox(), history_topic(Topics(self._broker.prefix, self._fleet.id))
        with open_history(self._fleet) as history:
            link = Link(self._broker, f"hub-{secrets.token_hex(8)}", [topic], mailbox)
            try:
                while not ending.is_set():
                    if isinstance(event := mailbox.get(0.2), Received):
                        self._receive(history, link, event.payload)
            finally:
                link.close()

    def _receive(self, history: History, link: Link, payload: bytes) -> None:
        trust = self._fleet.trust
        askers = {
            it.key: it for it in trust.grants if it.role in (DEPLOY, WATCH) and not it.revoked
        }
        try:
            signed = decode_versioned(payload, Signed, 1, "the history request", TrustError)
            request = wire.verify(signed, HistoryRequest, askers, trust.fleet)
        except TrustError as error:
            log_refusal(error)
            return
        try:
            answers = list(_answers(history, request, askers[signed.key]))
        except (TrustError, sqlite3.Error, OverflowError) as error:
            answers = [HistoryAnswer(request.id, error=one_line(error))]
        for answer in answers:
            reply = HistoryReply(wire.sign(answer, self._key, trust.fleet), self._grant)
            link.publish(self._topics.answer(request.client), wire.encode(reply))


def _answers(history: History, request: HistoryRequest, asker: Grant) -> Iterator[HistoryAnswer]:
    if request.query is not None:
        data = pack(history.events.answer(request.query))
        chunks = [data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES)]
        for part, chunk in enumerate(chunks):
            yield HistoryAnswer(request.id, part=part, parts=len(chunks), data=chunk)
        return
    if request.records is not None:
        if asker.role != DEPLOY:
            raise TrustError(f"The key '{asker.name}' can only watch.")
        records, now = unpack(request.records, list[Record]), now_ms()
        with history.batch():
            history.events.absorb(vouched_for(records, asker, now), now)
    yield HistoryAnswer(request.id, history.events.identity())


def vouched_for(records: Sequence[Record], sender: Grant, now: int) -> Iterator[Record]:
    """Yield the sound records. Only the owner may say what another key has asked for."""
    for record in records:
        is_asked = record.action in Action.ASKED
        if _is_sound(record) and (not is_asked or sender.name in (record.key, OWNER)):
            time = min(record.time, now)
            yield replace(
                record,
                time=time,
                # A clock that is ahead says only that it has happened by now.
                earliest=min(record.earliest, time) if record.earliest <= now + EXACT_MS else 0,
                mark="" if is_asked else one_line(record.mark),
                key=record.key if is_asked else None,
                reason=record.reason and one_line(record.reason),
                entry=record.entry if is_asked else None,
            )


def _is_sound(record: Record) -> bool:
    entry = record.entry
    return (
        is_name(record.device)
        and record.device != LOCAL_DEVICE
        and (is_name(model_of(record.name)) or is_upgrade(record.name))
        and record.action in Action.STORED
        and (record.version is None or is_digest(record.version))
        and (entry is None or entry.version == record.version)
        and min(record.earliest, record.time, record.sequence) >= 0
    )
