"""The series of latencies that reports and hellos leave."""

import time

import pytest

from host_tools.fleet import history as module
from host_tools.fleet.devices import Device
from host_tools.fleet.history import POINT_SECONDS, open_history
from host_tools.fleet.home import Fleet
from sdk.hardware.board import Board
from sdk.metrics import Figures
from sdk.protocol.messages import Report, ReportedModel

OLD, NEW = "a" * 64, "b" * 64
CAMERA = Device("cam-1", "key", "rpi", {})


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


def report(history, counter, calls, version=OLD, sequence=1, online=True):
    figures = Figures(version=version, health="healthy", calls=calls, p50_ms=1.0 if calls else None)
    model = ReportedModel(state="active", sequence=sequence, figures=figures)
    history.keep_report(CAMERA, Report(counter, "1", Board(), models={"m": model}), online=online)


def test_figures_that_come_again_are_no_new_point(history, note):
    report(history, (1, 1), 10)
    note(time.time() + 3600, 10)
    note(time.time() + 3600, 50)
    report(history, (1, 2), 10)
    assert [each.calls for each in history.latencies("m")] == [10, 50]
    assert history.last_metrics(CAMERA).figures["m"].calls == 50


def test_the_series_goes_on_when_the_count_starts_again(history, note):
    for hour, calls in enumerate((1200, 5, 40)):
        note(hour * 3600, calls)
    assert [each.calls for each in history.latencies("m")] == [1200, 5, 40]


@pytest.mark.parametrize(
    "then",
    [
        pytest.param({"counter": (1, 2), "sequence": 2}, id="deployed again"),
        pytest.param({"counter": (1, 2), "version": NEW}, id="rolled back by itself"),
        pytest.param({"counter": (2, 1)}, id="power cut"),
    ],
)
def test_a_count_from_before_a_new_start_is_no_longer_the_last(history, note, then):
    report(history, (1, 1), 0)
    note(100, 1200)
    assert history.last_metrics(CAMERA).at == 100
    report(history, calls=0, **then)
    assert history.last_metrics(CAMERA).figures == {}


def test_a_retained_report_is_not_dated_now(history):
    report(history, (1, 1), 10, online=False)
    report(history, (1, 1), 10)
    assert history.latencies("m") == []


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
