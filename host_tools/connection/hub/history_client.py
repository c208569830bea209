"""A host's side of the hub's history."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.hub.history_messages import (
    HistoryAnswer,
    HistoryReply,
    HistoryRequest,
    HubGrant,
    history_topic,
    pack,
    unpack,
)
from host_tools.connection.hub.messages import HubStatus, HubTopics
from host_tools.fleet.events.log import EventLog
from host_tools.fleet.events.types import Found, Query
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet, log_refusal
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import one_line
from sdk.errors import EdgeError, TrustError
from sdk.limits import PIECE_BYTES
from sdk.protocol import wire
from sdk.protocol.hub_names import generation_of
from sdk.protocol.topics import Topics

log = logging.getLogger("edgeship")

# How long to wait for the next part of an answer, at each try.
_PATIENCE_SECONDS = (1.5, 3, 8)
_RECORDS_AT_ONCE = 1000
_SILENT = "The fleet's hub does not answer. Start `edge hub` on its server."
_UNPROVEN = (
    "The hub's answers cannot be told from a stranger's on this broker. Have the owner run "
    "`edge hub init` again, and restart the hub with that config."
)


class NoHistoryError(EdgeError):
    """The fleet has a hub, but its history cannot be had."""


class HubHistory:
    def __init__(self, fleet: Fleet, link: BlockingLink) -> None:
        broker = fleet.settings.broker
        assert broker is not None
        self._fleet, self._link = fleet, link
        self._topic = history_topic(Topics(broker.prefix, fleet.id))
        self._answers = HubTopics(broker.prefix, fleet.id).answer(link.client)
        # The hub's own broker lets nobody but the hub and the owner write an answer.
        self._needs_proof = generation_of(broker, fleet.id) is None
        self._key = fleet.request_key()
        self._identity = self._exchange()[0].history

    def answer(self, query: Query) -> Found:
        return unpack(b"".join(each.data for each in self._exchange(query=query)), Found)

    def hand_over(
        self,
        own: EventLog,
        progress: Progress = ignore_progress,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Send what this computer has recorded since it last did. A watch key sends nothing."""
        most, sent = _RECORDS_AT_ONCE, 0
        while self._fleet.can_sign and not should_stop():
            records, last = own.unsent(self._identity, most)
            if last is None:
                return
            if len(packed := pack(records)) > PIECE_BYTES and most > 1:
                most //= 2
                continue
            if records:
                self._exchange(records=packed)
            own.mark_sent(self._identity, last)
            most, sent = _RECORDS_AT_ONCE, sent + len(records)
            if sent > 10 * _RECORDS_AT_ONCE:
                progress("handing this computer's history to the hub")

    def _exchange(
        self, query: Query | None = None, records: bytes | None = None
    ) -> list[HistoryAnswer]:
        """Return the parts of the answer. A repeat has a new id, since its answer may differ."""
        answers: dict[str, dict[int, HistoryAnswer]] = {}
        why = _SILENT
        for patience in _PATIENCE_SECONDS:
            request = HistoryRequest(self._link.client, secrets.token_hex(8), query, records)
            answers[request.id] = {}
            signed = wire.sign(request, self._key, self._fleet.id)
            self._link.publish(self._topic, wire.encode(signed))
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline:
                message = next(self._link.messages(deadline - time.monotonic()), None)
                if message is None or message.topic != self._answers:
                    continue
                try:
                    answer = self._verified(message.payload)
                except TrustError as error:
                    log.debug("Refused an answer: %s", error)
                    why = _UNPROVEN
                    continue
                if (parts := answers.get(answer.id)) is None or answer.part in parts:
                    continue
                if answer.error is not None:
                    raise NoHistoryError(f"The hub answered: {one_line(answer.error)}")
                parts[answer.part], deadline = answer, time.monotonic() + _PATIENCE_SECONDS[-1]
                if len(parts) == answer.parts:
                    return [parts[number] for number in sorted(parts)]
            if why == _UNPROVEN:
                break
        raise NoHistoryError(why)

    def _verified(self, payload: bytes) -> HistoryAnswer:
        reply, trust = wire.decode(payload, HistoryReply), self._fleet.trust
        key = reply.answer.key
        if self._needs_proof:
            key = wire.verify(reply.grant or b"", HubGrant, trust.roots, trust.fleet).key
        return wire.verify(reply.answer, HistoryAnswer, [key], trust.fleet)


@contextmanager
def reach_history(fleet: Fleet) -> Iterator[HubHistory | None]:
    """Yield the hub's history, or None if the fleet has no hub or this is the hub's own folder.

    Raises `LinkError` if the broker is down, and `NoHistoryError` if the hub is of no use.
    """
    if (broker := fleet.settings.broker) is None or fleet.grant is None:
        yield None
        return
    topics = HubTopics(broker.prefix, fleet.id)
    with BlockingLink(broker, fleet.id, lambda it: [topics.status, topics.answer(it)]) as link:
        if not (announced := [each.payload for each in link.catch_up() if each.payload]):
            yield None
            return
        try:
            status = wire.decode(announced[-1], HubStatus)
        except TrustError as error:
            log_refusal(error)
            status = HubStatus(running=False)
        if not status.running:
            raise NoHistoryError(_SILENT)
        if not status.keeps_history:
            raise NoHistoryError("The fleet's hub is too old to keep a history. Upgrade it.")
        yield HubHistory(fleet, link)


@contextmanager
def handing_over_history(fleet: Fleet) -> Iterator[None]:
    """While a command works, hand the hub what this computer recorded earlier."""
    ending = threading.Event()

    def hand_over() -> None:
        try:
            with open_history(fleet) as history:
                if history.events.has_events():
                    with reach_history(fleet) as hub:
                        if hub is not None:
                            hub.hand_over(history.events, should_stop=ending.is_set)
        except (EdgeError, OSError) as error:  # `edge history` tries too, and says why not.
            log.debug("The history was not handed to the hub: %s", error)

    thread = threading.Thread(target=hand_over, name="history", daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(0.5)
        ending.set()
