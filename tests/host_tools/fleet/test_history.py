"""The series of latencies that reports and hellos leave."""

import pytest

from host_tools.fleet import history as module
from host_tools.fleet.devices import Device
from host_tools.fleet.history import POINT_SECONDS, open_history
from host_tools.fleet.home import Fleet
from sdk.metrics import Figures

OLD, NEW = "a" * 64, "b" * 64


@pytest.fixture
def history():
    with open_history(Fleet.open()) as opened:
        yield opened


@pytest.fixture
def note(history, monkeypatch):
    def note_at(at, calls, version=OLD, device="cam-1", model="m"):
        monkeypatch.setattr(module.time, "time", lambda: at)
        figures = Figures(version=version, health="healthy", calls=calls, p50_ms=1.0)
        history.keep_metrics(Device(device, "key", "rpi", {}), {model: figures})

    return note_at


def test_figures_that_come_again_are_no_new_point(history, note):
    for hour, calls in enumerate((10, 10, 50, 10)):
        note(hour * 3600, calls)
    assert [each.calls for each in history.latencies("m")] == [10, 50]


def test_frequent_figures_are_thinned_and_the_last_is_kept(history, note):
    for at in range(0, 1001, 10):
        note(at, at + 1)
    times = [each.at for each in history.latencies("m")]
    assert times == [*range(0, 1000, POINT_SECONDS), 1000]


def test_each_version_keeps_its_last_point(history, note):
    note(0, 10)
    note(1, 20)
    note(2, 5, NEW)
    note(3, 7, device="cam-2")
    assert [(each.device, each.version, each.calls) for each in history.latest_latencies("m")] == [
        ("cam-1", OLD, 20),
        ("cam-1", NEW, 5),
        ("cam-2", OLD, 7),
    ]


def test_no_device_can_grow_the_history_beyond_its_share(history, note, monkeypatch):
    monkeypatch.setattr(module, "MAX_LATENCY_POINTS", 5)
    note(0, 1, device="cam-2", model="m0")
    for number in range(20):
        note(number, 2**70, model=f"m{number}")
    kept = [len(history.latencies(f"m{number}", "cam-1")) for number in range(20)]
    assert kept == [0] * 15 + [1] * 5
    assert len(history.latencies("m0")) == 1
