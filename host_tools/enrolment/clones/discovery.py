"""Finds the clones that wait to join. They answer a call, so the broker retains no requests."""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from host_tools.connection.blocking_link import BlockingLink
from host_tools.enrolment.grants import live_grants
from host_tools.fleet.home import Fleet, log_refusal
from sdk.base.text import one_line
from sdk.errors import TrustError
from sdk.limits import MAX_APPLICANTS
from sdk.protocol import wire
from sdk.protocol.records import JOIN, Application, DiscoveryCall, Grant, JoinRequest, joining_name
from sdk.protocol.topics import Topics


@dataclass(frozen=True)
class Applicant:
    name: str
    image: str
    target: str
    tags: Mapping[str, str]
    # The clone reports its own `hostname`, `board` and `serial`, and nothing verifies them.
    hostname: str
    board: str
    serial: str


class Discovered(NamedTuple):
    applicant: Applicant
    key: str
    token: Grant


def discover_clones(
    fleet: Fleet, sought: Collection[str], patience: float
) -> dict[str, Discovered]:
    """Return the clones that answer, by name.

    The wait ends once all of `sought` have answered, or no new clone has for `patience` seconds.
    """
    broker = fleet.settings.broker
    if broker is None:
        return {}
    topics, call = Topics(broker.prefix, fleet.id), DiscoveryCall(secrets.token_hex(8))
    tokens = [each for each in live_grants(fleet) if each.role == JOIN]
    token_of = {topics.join_requests(each.fingerprint): each for each in tokens}
    answers: dict[str, Discovered] = {}
    with BlockingLink(broker, fleet.id, lambda _: list(token_of)) as link:
        for each in tokens:
            link.publish(topics.discovery(each.fingerprint), wire.encode(call))
        deadline = time.monotonic() + patience
        while tokens and time.monotonic() < deadline and len(answers) < MAX_APPLICANTS:
            if sought and all(name in answers for name in sought):
                break
            for message in link.messages(0.1):
                if (token := token_of.get(message.topic)) is None:
                    continue
                try:
                    answer = read_answer(message.payload, token, fleet.id, call)
                except TrustError as error:
                    log_refusal(error)
                    continue
                if answer is not None and answer.applicant.name not in answers:
                    answers[answer.applicant.name] = answer
                    deadline = time.monotonic() + patience
    return dict(sorted(answers.items()))


def read_answer(payload: bytes, token: Grant, fleet: str, call: DiscoveryCall) -> Discovered | None:
    """Verify an answer with the token and the clone's key. None means it answers another call."""
    signed = wire.verify(payload, JoinRequest, [token.key], fleet).application
    name = joining_name(token.name, signed.key)
    application = wire.verify(signed, Application, [signed.key], fleet, name)
    if application.call != call.id:
        return None
    details = (
        one_line(text[:80])
        for text in (application.hostname, application.board, application.serial)
    )
    applicant = Applicant(name, token.name, token.target or "", token.tags, *details)
    return Discovered(applicant, signed.key, token)
