"""How a shadow is installed, replaced, promoted and dropped, with real agents and a real broker."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

import host_tools
import sdk
from sdk.errors import EdgeError, InputError, ModelNotFoundError
from sdk.setup.device_config import read_config
from tests.bundles import X
from tests.processes import Agent, Hub, edge_agent, eventually
from tests.release_bundles import make_release
from tests.released import as_released, run_released, upgrade
from tests.system.ci_job import become_ci_job
from tests.system.deployment.test_old_devices import released
from tests.system.rig import deploy, factor_served, model_status
from tests.tools import edge, edge_json

SHADOW, NORTH = "scaler@shadow", {"site": "north"}
OLD_APP = "import sdk; print(sdk.load('scaler').infer([[1, 2, 3, 4]]).item(0))"


def shade(bundle, **options):
    return host_tools.deploy(bundle, **{"devices": ["cam-1"], "shadow": True, **options})


def held(agent, name=SHADOW):
    pointer = agent.store.pointer(name)
    return pointer and pointer.active.version[:8]


def test_a_promotion_needs_no_files_and_no_race_and_can_be_rolled_back(rig, agent, monkeypatch):
    deploy(rig.bundle(2))
    result = shade(rig.bundle(3))
    assert (result.succeeded, result.devices[0].state, factor_served()) == (True, "shadow", 2)
    assert (model_status().state, model_status().shadow.version) == ("active", result.version)
    with pytest.raises(EdgeError):
        sdk.load(SHADOW)
    race = agent.store.pointer(SHADOW).active.race
    printed = edge_agent("status", "--json", "--config", agent.config_path).stdout
    [own] = json.loads(printed)["models"]
    assert (own["model"], own["shadow"]["version"]) == ("scaler", result.version)

    become_ci_job(rig, monkeypatch)
    with pytest.raises(InputError, match=f"is {result.version}, and --version is '0'"):
        host_tools.promote("scaler", version="0")
    [outcome] = host_tools.promote("scaler", version=result.version).devices
    assert (outcome.state, factor_served(), model_status().shadow) == ("active", 3, None)
    assert (agent.store.pointer("scaler").active.race, held(agent)) == (race, None)
    assert outcome.bytes_received < 3000  # The entry itself.
    with pytest.raises(InputError, match="'scaler' has no shadow on any"):
        host_tools.promote("scaler")
    assert host_tools.rollback("scaler").succeeded
    assert factor_served() == 2


@pytest.mark.full
def test_each_way_to_end_a_shadow(rig, agent):
    first = host_tools.deploy(rig.bundle(2), devices=["cam-1"]).version
    replaced, second = shade(rig.bundle(3)).version, shade(rig.bundle(4))
    assert [each.version for each in second.shipment.replaces] == [replaced]
    assert held(agent) == second.version
    eventually(lambda: not list(agent.store.versions.glob(f"{replaced}*")))

    assert "the shadow of 'scaler' is removed" in edge("rollback", "scaler", "--shadow").stdout
    assert (held(agent), held(agent, "scaler"), model_status().shadow) == (None, first, None)
    with pytest.raises(ModelNotFoundError, match="'scaler' has no shadow"):
        host_tools.rollback("scaler", shadow=True)

    shade(rig.bundle(3))
    assert host_tools.rollback("scaler").succeeded  # There is no earlier version.
    assert (held(agent), factor_served()) == (None, 2)
    shade(rig.bundle(3))
    assert (deploy(rig.bundle(5)).state, held(agent)) == ("active", None)
    for _ in range(2):  # The second finds the device rolled back already.
        shade(rig.bundle(3))
        assert host_tools.rollback("scaler").shadows == ("cam-1",)
        assert (held(agent), factor_served(), model_status().shadow) == (None, 2, None)
    shade(rig.bundle(3))
    assert host_tools.remove("scaler").succeeded
    assert (agent.store.pointer_names(), host_tools.status().devices[0].models) == ([], ())
    with pytest.raises(InputError, match="--canary has nothing to watch"):
        shade(rig.bundle(3), canary=1)


@pytest.mark.full
def test_a_shadow_needs_no_active_version_and_outlasts_a_rejected_promotion(rig, agent):
    shade(rig.bundle(2))
    assert (model_status().version, model_status().state) == (None, "shadow")
    assert "no version is active" in model_status().shadow.text
    with pytest.raises(ModelNotFoundError):
        sdk.load("scaler")
    assert edge_json("promote", "scaler")["devices"][0]["state"] == "active"

    version = shade(rig.bundle(3, input_name="other")).version
    [outcome] = host_tools.promote("scaler").devices
    assert (outcome.state, held(agent), factor_served()) == ("rejected", version, 2)
    assert "--allow-interface-change" in outcome.reason
    assert model_status().shadow.version == version
    edge("promote", "scaler", "--allow-interface-change")
    assert (held(agent), factor_served()) == (None, 3)


@pytest.mark.full
def test_a_release_is_promoted_whole_and_keeps_the_races_of_what_is_unchanged(rig, agent):
    def release(rec):
        return rig.bundle({"det": 2, "rec": rec}, make=make_release, files={"a.txt": bytes([rec])})

    deploy(release(3))
    det = agent.store.pointer("ocr").active.members["det"].race
    shade(release(4))
    assert agent.store.pointer("ocr@shadow").active.members["det"].race == det
    assert "the same in both" in model_status().members[0].shadow.text
    assert "ocr/rec" in edge("status").stdout
    assert host_tools.promote("ocr").succeeded
    with sdk.load("ocr", follow=False).snapshot() as ocr:
        assert (ocr["rec"].infer(X).item(0), ocr.files["a.txt"].read_bytes()) == (4, b"\4")


@pytest.mark.full
def test_a_hub_brings_a_shadow_to_a_device_that_was_offline_damaged_or_wiped(rig, agent):
    rig.enter_context(Hub(rig.folder))
    agent.stop()
    active = host_tools.deploy(rig.bundle(2), devices=["cam-1"], detach=True).version
    version = shade(rig.bundle(3), detach=True).version
    assert model_status().shadow.state == "pending"
    agent.start()
    eventually(lambda: (held(agent, "scaler"), held(agent)) == (active, version))
    assert "answers no app" in edge_agent("status", "--config", agent.config_path).stdout

    agent.kill()
    file = agent.store.manifest(agent.store.pointer(SHADOW).active.version).variants[0].file
    agent.store.blobs.path(file).unlink()
    agent.start()
    eventually(lambda: agent.store.blobs.is_intact(file))

    agent.stop()
    shutil.rmtree(agent.store.root)
    agent.start()
    eventually(lambda: (held(agent, "scaler"), held(agent)) == (active, version))
    assert factor_served() == 2

    agent.stop()
    assert host_tools.promote("scaler", min_active=0).devices[0].state == "pending"
    shutil.rmtree(agent.store.root)
    agent.start()
    eventually(lambda: held(agent, "scaler") == version)
    assert held(agent) is None


@pytest.mark.full
def test_a_device_that_joins_later_gets_the_shadow_until_it_is_promoted_or_dropped(rig):
    def given(name):
        added = host_tools.add_device(name, output=rig.folder / f"{name}.toml", tags=NORTH)
        return {(each.model, each.shadow): each.version for each in added.models}

    rig.device(target="rpi", tags=NORTH)
    rig.enter_context(Hub(rig.folder))
    everywhere = {"tags": NORTH, "confirm": True, "min_active": 1}
    active = host_tools.deploy(rig.bundle(2, target="rpi"), **everywhere).version
    version = host_tools.deploy(rig.bundle(3, target="rpi"), shadow=True, **everywhere).version
    assert given("a") == {("scaler", False): active, ("scaler", True): version}
    config = replace(read_config(rig.folder / "a.toml"), store=str(rig.folder / "a-store"))
    joiner = rig.enter_context(Agent(config, rig.folder))
    eventually(lambda: (held(joiner, "scaler"), held(joiner)) == (active, version))

    assert host_tools.promote("scaler", confirm=True).succeeded
    assert given("b") == {("scaler", False): version}
    host_tools.deploy(rig.bundle(4, target="rpi"), shadow=True, **everywhere)
    assert host_tools.rollback("scaler", shadow=True, confirm=True, min_active=1).succeeded
    assert given("c") == {("scaler", False): version}


@pytest.mark.full
def test_an_old_agent_refuses_a_shadow_by_every_route_and_takes_other_entries(rig):
    agent = as_released(rig.enrol())
    rig.enter_context(Hub(rig.folder))
    # The host has never heard this agent, so the entry is saved, and waits on the broker.
    version = shade(rig.bundle(3), detach=True).version
    agent.start().wait_until_connected()
    assert deploy(rig.bundle(2, name="other")).state == "active"
    assert "Refused" in agent.log
    assert agent.store.pointer_names() == ["other"]
    shadow = host_tools.status().devices[0].models[1].shadow
    assert (shadow.state, "`edge device add cam-1`" in shadow.reason) == ("rejected", True)
    with pytest.raises(InputError, match=r"'cam-1' is too old.*`edge device add cam-1`.*shadow"):
        shade(rig.bundle(4))
    with pytest.raises(InputError, match="has no shadow"):
        host_tools.promote("scaler")
    upgrade(agent)
    eventually(lambda: held(agent) == version)
    assert held(agent, "scaler") is None


@pytest.mark.full
def test_an_old_hub_host_and_app_go_on_working_beside_a_shadow(rig, agent):
    hub = rig.enter_context(as_released(Hub(rig.folder)))
    for factor in (1, 2):
        deploy(rig.bundle(factor))
    result = shade(rig.bundle(3))
    assert (result.succeeded, result.served_later) == (True, False)
    assert any("hub is too old" in note for note in result.notes)
    assert float(run_released(OLD_APP)) == 2

    # The hub erases the entry each time that it comes, so a waiting host must not insist.
    agent.stop()
    refusals = hub.log.count("Refused")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(shade, rig.bundle(4))
        eventually(lambda: hub.log.count("Refused") > refusals)
        agent.start()
        result = waiting.result()
    assert (result.succeeded, hub.log.count("Refused") < 30) == (True, True), hub.log
    released("host_tools.cli.main", "status")
    assert held(agent) == result.version
    released("host_tools.cli.main", "rollback", "scaler")
    assert (held(agent), factor_served(), model_status().shadow) == (None, 1, None)
