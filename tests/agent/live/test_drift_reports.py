"""When a verdict on drift is reported without being asked for."""

import pytest

from agent.live.drift import DriftWatch
from agent.live.evaluator import Outcome
from sdk.bundle.baseline import Baseline, TensorBaseline
from sdk.drift.figures import CallSummary, TensorSummary
from sdk.findings import Findings
from sdk.ipc.messages import Subject
from sdk.metrics import Figures
from sdk.store.reader import Store
from tests.bundles import install

DAY = 24 * 3600


class Device:
    """Stands in the place of `HealthWatch`, and gives a `DriftWatch` summaries at chosen times."""

    def __init__(self, root):
        baseline = Baseline(100, 100, (TensorBaseline(name="x", kind="picture"),))
        version = install(root, 2, baseline=baseline)
        self.store, self.subject = Store(root), Subject("scaler", version)
        self.metrics = {"scaler": Figures(version=version, health="healthy")}
        self.noted, self.reported, self.now = Findings(), [], 0
        self.restart()

    def restart(self):
        self.watch = DriftWatch(self.store, None, self)
        self.watch.tick(self.now)

    def findings(self, subject):
        return self.noted

    def note(self, subject, announce, drift):
        self.noted = Findings(drift=drift)
        self.reported += [drift.state] * announce

    def call(self, count, blank=None, gap=2):
        for _ in range(count):
            self.now += gap
            summary = CallSummary(self.now, (TensorSummary(blank=blank),))
            self.watch.summarised(self.subject, self.now, Outcome(summary))
            self.watch.tick(self.now)


@pytest.fixture
def device(tmp_path):
    return Device(tmp_path)


def test_a_steady_device_reports_its_first_verdict_and_then_only_changes(device):
    device.call(19, gap=3600)
    assert (device.reported, device.noted.drift.state) == ([], "too_few_calls")
    device.call(300, gap=3600)
    assert device.reported == ["steady"]
    device.call(10, "black")
    device.call(10)
    assert device.reported == ["steady", "drifted", "steady"]


def test_a_flapping_verdict_is_bounded_and_the_last_one_still_arrives(device):
    device.call(20)
    while device.now < DAY:
        device.call(6, "black", gap=60)
        device.call(1, gap=60)
    assert 8 < len(device.reported) <= 1 + 8 + 8
    device.call(4 * 60, "black", gap=60)
    assert device.reported[-1] == "drifted"


def test_a_verdict_outlasts_a_restart_until_there_is_a_new_one(device):
    device.call(10, "black")
    device.restart()
    device.call(19)
    assert device.noted.drift.state == "drifted"
    device.call(1)
    assert device.reported == ["drifted", "steady"]
