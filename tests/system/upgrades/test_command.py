"""`edge device upgrade`, with Mosquitto and real agents under the launcher."""

import zipfile

import pytest

import host_tools
from host_tools.fleet.home import Fleet
from sdk.errors import EdgeError, InputError, TrustError
from sdk.version import VERSION
from tests.blob_servers import WebStore
from tests.launched import CRASHES, LaunchedAgent, agent_wheel
from tests.processes import Hub, eventually
from tests.released import as_released
from tests.system.rig import deploy
from tests.tools import edge, edge_json
from tests.wheels import write_wheel


def launched(rig, name="cam-1"):
    agent = LaunchedAgent(rig.enrol(name).config, rig.folder)
    rig.callback(agent.stop)
    return agent.start().wait_until_connected()


def upgrade(*wheels, **options):
    result = host_tools.upgrade_devices(wheels=wheels, confirm=True, timeout=300, **options)
    return result, {each.name: each.state for each in result.devices}


def needing(wheel, requirement):
    """Give the agent in `wheel` one more requirement."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    line = f"Requires-Dist: {requirement}\nRequires-Dist: ".encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            is_about = name.endswith("/METADATA")
            archive.writestr(name, data.replace(b"Requires-Dist: ", line, 1) if is_about else data)
    return wheel


def test_an_agent_gets_the_wheel_that_it_lacks_and_is_then_left_alone(rig):
    launched(rig)
    folder = rig.folder / "wheels"
    folder.mkdir()
    assert upgrade(folder)[1] == {"cam-1": "current"}
    new = needing(agent_wheel(rig.folder, "9.0", append="import novelty"), "novelty>=2")
    [refused] = upgrade(new, folder)[0].devices
    assert refused.state == "refused" and "No wheel of novelty>=2" in refused.reason

    write_wheel(folder, "novelty", "2")
    result, states = upgrade(new, folder)
    assert result.succeeded and states == {"cam-1": "active"}, result
    [device] = host_tools.status().devices
    assert (device.agent, device.upgrade, device.models) == ("9.0", None, ())
    assert upgrade(new, folder)[1] == {"cam-1": "current"}
    result, states = upgrade(folder)
    assert (result.agent, result.rollout, states) == (VERSION, None, {"cam-1": "newer"})
    told = [(it.action, it.model, it.key, it.meta) for it in host_tools.history().events]
    assert told == [(it, None, "owner", {"agent": "9.0"}) for it in ("upgraded", "upgrade")]


@pytest.mark.full
def test_a_failed_agent_fails_the_command_and_shows_until_the_next_upgrade(rig):
    launched(rig)
    deploy(rig.bundle(2))
    broken = agent_wheel(rig.folder, "9.0", append=CRASHES)
    shown = edge("device", "upgrade", "cam-1", "--wheels", broken, status=1).stdout
    assert "cam-1: the new agent FAILED, and the old one is back" in shown
    assert "this agent is broken" in shown
    status = edge("status").stdout
    assert f"Agent {VERSION}, upgrade failed: cam-1" in status and "this agent is broken" in status
    assert "@agent" not in status + edge("rollback", "absent", "--device", "cam-1", status=2).stderr
    assert f"{VERSION}, upgrade failed" in edge("device", "list").stdout

    # The agent that it runs is the one that is wanted, so the failure is history.
    assert upgrade(rig.folder)[1] == {"cam-1": "current"}
    eventually(lambda: host_tools.status().devices[0].upgrade is None)
    store = rig.enter_context(WebStore())
    host_tools.init(blobs=store.url)
    result = edge_json("device", "upgrade", "--wheels", agent_wheel(rig.folder, "9.1"))
    assert [(it["state"], it["agent"]) for it in result["devices"]] == [("active", "9.1")]
    assert len(store.headers("Host")) > 2
    [device] = host_tools.status().devices
    assert [(each.model, each.state) for each in device.models] == [("scaler", "active")]
    told = [each for each in host_tools.history().events[::-1] if each.model is None]
    assert [(each.action, each.meta.get("agent")) for each in (*told[:2], *told[-2:])] == [
        ("upgrade", "9.0"),
        ("rolled_back", "9.0"),
        ("upgrade", "9.1"),
        ("upgraded", "9.1"),
    ]
    assert "this agent is broken" in told[1].reason


@pytest.mark.full
def test_the_hub_upgrades_a_device_that_returns_and_old_agents_are_named(rig, monkeypatch):
    monkeypatch.setattr("host_tools.connection.hub.client._FIRST_ANSWER_SECONDS", 90)
    away = launched(rig, "away")
    as_released(rig.enrol("released")).start().wait_until_connected()
    rig.device("plain")
    rig.enrol("unseen")
    behind = {it.name: it.agent_behind for it in host_tools.status().devices}
    assert behind == {"away": False, "plain": False, "released": True, "unseen": False}
    away.stop()
    new = agent_wheel(rig.folder, "9.0")
    with as_released(Hub(rig.folder)), pytest.raises(EdgeError, match="The hub is too old"):
        upgrade(new)

    (rig.folder / "hub.toml").unlink()
    rig.enter_context(Hub(rig.folder))
    result, states = upgrade(new)
    assert states == dict.fromkeys(behind, "refused") | {"away": "pending"}
    assert result.served_later and not result.succeeded
    for each in result.devices[1:3]:
        assert f"`edge device add {each.name}` once more" in each.reason
    assert host_tools.list_devices().devices[0].upgrade.state == "pending"
    away.start()
    eventually(lambda: (record := away.upgrades.read()) and record.confirmed)
    assert upgrade(new, names=["away"])[0].succeeded


def test_what_cannot_work_is_refused_before_any_device_is_asked(rig, tmp_path, monkeypatch):
    rig.enrol("cam-1")
    rig.enrol("cam-2")
    refusals = {
        "'local' is this computer": {"names": ["local"]},
        "but not both": {"names": ["cam-1"], "tags": {"site": "north"}},
        "absent.whl is neither": {"wheels": [tmp_path / "absent.whl"]},
        "--canary is 0": {"canary": 0},
        "Add --yes to go ahead, or name them.": {
            "wheels": [write_wheel(tmp_path, "edgeship", "9")]
        },
    }
    for words, options in refusals.items():
        with pytest.raises(InputError, match=words):
            host_tools.upgrade_devices(**options)
    key = host_tools.add_key("ci", tmp_path / "ci.key").path
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "ci"))
    monkeypatch.setenv("EDGE_KEY_FILE", str(key))
    with pytest.raises(TrustError, match=r"'ci' has no right to upgrade.*--upgrade"):
        host_tools.upgrade_devices(["cam-1"])
    assert not list(Fleet.open().folder.glob("versions/*"))
