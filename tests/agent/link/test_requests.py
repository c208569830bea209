import pytest

from agent.link.requests import Requests
from sdk.bench.results import BenchRequest
from sdk.protocol import wire
from sdk.protocol.messages import HelloRequest, Request
from sdk.protocol.requests import LogsRequest
from sdk.setup.diagnosis import DoctorRequest


def ask(action, **arguments):
    requests = Requests(
        {BenchRequest: lambda query: query, LogsRequest: lambda query: [query.lines]}
    )
    return requests.answer(Request("1", action, requests.session, arguments))


def test_a_later_hosts_question_gets_the_upgrade_step_and_does_not_end_the_agent():
    assert "Upgrade it with `edge device upgrade`" in ask("later").error
    assert "Upgrade it with `edge device upgrade`" in ask("bench", id=["retyped"]).error


def test_a_handler_gets_its_own_type_without_what_a_later_host_adds():
    assert ask("logs", lines=5, later=True).body == [5]
    assert ask("logs").body == [100]


@pytest.mark.parametrize(
    ("query", "content"),
    [
        (HelloRequest(), '"action":"hello"'),
        (LogsRequest(5), '"action":"logs","arguments":{"lines":5}'),
        (DoctorRequest(), '"action":"doctor"'),
        (
            DoctorRequest(afresh=False, patient=True),
            '"action":"doctor","arguments":{"afresh":false,"patient":true}',
        ),
    ],
)
def test_a_query_is_sent_as_the_first_release_sent_it(query, content):
    assert wire.encode(Request.of(query, "1")).decode() == f'{{"id":"1",{content}}}'
