"""What was asked for outlasts the broker's memory, and a restored home catches up."""

import shutil

import pytest

import host_tools
from host_tools.connection.routes import connect
from host_tools.enrolment.keys import add_key, list_keys, replace_keys, revoke_key
from host_tools.fleet.devices import find_device
from host_tools.fleet.home import Fleet
from host_tools.monitoring.status import device_status as device_status_of
from sdk.base.progress import ignore_progress
from sdk.errors import TrustError
from sdk.protocol.messages import Entry
from tests.processes import eventually
from tests.released import as_released, upgrade
from tests.system.rig import deploy

NAME = "sim-0001"


def lose_the_broker(rig):
    rig.mosquitto.kill()
    rig.mosquitto.start()


def device_status():
    return host_tools.status().devices[0]


def states():
    return {each.model: each.state for each in device_status().models}


def back_up(rig):
    """Gives the function that restores the home, on a broker that has lost its state."""
    shutil.copytree(rig.fleet.folder, rig.folder / "backup")

    def restore():
        lose_the_broker(rig)
        shutil.rmtree(rig.fleet.folder)
        shutil.copytree(rig.folder / "backup", rig.fleet.folder)

    return restore


def keys_listed():
    return {each.name: each.revoked for each in list_keys().keys}


@pytest.fixture
def impatient(monkeypatch):
    """Commands do not wait for a device of which the broker knows nothing."""
    monkeypatch.setattr("host_tools.connection.session.session.Session.greet.__defaults__", (0.3,))


def test_a_rollback_and_a_removal_outlast_the_broker(rig, impatient):
    fleet = rig.simulate(1, target="rpi")
    good = host_tools.deploy(rig.bundle(2, target="rpi")).version
    bad = rig.bundle(3, target="rpi")
    for name in ("scaler", "other"):
        assert host_tools.deploy(bad, name=name).succeeded
    fleet.stop()
    host_tools.rollback("scaler", timeout=0.1)
    host_tools.remove("other", timeout=0.1)
    rig.mosquitto.kill()
    assert states() == {"scaler": "pending", "other": "pending"}
    rig.mosquitto.start()
    assert states() == {"scaler": "pending", "other": "pending"}
    fleet.start()
    eventually(lambda: fleet.versions("other") == {NAME: None})
    eventually(lambda: states() == {"scaler": "active"})
    assert fleet.versions()[NAME][:8] == good


def test_a_restored_home_learns_the_keys_from_a_device_before_it_revokes(rig, impatient, tmp_path):
    rig.simulate(1, target="rpi")
    add_key("ci", tmp_path / "ci.key")
    restore = back_up(rig)
    add_key("colleague", tmp_path / "colleague.key")
    eventually(lambda: device_status().online)
    restore()
    eventually(lambda: device_status().online)
    assert revoke_key("ci").unpublished is None
    assert keys_listed() == {"owner": False, "colleague": False, "ci": True}
    fleet = Fleet.open()
    with connect(fleet, [find_device(fleet, NAME)], ignore_progress) as session:
        assert session.peers[NAME].report.keys == fleet.trust.chain


@pytest.mark.full
def test_a_revocation_that_a_device_refuses_is_a_failure(rig, impatient, monkeypatch, tmp_path):
    monkeypatch.setattr("host_tools.connection.key_uptake._CONFIRM_SECONDS", 2)
    fleet = rig.simulate(1, target="rpi")
    add_key("ci", tmp_path / "ci.key")
    restore = back_up(rig)
    assert replace_keys().unpublished is None
    fleet.stop()
    restore()
    assert f"Offline, and told on connecting: {NAME}." in revoke_key("ci").notes
    fleet.start()
    eventually(lambda: f"has not taken hold on {NAME}" in (revoke_key("ci").unpublished or ""))


@pytest.mark.full
def test_a_home_that_an_old_agent_cannot_bring_up_to_date_says_so(rig, impatient, tmp_path):
    agent = as_released(rig.enrol()).start().wait_until_connected()
    restore = back_up(rig)
    add_key("colleague", tmp_path / "colleague.key")
    assert deploy(rig.bundle(2)).state == "active"
    restore()
    eventually(lambda: "This EDGE_HOME is behind" in (device_status().home_behind or ""))
    outcome = deploy(rig.bundle(3))
    assert (outcome.state, "is behind" in outcome.reason) == ("pending", True)
    with pytest.raises(TrustError, match="is behind"):
        add_key("ci", tmp_path / "ci.key")

    upgrade(agent)
    eventually(lambda: device_status().home_behind is None)
    assert keys_listed() == {"owner": False, "colleague": False}
    assert deploy(rig.bundle(3)).state == "active"


@pytest.mark.full
@pytest.mark.parametrize("old_agent", [False, True])
def test_more_removals_than_fit_a_message_are_carried_out_and_leave_no_trace(rig, old_agent):
    agent = (as_released(rig.enrol()) if old_agent else rig.enrol()).start()
    agent.wait_until_connected()
    with connect(rig.fleet, [find_device(rig.fleet, "cam-1")], ignore_progress) as session:
        peer = session.peers["cam-1"]
        with pytest.MonkeyPatch.context() as stalled:
            stalled.setattr(session, "publish", lambda *_, **__: False)
            for number in range(400):
                session.assign(peer, Entry(f"exp-{number}", 0, None))
        assert session.wait(lambda: bool(peer.report and peer.report.models), 300)
        assert device_status_of(peer, None).models == ()
        assert session.wait(lambda: not peer.entries_to_save(), 300)
    assert deploy(rig.bundle(2)).state == "active"
    assert states() == {"scaler": "active"}
    with connect(rig.fleet, [find_device(rig.fleet, "cam-1")], ignore_progress) as session:
        peer = session.peers["cam-1"]
        assert len(peer.retained.entries) == 1
        assert old_agent or len(peer.report.models) == 2
