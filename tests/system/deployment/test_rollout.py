"""Staged rollouts through Mosquitto: to simulated devices, and to real agents with a real app."""

import json
import sys
from collections import Counter

import pytest

import host_tools
from host_tools.cli.output import PlainConsole
from host_tools.cli.views.deploy import render_deployment, render_withdrawal
from host_tools.fleet.order_store import read_orders
from sdk.bundle.archive import open_bundle
from sdk.errors import InputError
from tests.processes import Process, eventually
from tests.serving import nan_on_negatives
from tests.system.ci_job import become_ci_job
from tests.tools import edge, edge_json


def version_of(bundle):
    with open_bundle(bundle) as opened:
        return opened.version


def roll_out(bundle, **options):
    defaults = {"canary": "10%", "soak": 0.5, "min_calls": 20, "timeout": 120, "confirm": True}
    return host_tools.deploy(bundle, **{**defaults, **options})


def states(result):
    return dict(Counter(device.state for device in result.devices))


def shown(render, result, capsys):
    render(PlainConsole(), result)
    return capsys.readouterr().out


def interrupt_at(text):
    def progress(said):
        if text in said:
            raise KeyboardInterrupt

    return progress


@pytest.fixture
def fleet(rig):
    """Twelve devices on a good version, of which the last two have gone offline."""
    devices = rig.simulate(12, target="rpi")
    first = rig.bundle(2, target="rpi")
    assert host_tools.deploy(first, confirm=True, max_threads=2).succeeded
    devices.good, devices.away = version_of(first), devices.names[-2:]
    devices.stop(devices.away)
    return devices


def test_a_stopped_rollout_restores_the_canarys_options_and_a_good_one_reaches_all(rig):
    fleet = rig.simulate(2, target="rpi")
    good, bad, better = (rig.bundle(factor, target="rpi") for factor in (2, 3, 4))
    assert host_tools.deploy(good, confirm=True, max_threads=1).succeeded
    fleet.keep_calling(bad_version=version_of(bad))

    stopped = roll_out(bad, canary=1, max_threads=2)
    assert states(stopped) == {"rolled_back": 1, "held_back": 1}
    assert [(each.version, each.max_threads) for each in fleet.active().values()] == [
        (version_of(good), 1)
    ] * 2
    [canary] = [each.name for each in stopped.devices if each.state == "rolled_back"]
    told = host_tools.history(devices=[canary], at="now")
    asked = [each for each in told.events if each.action in ("deploy", "rollback")]
    assert [(each.action, each.version) for each in asked] == [
        ("rollback", version_of(good)),
        ("deploy", version_of(bad)),
        ("deploy", version_of(good)),
    ]
    assert asked[0].reason.startswith("The rollout was stopped.") and "NaN" in asked[0].reason
    assert ("activated", version_of(bad)) in [(each.action, each.version) for each in told.events]
    assert [(each.version, each.key) for each in told.running] == [(version_of(good), "owner")]

    assert roll_out(better, canary=1).rollout.waves == (1, 1)
    assert set(fleet.versions().values()) == {version_of(better)}


def test_a_bad_canary_is_taken_back_and_a_good_one_resumes_from_an_empty_home(
    rig, fleet, monkeypatch, capsys
):
    bad, better = rig.bundle(3, target="rpi"), rig.bundle(4, target="rpi")
    fleet.keep_calling(bad_version=version_of(bad))
    stopped = roll_out(bad, min_active=0)
    assert states(stopped) == {"rolled_back": 1, "held_back": 11}
    assert (stopped.rollout.state, stopped.succeeded) == ("stopped", False)
    text = shown(render_deployment, stopped, capsys)
    assert "11 held back" in text
    assert "STOPPED" in text
    assert "It gave NaN" in text
    fleet.start(fleet.away[:1])
    eventually(lambda: sum(each.online for each in host_tools.status(target="rpi").devices) == 11)
    assert set(fleet.versions().values()) == {fleet.good}

    with pytest.raises(KeyboardInterrupt, match="The rollout stays at 8 of 12 devices"):
        roll_out(better, progress=interrupt_at("wave 2: watching"))
    assert Counter(fleet.versions().values()) == {version_of(better): 8, fleet.good: 4}
    become_ci_job(rig, monkeypatch)
    said = []
    done = roll_out(better, min_active="90%", progress=said.append)
    assert not any("wave 1" in each for each in said)
    assert (done.rollout.waves, done.rollout.resumed, done.succeeded) == ((2, 6, 4), True, True)
    assert states(done) == {"active": 11, "pending": 1}

    fleet.start(fleet.away[1:])
    again = roll_out(better)
    assert (states(again), again.rollout.waves) == ({"active": 12}, (2, 6, 4))
    back = host_tools.rollback("scaler", target="rpi", confirm=True)
    assert set(fleet.versions().values()) == {fleet.good}
    text = shown(render_withdrawal, back, capsys)
    assert "12 active" in text
    assert len(text.splitlines()) < 6


@pytest.mark.full
def test_without_calls_nothing_passes_and_a_late_failure_is_found_on_resuming(rig, fleet):
    bundle = rig.bundle(3, target="rpi")
    idle = roll_out(bundle, canary=3, timeout=15)
    assert states(idle) == {"active": 3, "held_back": 9}
    assert (idle.rollout.state, idle.succeeded) == ("unfinished", False)
    assert "0 of the 20 calls" in idle.rollout.reason

    failing, asleep, _ = (each.name for each in idle.devices if each.state == "active")
    fleet.stop([asleep])
    fleet.call(names=[failing], bad_version=version_of(bundle))
    eventually(lambda: fleet.versions()[failing] == fleet.good)
    stopped = roll_out(bundle, canary=3)
    assert states(stopped) == {"rolled_back": 2, "pending": 1, "held_back": 9}
    assert failing in stopped.rollout.reason
    fleet.start([asleep])
    eventually(lambda: set(fleet.versions().values()) == {fleet.good})
    needless = host_tools.rollback("scaler", confirm=True)
    assert (len(needless.devices), needless.untouched) == (3, 9)
    assert set(fleet.versions().values()) == {fleet.good}

    retried = roll_out(bundle, canary=3, min_calls=0, min_active=10)
    assert (retried.succeeded, retried.rollout.resumed) == (True, False)


@pytest.mark.full
def test_a_canary_vouches_only_for_its_selection_and_a_first_version_is_removed(rig):
    fleet = rig.simulate(8, target="rpi", tags=lambda number: {"lab": str(number < 3)})
    bundle = rig.bundle(2, target="rpi")
    assert roll_out(bundle, tags={"lab": "True"}, min_calls=0).succeeded
    fleet.keep_calling(bad_version=version_of(bundle))
    stopped = roll_out(bundle)
    assert states(stopped) == {"active": 2, "rolled_back": 1, "held_back": 5}
    assert [name for name, held in fleet.versions().items() if held] == fleet.names[:2]


@pytest.mark.full
def test_a_rollout_yields_to_a_rollback_which_spares_the_rest(rig, fleet):
    bundle, undone = rig.bundle(3, target="rpi"), []

    def roll_back_by_hand(said):
        if "calls" in said and not undone:
            undone.append(host_tools.rollback("scaler", target="rpi"))

    result = roll_out(bundle, progress=roll_back_by_hand)
    assert "another command" in result.rollout.reason
    assert states(result) == {"superseded": 1, "held_back": 11}
    assert (states(undone[0]), undone[0].untouched) == ({"active": 1}, 11)
    again = host_tools.rollback("scaler")
    assert (again.already_back, again.untouched) == (1, 11)
    assert set(fleet.versions().values()) == {fleet.good}


@pytest.mark.full
def test_a_rollout_that_passed_with_canaries_alone_is_rolled_back_as_any_deployment(rig):
    rig.simulate(2, target="rpi", tags=lambda number: {"n": str(number)})
    good = host_tools.deploy(rig.bundle(2, target="rpi"), confirm=True).version
    passed = roll_out(rig.bundle(3, target="rpi"), tags={"n": "1"}, min_calls=0)
    assert (passed.succeeded, passed.rollout.waves) == (True, (1,))
    back = host_tools.rollback("scaler", confirm=True)
    assert (back.untouched, back.versions["sim-0001"]) == (0, good)
    assert {each.given.entry.version[:8] for each in read_orders(rig.fleet)} == {good}


@pytest.mark.full
def test_min_active_decides_the_exit_status_and_nothing_is_sent_unconfirmed(rig, fleet):
    bundle, heard = rig.bundle(3, target="rpi"), []
    with pytest.raises(InputError, match="Not confirmed"):
        host_tools.deploy(bundle, announce=heard.append, confirm=lambda question: not heard)
    assert (heard[0].devices, heard[0].online, heard[0].source) == (12, 10, "host")
    assert "edge hub" in edge("deploy", bundle, "--yes", "--detach", status=2).stderr
    assert set(fleet.versions().values()) == {fleet.good}

    enough = edge("deploy", bundle, "--yes", "--min-active", "80%")
    assert "to 12 devices (2 offline), from this computer" in enough.stderr
    assert "2 pending" in enough.stdout
    assert "No hub or blob store" in enough.stdout
    short = edge("deploy", bundle, "--yes", "--min-active", 11, "--timeout", 1, "--json", status=1)
    assert len(json.loads(short.stdout)["devices"]) == 12

    rig.enrol("new", "rpi")
    host_tools.deploy(bundle, confirm=True, min_active=10)
    back = host_tools.rollback("scaler", confirm=True, min_active=10)
    assert (back.succeeded, len(back.versions)) == (True, 13)
    assert set(back.versions.values()) == {fleet.good[:8]}
    assert "10 removed" in edge("remove", "scaler", "--yes", "--min-active", 10).stdout


APP = """
import time, numpy, sdk
model = sdk.load("scaler")
print("started", flush=True)
while True:
    model.infer(-numpy.ones((1, 4), "float32"))
    time.sleep(0.05)
"""


@pytest.mark.full
def test_a_model_that_goes_bad_on_live_inputs_never_reaches_the_other_nine(rig):
    agents = [rig.enrol(f"cam-{number}", "rpi").start() for number in range(10)]
    for agent in agents:
        agent.wait_until_connected()
    good = rig.bundle(2, target="rpi")
    bad = rig.bundle(3, target="rpi", variants=nan_on_negatives(3))
    assert host_tools.deploy(good, confirm=True, timeout=500).succeeded
    for agent in agents:
        command, store = [sys.executable, "-c", APP], {"EDGE_STORE": agent.config.store}
        app = rig.enter_context(Process(command, agent.log_path.with_suffix(".app"), store))
        eventually(lambda: "started" in app.log)  # noqa: B023

    result = edge_json("deploy", bad, "--canary", "10%", "--yes", status=1)
    assert result["rollout"]["state"] == "stopped"
    assert "It gave NaN" in result["rollout"]["reason"]
    outcomes = {device["name"]: device["state"] for device in result["devices"]}
    assert Counter(outcomes.values()) == {"rolled_back": 1, "held_back": 9}
    for agent in agents:
        assert agent.store.pointer("scaler").active.version == version_of(good)
        was_canary = outcomes[agent.config.name] == "rolled_back"
        assert (f"{result['version']} is active" in agent.log) == was_canary
