import msgspec

from agent.link.requests import Requests
from sdk.bench.results import BenchRequest
from sdk.protocol.messages import Request


def ask(action, **arguments):
    requests = Requests({"bench": lambda request: msgspec.convert(request.arguments, BenchRequest)})
    return requests.answer(Request("1", action, requests.session, arguments))


def test_a_later_hosts_question_gets_the_upgrade_step_and_does_not_end_the_agent():
    assert "Upgrade it with `edge device add`" in ask("later").error
    assert "Upgrade it with `edge device add`" in ask("bench", id=["retyped"]).error
