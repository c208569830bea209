from types import SimpleNamespace

from agent.job import Job
from agent.ledger import Assignment
from agent.reporter import Reporter
from sdk.protocol.messages import Entry, ModelReport


def test_reports_keep_their_gap_and_the_end_of_work_follows_the_last(monkeypatch):
    sent, clock = [], SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("agent.reporter.time", clock)

    def send(channel, message):
        sent.append(message.models["m"].state if message.kind == "report" else message.text)
        return True

    reporter, job = Reporter(SimpleNamespace(connected=True, report_gap=1, send=send), 1), Job()
    job.say("racing")
    reporter.show_work(Assignment(entry=Entry("m", 1, None), signed=None), job)
    for state in ("pending", "rejected", "active"):
        reporter.update((), {"m": ModelReport(state=state)}, False, None)
        reporter.publish()
    reporter.end_work()
    assert sent == ["racing", "pending"]
    clock.monotonic = lambda: 101
    reporter.publish()
    assert sent == ["racing", "pending", "active", ""]
