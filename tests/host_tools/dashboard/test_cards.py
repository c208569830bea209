"""The heading under which the page names each thing that a device can report."""

import time

import pytest

from host_tools.connection.session.peer import Peer
from host_tools.dashboard.cards import card_of
from host_tools.fleet.devices import Device
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.formats import AGENT, shadow_of
from sdk.findings import Change, Drift, Findings
from sdk.hardware.board import Board
from sdk.metrics import Figures
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.features import FEATURES
from sdk.protocol.messages import Entry, Installed, Report, ReportedModel, Wave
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
        ("Demoted", {"problem": "int8 was demoted.", "active": Installed(OLD, race=DEMOTED)}),
        ("Damaged", {"problem": "A file is damaged."}),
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
