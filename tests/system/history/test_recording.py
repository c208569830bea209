"""The history of a fleet without a hub: Mosquitto, and agents that are real or simulated."""

import time
from datetime import UTC, datetime

import pytest

import host_tools
from host_tools.enrolment.keys import revoke_key
from host_tools.fleet.devices import unregister
from host_tools.monitoring.history import history
from sdk.errors import InputError
from tests.processes import edge_agent, eventually
from tests.released import as_released, upgrade
from tests.system.rig import deploy
from tests.tools import edge, edge_json


def story(*arguments, **options):
    """Oldest first: each event's action, short version and key."""
    events = history(*arguments, **options).events[::-1]
    return [(each.action, each.version and each.version[:8], each.key) for each in events]


def ran(at, **options):
    return {
        each.device: each.version and each.version[:8] for each in history(at=at, **options).running
    }


def now():
    return datetime.now(UTC)


def test_every_kind_of_request_is_told_with_its_key_and_what_came_of_it(rig, operator):
    fleet = rig.simulate(1)
    on = {"devices": fleet.names}

    def send(factor, meta=None, **options):
        bundle = rig.bundle(factor, metadata=meta or {}, **options.pop("bundle", {}))
        return host_tools.deploy(bundle, timeout=300, **on, **options).version

    with operator("ci"):
        first = send(2, {"commit": "4f2a", "author": "the file"}, bundle={"meta_keys": ("commit",)})
    revoke_key("ci")
    second = send(3, shadow=True)
    host_tools.promote("scaler", **on)
    between = now()
    host_tools.rollback("scaler", **on)
    breaking = send(4, bundle={"input_name": "z"})
    failing = send(5)
    fleet.call(bad_version=failing)
    eventually(lambda: fleet.versions()[fleet.names[0]].startswith(first))
    host_tools.remove("scaler", **on)

    assert story("scaler") == [
        ("deploy", first, "ci"),
        ("activated", first, "ci"),
        ("shadow", second, "owner"),
        ("shadowed", second, "owner"),
        ("promote", second, "owner"),
        ("activated", second, "owner"),
        ("shadow_ended", None, None),
        ("rollback", first, "owner"),
        ("activated", first, "owner"),
        ("deploy", breaking, "owner"),
        ("rejected", breaking, "owner"),
        ("deploy", failing, "owner"),
        ("activated", failing, "owner"),
        ("rolled_back", first, None),
        ("remove", None, "owner"),
        ("removed", None, "owner"),
    ]
    events = history().events[::-1]
    assert [number for number, each in enumerate(events) if each.shadow] == [2, 3, 6]
    assert events[0].meta == events[7].meta == {"commit": "4f2a"}
    assert "break apps" in events[10].reason and "NaN" in events[13].reason
    assert ran(between) == {"sim-0001": second}
    assert ran("now") == {}
    with pytest.raises(InputError, match="Did you mean 'scaler'"):
        history("scalar")
    with pytest.raises(InputError, match="no device 'sim-1'"):
        history(devices=["sim-1"])


def test_an_offline_device_switches_later_and_keeps_its_past_once_removed(rig):
    fleet = rig.simulate(5)
    away, on = fleet.names[:1], {"devices": fleet.names}
    first, second = (host_tools.deploy(rig.bundle(it), **on).version for it in (2, 3))
    fleet.stop(away)
    host_tools.rollback("scaler", min_active=4, **on)
    meanwhile = now()
    fleet.start(away)
    eventually(lambda: fleet.versions()[away[0]].startswith(first))
    eventually(lambda: ran("now", devices=away) == {away[0]: first})

    [late] = history(at=meanwhile, devices=away).running
    assert (late.version[:8], late.asked[:8], late.certain) == (second, first, True)
    assert set(ran(meanwhile).values()) == {first, second}
    lines = edge("history", "scaler").stdout.splitlines()
    assert sum("deploy" in line and "5 devices" in line for line in lines) == 2

    unregister(rig.fleet, away[0])
    rig.mosquitto.kill()
    offline = edge_json("history", "--device", away[0], "--limit", "5")
    assert (len(offline["events"]), offline["more"], offline["from_hub"]) == (5, True, False)
    assert offline["events"][0]["action"] == "retired"
    assert "this computer's copy" in offline["notes"][0]
    assert away[0] in ran(meanwhile) and away[0] not in ran("now")


@pytest.mark.full
def test_what_a_device_does_with_nobody_listening_gets_its_own_time(rig, agent):
    deploy(rig.bundle(2))
    spans = []
    for factor in (3, 4):
        began = now()
        edge_agent("load", rig.bundle(factor), "--config", agent.config_path)
        spans.append((began, now()))
    agent.kill()
    time.sleep(1.5)

    loaded = history().events[1::-1]
    assert [(each.action, each.exact, each.key) for each in loaded] == [("loaded", True, None)] * 2
    for event, (began, ended) in zip(loaded, spans, strict=True):
        assert began <= event.time and (event.time - ended).total_seconds() < 1.4


@pytest.mark.full
def test_the_local_device_has_a_history(rig):
    version = host_tools.deploy(rig.bundle(2), devices=["local"], timeout=300).version
    assert story(devices=["local"]) == [
        ("deploy", version, "owner"),
        ("activated", version, "owner"),
    ]


@pytest.mark.full
def test_an_old_agent_is_recorded_as_far_as_its_reports_go(rig):
    agent = as_released(rig.enrol()).start().wait_until_connected()
    bundle = rig.bundle(2, metadata={"commit": "4f2a"})  # Its entry has a field that is new.
    version = host_tools.deploy(bundle, devices=["cam-1"], timeout=300).version
    told = [("deploy", version, "owner"), ("activated", version, "owner")]
    assert story() == told
    assert "cam-1 is too old to record" in history().notes[0]

    upgrade(agent).wait_until_connected(2)
    eventually(lambda: not history().notes)
    assert story("scaler") == told
