"""Finds the clones that wait to join. They answer a call, so none is retained on the broker."""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from host_tools.enrolment.grants import live_grants
from host_tools.fleet.connection.line import Line
from host_tools.fleet.home import Fleet, log_refusal
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.records import JOIN, Grant, JoinRequest, RollCall, joining_name
from sdk.protocol.topics import Topics
from sdk.text import one_line

MOST_APPLICANTS = 10_000


@dataclass(frozen=True)
class Applicant:
    name: str
    image: str
    target: str
    tags: Mapping[str, str]
    # These three are the device's own word.
    hostname: str
    board: str
    serial: str


class Answer(NamedTuple):
    applicant: Applicant
    key: str
    token: Grant


def call_the_roll(fleet: Fleet, sought: Collection[str], patience: float) -> dict[str, Answer]:
    """By name. Ends once all that are `sought` have answered, or no new one for `patience` s."""
    broker = fleet.settings.broker
    if broker is None:
        return {}
    topics, call = Topics(broker.prefix, fleet.id), RollCall(secrets.token_hex(8))
    tokens = [each for each in live_grants(fleet) if each.role == JOIN]
    token_of = {topics.join_requests(each.fingerprint): each for each in tokens}
    answers: dict[str, Answer] = {}
    with Line(broker, fleet.id, lambda _: list(token_of)) as line:
        for each in tokens:
            line.publish(topics.roll_call(each.fingerprint), wire.encode(call))
        deadline = time.monotonic() + patience
        while tokens and time.monotonic() < deadline and len(answers) < MOST_APPLICANTS:
            if sought and all(name in answers for name in sought):
                break
            for message in line.messages(0.1):
                if (token := token_of.get(message.topic)) is None:
                    continue
                try:
                    request = wire.verify(message.payload, JoinRequest, [token.key], fleet.id)
                except TrustError as error:
                    log_refusal(error)
                    continue
                name = joining_name(token.name, request.key)
                if request.call == call.id and name not in answers:
                    answers[name] = Answer(_applicant(name, token, request), request.key, token)
                    deadline = time.monotonic() + patience
    return dict(sorted(answers.items()))


def _applicant(name: str, token: Grant, request: JoinRequest) -> Applicant:
    said = (one_line(text[:80]) for text in (request.hostname, request.board, request.serial))
    return Applicant(name, token.name, token.target or "", token.tags, *said)
