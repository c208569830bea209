"""The heading under which the page names each thing that a device can report."""

import time
from pathlib import Path

import pytest

import agent
from host_tools.cli.output import PlainConsole
from host_tools.cli.views.monitor import render_status
from host_tools.connection.session.peer import Peer
from host_tools.dashboard.cards import card_of
from host_tools.fleet.devices import Device
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.monitoring.status import Status, device_status
from host_tools.monitoring.troubles import RACE_OUTDATED, ROLLED_BACK
from sdk.base.formats import AGENT, shadow_of
from sdk.findings import Change, Drift, Findings
from sdk.hardware.board import Board
from sdk.hardware.sensors import Sensors
from sdk.metrics import Figures
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.features import FEATURES
from sdk.protocol.messages import Entry, Hello, Installed, Report, ReportedModel, Wave
from sdk.protocol.wire import sign
from sdk.store.race_results import Candidate, Race

OLD, NEW = "a" * 64, "b" * 64
DEVICE = Device("cam-1", "key", "rpi", {})
DEMOTED = Race((Candidate(variant="onnx-int8", verdict="demoted"),))
DARKER = Findings(drift=Drift("drifted", 200, (Change("input", "x", "brightness", "darker"),)))
STOPPED = Wave(rollout="r", attempt=1, number=1, size=1, stopped="It gave NaN.")


def figures(**fields):
    return Figures(**{"version": OLD, "health": "healthy", **fields})


@pytest.fixture
def history():
    with open_history(Fleet.open()) as opened:
        yield opened


@pytest.fixture
def row(history):
    fleet = Fleet.open()

    def row_of(link="online", name="m", given=OLD, minutes=0, wave=None, device=None, **model):
        entry = Entry(name, int(1000 * (time.time() - 60 * minutes)), given, wave=wave)
        signed = sign(entry, fleet.deploy_key(), fleet.id, DEVICE.name)
        model = {"state": "active", "active": Installed(OLD), "entry": signed, **model}
        models = {name: ReportedModel(**model)}
        report = Report((1, 1), "1", Board(), models=models, features=FEATURES, **device or {})
        peer = Peer(DEVICE, report=report, entries={name: VerifiedEntry(entry, signed)})
        return card_of(peer, link, history).row

    return row_of


@pytest.mark.parametrize(
    ("heading", "facts"),
    [
        ("Offline", {"link": "offline"}),
        ("Not answering", {"link": "silent"}),
        ("Cloned identity", {"device": {"twin": True}}),
        ("Low disk", {"device": {"free_disk": 1000}}),
        ("Rejected", {"given": NEW, "state": "rejected", "reason": "No GPU."}),
        ("Rolled back", {"given": NEW, "state": "rolled_back", "reason": "It gave NaN."}),
        ("Rolled back", {"problem": "bbbbbbbb was rolled back to aaaaaaaa."}),
        ("Failing", {"problem": "It gave NaN.", "figures": figures(health="failing")}),
        ("Demoted", {"problem": "onnx-int8 was demoted.", "active": Installed(OLD, race=DEMOTED)}),
        ("Damaged", {"problem": "A file is damaged."}),
        ("Damaged", {"problem": "Apps cannot load it.", "active": Installed(OLD, race=DEMOTED)}),
        ("Needs a new race", {"problem": "The device's agent has changed since its race."}),
        ("Drifted", {"figures": figures(findings=DARKER)}),
        ("App on another version", {"app_versions": (NEW,)}),
        ("Still pending", {"given": NEW, "state": "pending", "minutes": 31}),
        ("Still pending", {"given": NEW, "state": "pending", "reason": "The disk is full."}),
        ("Still pending", {"name": AGENT, "state": "pending", "minutes": 31}),
        ("Still pending", {"name": shadow_of("m"), "entry": None, "minutes": 31}),
        ("Rollout stopped", {"wave": STOPPED}),
        ("Rollout stopped", {"wave": STOPPED, "given": None, "state": "removed", "active": None}),
        ("Upgrade failed", {"name": AGENT, "state": "rolled_back", "reason": "It crashed."}),
    ],
)
def test_each_trouble_has_its_heading_and_its_reason(row, heading, facts):
    [trouble] = row(**facts).troubles
    assert trouble.heading == heading
    assert facts.get("reason", facts.get("problem", "")) in trouble.text


@pytest.mark.parametrize(
    "facts",
    [{}, {"link": "idle"}, {"link": "unknown"}, {"given": NEW, "state": "pending", "entry": None}],
)
def test_what_is_normal_needs_no_attention(row, facts):
    assert row(**facts).troubles == ()


@pytest.mark.parametrize(
    ("words", "source"), [(ROLLED_BACK, "health.py"), (RACE_OUTDATED, "deployment/integrity.py")]
)
def test_the_agent_still_writes_the_words_that_tell_problems_apart(words, source):
    assert words in (Path(agent.__file__).parent / source).read_text("utf-8")


@pytest.mark.parametrize(("hours", "headings"), [(0.6, ["Throttled"]), (2, [])])
def test_an_old_answer_does_not_show_that_a_device_is_throttled_now(history, hours, headings):
    hello = Hello("", (1, 1), Sensors(throttled=True))
    peer = Peer(DEVICE, report=Report((1, 1), "1", Board()), hello=hello)
    peer.hello_at = time.monotonic() - 3600 * hours
    assert [each.heading for each in card_of(peer, "online", history).row.troubles] == headings


def test_status_names_a_lone_failure_however_many_updates_wait_for_offline_devices(history, capsys):
    def device(name, models):
        report = Report((1, 1), "1", Board(), models=models)
        return device_status(Peer(Device(name, "key", "rpi", {}), report=report), None)

    waiting = {f"m{n}": ReportedModel(state="pending", reason="It waits.") for n in range(12)}
    failed = {"m0": ReportedModel(state="rolled_back", reason="It gave NaN.")}
    devices = (*(device(f"cam-{n}", waiting) for n in range(30)), device("lone", failed))
    render_status(PlainConsole(), Status(devices))
    printed = capsys.readouterr().out
    assert "m0 on lone: It gave NaN." in printed
    assert (printed.count("It waits."), printed.count("not connected")) == (9, 0)


def test_troubles_are_equal_if_only_their_measurements_differ(row):
    def group(**facts):
        return row(**facts).troubles[0].group

    assert group(device={"free_disk": 1000}) == group(device={"free_disk": 123_456_789})
    rejected = {"state": "rejected", "reason": "No GPU."}
    assert group(given=NEW, **rejected) != group(given="c" * 64, **rejected)
    assert group(app_versions=("1" * 64,)) != group(app_versions=("2" * 64,))


def test_only_figures_that_were_asked_for_have_a_time(row, history):
    [reported] = row(figures=figures(calls=10)).models
    assert (reported.calls, reported.measured_at) == (10, None)
    history.keep_metrics(DEVICE, {"m": figures(calls=3)})
    [asked] = row("offline", figures=figures(calls=10)).models
    assert (asked.calls, asked.measured_at) == (3, history.last_metrics(DEVICE).at)
