"""Judging a version, and what the agent does about the verdict."""

import numpy as np
import pytest

from agent.health import HealthWatch
from agent.link.reports import model_reports
from agent.state import probation
from agent.state.ledger_file import read_ledger, write_ledger
from agent.state.probation import Probation
from agent.state.store_writer import StoreWriter
from sdk.app.metering.crash_note import culprit
from sdk.app.metering.meter import Meter, count_by_bucket
from sdk.errors import BusyError, InferenceError
from sdk.ipc.messages import Fault, Subject, Tally
from sdk.protocol.messages import Entry
from tests.bundles import install

SUBJECT = Subject("scaler", "a" * 64)


def calls(count, milliseconds, subject=SUBJECT):
    return Tally(subject, count_by_bucket(np.full(count, milliseconds / 1000)))


def test_percentiles_follow_recent_calls_in_bounded_room():
    trial = Probation(version=SUBJECT.version)
    for count, milliseconds in ((90, 2), (8, 30), (2, 400)):
        trial.count(calls(count, milliseconds), True)
    found = trial.metrics()
    assert (found.p50_ms, found.p95_ms, found.p99_ms) == pytest.approx((2, 30, 400), rel=0.03)
    for _ in range(100):
        trial.count(calls(1000, 7), True)
    assert (trial.calls, len(trial.latencies)) == (100_100, 1)
    assert trial.metrics().p99_ms == pytest.approx(7, rel=0.03)


def test_latency_fails_by_the_median_of_enough_undisturbed_calls():
    trial = Probation(version=SUBJECT.version, max_latency_ms=10)
    trial.count(calls(500, 50), undisturbed=False)
    trial.count(calls(19, 50), True)
    assert trial.health == "probation"
    trial.count(calls(30, 9.9), True)
    trial.count(calls(11, 50), True)
    assert trial.health == "probation"
    trial.count(calls(1, 50), True)
    assert (trial.health, trial.reason[:8]) == ("failing", "31 of 61")


def test_one_crash_counts_once_however_many_callers_saw_it():
    trial = Probation(version=SUBJECT.version)
    for worker in "aaaab":
        trial.blame(Fault(SUBJECT, "crash", worker))
    assert trial.health == "probation"
    trial.blame(Fault(SUBJECT, "nan"))
    assert trial.reason == "It crashed or hung or gave NaN 3 times in live use."


@pytest.mark.parametrize(
    ("count", "seconds"),
    [(100, probation.PROBATION_SECONDS), (1, probation.LONGEST_PROBATION_SECONDS)],
)
def test_probation_runs_from_the_first_call_and_ends(count, seconds):
    trial = Probation(version=SUBJECT.version)
    trial.age(1e9)
    trial.count(calls(count, 1), True)
    trial.age(seconds - 1)
    assert trial.health == "probation"
    trial.age(1)
    for _ in range(5):
        trial.blame(Fault(SUBJECT, "nan"))
    assert trial.health == "healthy"


def test_a_call_that_was_turned_away_is_no_error_of_the_model():
    meter = Meter(SUBJECT)
    for error in (BusyError(), InferenceError()):
        meter.failed(error, {})
    assert meter.take().errors == 1


def test_a_crash_is_blamed_only_on_a_model_that_was_running_there():
    inside = f'  File "crash_note.py", line 1 in edgeship:scaler:{SUBJECT.version}\n'
    outside = '  File "app.py", line 1 in main\n'
    start = "Fatal Python error: Segmentation fault\n\n"
    assert culprit(f"{start}Current thread 1:\n{inside}\nThread 2:\n{outside}") == SUBJECT
    assert culprit(f"{start}Current thread 1:\n{outside}\nThread 2:\n{inside}") is None
    assert culprit(f"{start}Thread 2:\n{inside}") is None


class Device:
    def __init__(self, root):
        self.store = StoreWriter(root)
        self.store.create()
        self.restart()

    def restart(self):
        self.ledger = read_ledger(self.store)
        self.watch = HealthWatch(self.store, self.ledger, self.save)
        self.watch.review()

    def save(self):
        write_ledger(self.store, self.ledger)

    def deploy(self, factor, **options):
        version = install(self.store.root, factor, **options)
        self.ledger.load_by_hand(Entry("scaler", 0, version), f"ticket {factor}")
        self.ledger.record(self.ledger.assignments["scaler"], state="active")
        self.watch.review()
        return version

    def fail(self, version):
        for _ in range(probation.FAULTS_TO_FAIL):
            self.watch.take(Fault(Subject("scaler", version), "error"), True)
        return self.watch.review()

    @property
    def versions(self):
        return [release.version for release in self.store.pointer("scaler").installed]

    @property
    def report(self):
        return model_reports(self.store, self.ledger, {})["scaler"]


@pytest.fixture
def device(tmp_path):
    return Device(tmp_path)


def test_a_rolled_back_version_is_never_the_previous(device):
    good, bad = device.deploy(2), device.deploy(3)
    assert device.fail(good) == []
    assert device.fail(bad) == ["scaler"]
    assert (device.versions, device.report.state) == ([good], "rolled_back")
    assert [device.deploy(4), good] == device.versions


def test_a_rollback_is_reported_beside_a_later_entry_that_was_rejected(device):
    good, bad = device.deploy(2), device.deploy(3)
    device.ledger.load_by_hand(Entry("scaler", 0, "f" * 64), "later")
    device.ledger.record(device.ledger.assignments["scaler"], state="rejected")
    device.fail(bad)
    assert (device.versions, device.report.state) == ([good], "rejected")
    assert f"{bad[:8]} was rolled back" in device.report.problem


def test_a_power_cut_in_a_rollback_only_delays_it(device, monkeypatch):
    good, bad = device.deploy(2), device.deploy(3)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(device.store, "put_pointer", lambda *arguments: exit())
        device.fail(bad)
    assert device.versions == [bad, good]
    device.restart()
    assert (device.versions, device.report.state) == ([good], "rolled_back")


def test_with_nothing_to_go_back_to_it_serves_on_and_is_kept_for_want_of_a_better(device):
    first = device.deploy(2)
    assert device.fail(first) == []
    report = device.report
    assert (report.state, report.figures.health) == ("active", "failing")
    assert "no version to go back to" in report.problem
    assert [device.deploy(3), first] == device.versions
    assert device.report.problem is None


def test_a_changed_interface_is_not_undone_and_the_last_sound_version_is_spared(device):
    good, renamed = device.deploy(2), device.deploy(3, input_name="image")
    assert device.fail(renamed) == []
    assert [device.deploy(4), good] == device.versions


def test_growing_counts_change_no_report(device):
    subject = Subject("scaler", device.deploy(2))
    before = device.report
    device.watch.take(calls(50, 1, subject), True)
    assert not device.watch.is_due()
    device.watch.review()
    assert (device.report, device.watch.metrics["scaler"].calls) == (before, 50)
