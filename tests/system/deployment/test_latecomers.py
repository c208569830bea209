"""Devices that are out of step with their fleet: new, retagged, offline, or gone back already."""

import pytest
from msgspec.structs import replace

import host_tools
from host_tools.connection.routes import connect
from host_tools.enrolment.clones import approval
from host_tools.enrolment.clones.discovery import Applicant, Discovered
from host_tools.fleet.devices import Device, find_device
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import record_rollback, record_standing, standing_entries
from sdk.base.progress import ignore_progress
from sdk.errors import EdgeError, ModelNotFoundError
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Desired, Entry
from sdk.protocol.records import JOIN, Grant
from sdk.setup.device_config import read_config
from tests.blob_servers import WebStore
from tests.processes import Agent, eventually
from tests.system.ci_job import become_ci_job

NORTH = {"site": "north"}
A, B, C = "a" * 64, "b" * 64, "c" * 64


def given(enrolment):
    return [each.version for each in enrolment.models]


def test_an_added_device_gets_what_a_ci_job_rolled_its_tag_back_to(rig):
    host_tools.init(blobs=rig.enter_context(WebStore()).url)
    fleet = rig.simulate(2, target="rpi", tags=NORTH)
    with pytest.MonkeyPatch.context() as patch:
        become_ci_job(rig, patch)
        good = host_tools.deploy(rig.bundle(2, target="rpi"), tags=NORTH, confirm=True).version
        bad = host_tools.deploy(rig.bundle(3, target="rpi"), tags=NORTH, confirm=True).version
        fleet.call(names=fleet.names[:1], bad_version=bad)
        eventually(lambda: host_tools.status().devices[0].models[0].state == "rolled_back")
        patch.setenv("EDGE_HOME", str(rig.folder / "next-job"))
        assert host_tools.rollback("scaler", confirm=True).succeeded
    assert {version[:8] for version in fleet.versions().values()} == {good}

    path = rig.folder / "new.toml"
    assert given(host_tools.add_device("new", output=path, tags={"site": "south"})) == []
    assert given(host_tools.add_device("new", output=path, tags=NORTH)) == [good]
    config = replace(read_config(path), store=str(rig.folder / "new-store"))
    agent = rig.enter_context(Agent(config, rig.folder))
    assert eventually(lambda: agent.store.pointer("scaler")).active.version[:8] == good

    assert host_tools.remove("scaler", devices=["new"]).succeeded
    assert given(host_tools.add_device("new", output=rig.folder / "upgrade.toml")) == []


def test_repeating_a_rollback_finishes_it_and_turns_no_device_round(rig):
    fleet = rig.simulate(3, target="rpi")
    early, asleep, _ = fleet.names
    good, _ = (host_tools.deploy(rig.bundle(n, target="rpi"), confirm=True) for n in (2, 3))
    assert host_tools.rollback("scaler", devices=[early]).succeeded
    fleet.stop([asleep])
    first = host_tools.rollback("scaler", confirm=True, min_active=2)
    assert [each.state for each in first.devices] == ["active", "pending", "active"]
    fleet.stop([early])
    fleet.start([asleep])
    second = host_tools.rollback("scaler", confirm=True)
    assert (first.already_back, second.succeeded) == (1, True)
    assert host_tools.rollback("scaler").already_back == 3
    assert {version[:8] for version in fleet.versions().values()} == {good.version}
    [order] = read_orders(rig.fleet)
    assert (order.given.entry.version[:8], order.given.entry.undoes) == (good.version, None)


def test_a_standing_order_can_be_removed_when_no_device_is_left():
    fleet = Fleet.open()
    record_standing(fleet, Entry("m", 0, B), "rpi", NORTH)
    with pytest.raises(ModelNotFoundError):
        host_tools.remove("m", tags={"site": "nroth"})
    assert host_tools.remove("m", target="rpi").succeeded
    assert standing_entries(read_orders(fleet), Device("new", A, "rpi", NORTH)) == []
    with pytest.raises(ModelNotFoundError):
        host_tools.remove("m")


def test_a_rollback_keeps_the_reach_and_the_order_of_standing_orders():
    fleet = Fleet.open()
    record_standing(fleet, Entry("m", 0, B), "rpi", {})
    record_standing(fleet, Entry("m", 0, C), "rpi", NORTH)

    def due(**tags):
        device = Device("new", A, "rpi", tags)
        return [each.version for each in standing_entries(read_orders(fleet), device)]

    taken = [(Device("old", A, "rpi", {"row": "1"}), Entry("m", 0, A))]
    record_rollback(fleet, "m", taken, {"row": "1"})
    assert (due(), due(row="1"), due(row="1", site="north")) == ([B], [A], [C])


def test_an_offline_device_is_waited_for_only_with_min_active(rig, monkeypatch):
    monkeypatch.setattr("host_tools.deployment.delivery._RECONNECT_SECONDS", 0)
    fleet = rig.simulate(1, target="rpi")
    fleet.stop()
    bundle, waits = rig.bundle(2, target="rpi"), []

    def come_back(said):
        waits.append("offline" in said)
        if waits[-1] and sum(waits) == 5:
            fleet.start()

    assert host_tools.deploy(bundle).devices[0].state == "pending"
    assert host_tools.deploy(bundle, progress=come_back, min_active=1).succeeded


def test_an_entry_is_sent_again_after_a_stall_and_a_newer_hosts_is_never_erased(rig, monkeypatch):
    rig.enrol()
    with connect(
        rig.fleet, [find_device(rig.fleet, "cam-1")], ignore_progress, greet=False
    ) as session:
        peer = session.peers["cam-1"]
        assert session.wait(lambda: peer.retained is not None, 30)
        with monkeypatch.context() as stalled:
            stalled.setattr(session, "publish", lambda *_, **__: False)
            mine = session.assign(peer, Entry("m", 0, None))
        assert session.wait(lambda: peer.retained.entries == (mine.signed,), 30)

        entry = Entry("m", 2**62, None, format=2)
        newer = wire.sign(entry, rig.fleet.deploy_key(), rig.fleet.id, "cam-1")
        session.publish(peer, Channel.DESIRED, wire.encode(Desired((), (newer,))))
        with pytest.raises(EdgeError, match="Upgrade edgeship"):
            session.wait(lambda: False, 30)


def test_a_clone_that_names_another_devices_key_is_not_approved(rig, monkeypatch):
    rig.enrol()
    applicant = Applicant("pi-1", "pi", "rpi", {}, "", "", "")
    answer = Discovered(applicant, find_device(rig.fleet, "cam-1").key, Grant("pi", JOIN, A))
    monkeypatch.setattr(approval, "discover_clones", lambda *_: {"pi-1": answer})
    assert host_tools.approve_devices(everyone=True).approved == ()
