"""The waves of an upgrade, with simulated devices."""

from collections import Counter

import pytest
from msgspec.structs import replace

import host_tools
from host_tools.connection.session.peer import Peer
from host_tools.fleet.devices import read_device
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import read_secret
from sdk.base.formats import AGENT
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.protocol.entries import sign_entry
from sdk.protocol.messages import Entry
from sdk.version import VERSION
from tests.launched import LaunchedAgent
from tests.processes import eventually
from tests.simulation.upgrades import FAIL, HANG, PASS
from tests.tools import edge
from tests.wheels import write_wheel


@pytest.fixture
def upgrade(tmp_path):
    def run(number="9.0", **options):
        if not (path := tmp_path / f"edgeship-{number}-py3-none-any.whl").exists():
            write_wheel(tmp_path, "edgeship", number)
        options = {"soak": 0, "timeout": 60, **options}
        return host_tools.upgrade_devices(wheels=[path], confirm=True, **options)

    return run


def states(result):
    return Counter(each.state for each in result.devices)


def named(result, state):
    return [each.name for each in result.devices if each.state == state]


def upgrade_of(devices):
    [device] = host_tools.status(devices=devices.names).devices
    return device.upgrade


def interrupt_at(words):
    def progress(text):
        if words in text:
            raise KeyboardInterrupt

    return progress


def test_a_failed_canary_stops_the_rest_and_a_repeat_retries_and_resumes(rig, upgrade):
    devices = rig.simulate(6, launched=True)
    devices.end_trials(FAIL)
    result = upgrade()
    assert states(result) == {"rejected": 1, "held_back": 5} and not result.succeeded
    assert result.rollout.state == "stopped" and "does not work here" in result.rollout.reason
    shown = {it.name: str(it.upgrade) for it in host_tools.status().devices if it.upgrade}
    failure = "The upgrade to agent 9.0 is rejected. The new agent does not work here."
    assert shown == dict.fromkeys(named(result, "rejected"), failure)

    devices.end_trials(PASS)
    with pytest.raises(KeyboardInterrupt):
        upgrade(soak=200, progress=interrupt_at("watching the health of 1"))
    resumed = upgrade()
    assert named(resumed, "current") == named(result, "rejected")
    assert (resumed.rollout.resumed, resumed.rollout.waves) == (True, (1, 3, 2))
    assert resumed.succeeded and states(resumed) == {"current": 1, "active": 5}
    again = upgrade()
    assert again.succeeded and again.rollout is None


@pytest.mark.full
def test_each_kind_is_tried_early_and_a_stop_cancels_what_is_unfinished(rig, upgrade):
    pis = rig.simulate(12, launched=True, prefix="pi", target="rpi")
    jetsons = rig.simulate(1, launched=True, prefix="jetson", target="jetson")
    pis.end_trials(HANG)
    jetsons.end_trials(FAIL)
    result = upgrade(canary=2)
    assert named(result, "rejected") == jetsons.names and result.rollout.waves == (2,)
    pis.end_trials(PASS)
    assert [it.name for it in host_tools.status().devices if it.upgrade] == jetsons.names
    result = upgrade(max_failures=1)
    assert result.rollout.state == "passed" and not result.succeeded
    assert states(result) == {"active": 12, "rejected": 1}


@pytest.mark.full
def test_a_canary_that_never_comes_back_stops_the_rollout(rig, upgrade, monkeypatch):
    devices = rig.simulate(3, launched=True)
    devices.end_trials(HANG)
    assert upgrade(timeout=3).rollout.state == "unfinished"
    [canary] = [it.name for it in host_tools.status().devices if it.upgrade]
    devices.stop([canary])
    monkeypatch.setattr("host_tools.upgrade.waves.MAX_UPGRADE_SILENCE_SECONDS", 2)
    result = upgrade()
    assert result.rollout.state == "stopped" and result.rollout.waves == (1,)
    assert f"{canary}: It has not come back" in result.rollout.reason


@pytest.mark.full
def test_offline_devices_wait_for_a_canary_and_no_older_host_takes_their_upgrade(rig, upgrade):
    devices = rig.simulate(3, launched=True)
    eventually(lambda: all(it.agent for it in host_tools.status().devices))
    devices.stop()
    result = upgrade()
    assert states(result) == {"held_back": 3} and "no device is online" in result.rollout.reason
    devices.start(devices.names[:1])
    assert states(upgrade()) == {"active": 1, "pending": 2}
    assert states(upgrade("8.0", names=devices.names[1:])) == {"newer": 2}
    assert ", upgrade pending: sim-0002" in edge("status").stdout
    devices.start(devices.names[1:])
    assert upgrade().succeeded


def test_a_failure_in_the_last_wave_spares_the_offline_devices(rig, upgrade):
    good = rig.simulate(1, launched=True, prefix="good")
    assert upgrade().succeeded
    bad, away = (rig.simulate(1, launched=True, prefix=name) for name in ("bad", "away"))
    eventually(lambda: all(it.agent for it in host_tools.status().devices))
    away.stop()
    bad.end_trials(FAIL)
    result = upgrade(canary="100%")
    assert (result.rollout.state, named(result, "held_back")) == ("stopped", away.names)
    assert upgrade_of(away).state == "held_back"

    # No canary is left, but `good` shows that the build works.
    result = upgrade(max_failures=1)
    assert (result.rollout.state, named(result, "pending")) == ("passed", away.names)
    assert named(result, "current") == good.names

    assert f"{away.names[0]}: no answer yet" in edge("device", "upgrade", "--cancel").stdout
    assert upgrade_of(away) is None and upgrade_of(bad).state == "rejected"
    assert not host_tools.cancel_upgrades().devices
    bad.stop()
    assert named(upgrade(), "pending") == away.names + bad.names


@pytest.mark.full
def test_a_pending_upgrade_is_cancelled_and_is_never_taken_for_a_model(rig, upgrade):
    devices = rig.simulate(1, launched=True)
    devices.end_trials(HANG)
    assert states(upgrade(timeout=2)) == {"pending": 1}
    for shown in (host_tools.status(), host_tools.history(), host_tools.list_devices()):
        assert AGENT not in repr(shown)
    for function in (host_tools.remove, host_tools.rollback, host_tools.promote):
        with pytest.raises(InputError):
            function(AGENT, devices=devices.names)
    [cancelled] = host_tools.cancel_upgrades(devices.names).devices
    assert cancelled.confirmed and upgrade_of(devices) is None
    devices.end_trials(PASS)
    assert states(upgrade()) == {"active": 1}


@pytest.mark.full
def test_status_tells_builds_of_one_version_apart(rig, upgrade):
    rig.simulate(1, launched=True)
    assert upgrade(VERSION).succeeded
    rig.enter_context(LaunchedAgent(rig.enrol().config, rig.folder)).wait_until_connected()
    shown = edge("status").stdout
    assert f"Agent {VERSION}: cam-1" in shown and f"Agent {VERSION}, another build: sim-" in shown


def test_an_entry_from_a_key_without_the_right_displaces_no_upgrade(rig, tmp_path):
    """Hosts and the hub merge entries with the same `Peer`."""
    keys = {}
    for name, may in (("release", True), ("ci", False)):
        path = host_tools.add_key(name, tmp_path / name, upgrade=may).path
        keys[name] = SigningKey(read_secret(path).private_key)
    rig.enrol()
    trust, peer = Fleet.open().trust, Peer(read_device(rig.fleet, "cam-1"))
    entry = Entry(AGENT, 0, "a" * 64)
    real = sign_entry(entry, None, 1, trust, keys["release"], "cam-1")
    later = sign_entry(replace(entry, version=None), real, 2, trust, keys["ci"], "cam-1")
    peer.learn([real.signed, later.signed], trust)
    assert peer.desired(trust).entries == (real.signed,)
