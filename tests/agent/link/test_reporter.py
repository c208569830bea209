from types import SimpleNamespace

from agent.job import Job
from agent.link.reporter import Reporter
from agent.state.ledger import Assignment
from sdk.protocol.messages import Entry, ReportedModel


def test_reports_keep_their_gap_and_word_of_the_work_follows_each(monkeypatch):
    sent, clock = [], SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("agent.link.reporter.time", clock)

    def send(channel, message):
        sent.append(message.models["m"].state if message.kind == "report" else message.text)
        return True

    reporter, job = (
        Reporter(SimpleNamespace(connected=True, report_gap=1, send=send), 1, lambda: None),
        Job(),
    )
    job.say("racing")
    work = Assignment(entry=Entry("m", 1, None), signed=None)
    reporter.show_work(work, job)
    for state in ("pending", "rejected", "active"):
        reporter.update((), {"m": ReportedModel(state=state)}, False, None)
        reporter.publish()
    reporter.end_work()
    assert sent == ["racing", "pending"]
    clock.monotonic = lambda: 101
    reporter.publish()
    assert sent == ["racing", "pending", "active", ""]

    sent.clear()
    reporter.update((), {"m": ReportedModel(state="pending")}, False, None)
    for now in (101, 102, 103):
        clock.monotonic = lambda now=now: now
        reporter.show_work(work, job)
        reporter.publish()
    assert sent == ["racing", "pending", "racing"]


def test_quick_work_is_reported_once_and_slow_work_as_pending_too(monkeypatch):
    sent, clock = [], SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("agent.link.reporter.time", clock)

    def send(channel, report):
        sent.append(report.models["m"].state)
        return True

    reporter = Reporter(SimpleNamespace(connected=True, report_gap=0, send=send), 1, lambda: None)
    for ends_at in (100, 102):
        reporter.await_outcome()
        reporter.update((), {"m": ReportedModel(state="pending")}, False, None)
        clock.monotonic = lambda now=ends_at: now
        reporter.publish()
        reporter.update((), {"m": ReportedModel(state="active")}, False, None)
        reporter.end_work()
    assert sent == ["active", "pending", "active"]
