"""A release has one verdict, to which each of its members contributes."""

import pytest
from msgspec import json
from msgspec.structs import replace

from agent.health import HealthWatch
from agent.link.reports import abridgements, model_reports
from agent.serving.pool import Crashed
from agent.state.ledger import Ledger
from agent.state.probation import PROBATION_CALLS, PROBATION_SECONDS, Probation
from agent.state.store_writer import StoreWriter
from sdk.app.metering.crash_note import culprit, named_after
from sdk.app.metering.spool import add_to_spool, with_spooled
from sdk.ipc.messages import Fault, Subject, Tally
from sdk.limits import MAX_MEMBERS, MAX_MESSAGE_BYTES, MAX_MODELS_PER_DEVICE
from sdk.metrics import Figures
from sdk.protocol.messages import Entry, Installed, ReportedModel
from sdk.store.race_results import Candidate, Race
from tests.release_bundles import install_release

# The buckets of about 1 ms and 65 ms.
QUICK, SLOW = 160, 256


class Device:
    def __init__(self, root):
        self.store, self.ledger = StoreWriter(root), Ledger()
        self.store.create()
        self.watch = HealthWatch(self.store, self.ledger, lambda: None)

    def deploy(self, members, files=None, **policy):
        version = install_release(self.store.root, members, files)
        self.ledger.load_by_hand(Entry("ocr", 0, version, **policy), version)
        self.ledger.record(self.ledger.assignments["ocr"], state="active")
        self.watch.review()
        return version

    def subject(self, member):
        return Subject("ocr", self.store.pointer("ocr").active.members[member].version, member)

    def call(self, member, bucket, count, **fields):
        self.watch.take(Tally(self.subject(member), {bucket: count}, **fields), True)

    @property
    def report(self):
        self.watch.review()
        return model_reports(self.store, self.ledger, {})["ocr"]


@pytest.fixture
def device(tmp_path):
    return Device(tmp_path)


def test_faults_of_different_members_add_up_and_take_all_back(device):
    good = device.deploy({"det": 2, "rec": 2})
    device.deploy({"det": 3, "rec": 3})
    for member in ("det", "rec"):
        device.watch.take(Fault(device.subject(member), "nan"), True)
    assert device.report.state == "active"
    device.watch.take(Crashed(device.subject("rec"), to_blame=True), True)
    report = device.report
    assert (report.state, report.active.version) == ("rolled_back", good)
    assert "ocr/det and ocr/rec gave NaN or crashed or hung 3 times" in report.reason


def test_the_latency_limit_holds_for_each_member_however_quick_the_others_are(device):
    device.deploy({"det": 2, "rec": 2})
    device.deploy({"det": 3, "rec": 2}, max_latency_ms=10)
    device.call("rec", QUICK, 1000)
    device.call("det", SLOW, 19)
    figures = device.watch.metrics["ocr"]
    assert (figures.calls, figures.members["det"].calls) == (1019, 19)
    assert figures.members["rec"].p50_ms < 10 < figures.members["det"].p50_ms
    assert device.report.state == "active"
    device.call("det", SLOW, 1)
    assert "In ocr/det, 20 of 20 live calls took over the limit of 10 ms" in device.report.reason


@pytest.mark.parametrize("members", [{"det": 2, "rec": 2}, {"": 2}])
def test_an_app_on_the_old_release_proves_nothing_about_the_new(device, members):
    old, new = (device.deploy(members, {"dict.txt": text}) for text in (b"a", b"b"))
    member = next(iter(members))
    device.call(member, QUICK, 100, release=old)
    device.call(member, QUICK, 7, release=new)
    assert device.watch.metrics["ocr"].calls == 7


def test_a_release_is_not_healthy_until_each_member_has_been_called(device):
    device.deploy({"det": 2, "rec": 3})
    probation = Probation.of(device.store.pointer("ocr").active)
    for member, health in (("det", "probation"), ("rec", "healthy")):
        probation.count(Tally(device.subject(member), {QUICK: PROBATION_CALLS}), True)
        probation.age(PROBATION_SECONDS)
        assert probation.metrics().members["det"].health == probation.health == health


def test_spooled_calls_are_kept_for_each_member(device):
    version = device.deploy({"det": 2, "rec": 3})
    device.store.socket.parent.mkdir()
    for member, count in (("det", 1), ("rec", 5), ("det", 2)):
        tally = Tally(device.subject(member), {QUICK: count}, release=version)
        add_to_spool(device.store, tally.subject, lambda tally=tally: tally)
    figures = with_spooled(device.store, "ocr", version, None)
    assert [each.calls for each in (figures, figures.members["det"])] == [8, 3]


def test_a_crash_note_names_the_member():
    subject = Subject("ocr", "a" * 64, "rec")
    name = named_after(subject, lambda feeds: feeds).__code__.co_name
    assert culprit(f"Fatal Python error\n\nCurrent thread 1:\n  line 1 in {name}\n") == subject


def test_the_report_of_a_full_device_fits_with_every_winner():
    winner = Candidate(variant="onnx-int8", runtime="openvino", provider="cpu", verdict="selected")
    race = Race((winner, *[replace(winner, verdict="failed", reason="x" * 300)] * 24))
    names, version = [f"{n:064}" for n in range(MAX_MEMBERS)], "a" * 64
    figures = Figures(version=version, health="healthy", unchecked_reason="x" * 200)
    installed = Installed(version, members=dict.fromkeys(names, Installed(version, race=race)))
    model = ReportedModel(
        state="active",
        active=installed,
        figures=replace(figures, members=dict.fromkeys(names, figures)),
    )
    models = {f"m{n}": model for n in range(MAX_MODELS_PER_DEVICE // MAX_MEMBERS)}
    first, shortest = abridgements(models)
    assert len(json.encode(shortest)) < MAX_MESSAGE_BYTES / 2 < len(json.encode(first))
    members = [each for model in shortest.values() for each in model.active.members.values()]
    assert [each.race.selected for each in members] == [winner] * MAX_MODELS_PER_DEVICE
