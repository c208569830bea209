"""A day's work with a device behind Mosquitto."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import host_tools
import sdk
from sdk.errors import InputError, ModelNotFoundError
from tests.bundles import X, scaler
from tests.processes import eventually
from tests.system.rig import deploy, factor_served
from tests.tools import edge, edge_json


def test_deploy_roll_back_and_remove(rig, agent):
    first = edge_json("deploy", rig.bundle(2), "--device", "cam-1")
    assert first["devices"][0]["state"] == "active"
    assert factor_served() == 2
    assert deploy(rig.bundle(3)).state == "active"
    assert deploy(rig.bundle(5), name="other").state == "active"
    assert (factor_served(), factor_served("other")) == (3, 5)

    assert edge_json("rollback", "scaler")["versions"] == {"cam-1": first["version"]}
    assert factor_served() == 2
    [device] = edge_json("status")["devices"]
    assert device["online"]
    assert device["last_seen"]
    assert device["models"][1]["version"] == first["version"]
    assert device["models"][1]["selected"]["provider"] == "cpu"
    assert f"'scaler' {first['version']} is active" in edge("logs", "cam-1").stdout
    assert "onnxruntime on cpu" in edge("doctor", "--device", "cam-1").stdout

    assert "is removed" in edge("remove", "scaler").stdout
    with pytest.raises(ModelNotFoundError):
        sdk.load("scaler")
    assert factor_served("other") == 5
    assert len(list(agent.store.versions.iterdir())) == 1
    with pytest.raises(InputError, match="no earlier version"):
        host_tools.rollback("other")


def test_an_offline_device_is_pending_and_shows_when_it_was_seen(rig, agent):
    deploy(rig.bundle(2))
    agent.stop()
    result = edge_json("deploy", rig.bundle(3), "--device", "cam-1", "--timeout", "1", status=1)
    assert result["devices"][0]["state"] == "pending"
    assert "offline" in result["devices"][0]["reason"]
    [device] = host_tools.status().devices
    assert (device.online, device.models[0].state) == (False, "pending")
    assert device.last_seen is not None
    assert factor_served() == 2


def test_an_update_sends_a_delta_and_the_same_model_again_sends_no_file(rig, agent):
    weights = os.urandom(1_000_000)
    assert deploy(rig.bundle(2, padding=weights)).bytes_received > 1_000_000
    update = rig.bundle(3, padding=weights[:-10] + bytes(10))
    assert deploy(update).bytes_received < 20_000
    assert factor_served() == 3
    assert deploy(update).bytes_received < 2_000


def test_new_weights_fetch_only_the_last_winner_unless_it_fails(rig, agent):
    def both(factor, **wrong):
        files = {"onnx-fp32": scaler(factor), "onnx-int8": scaler(factor, padding=b"int8")}
        return rig.bundle(factor, variants={**files, **wrong})

    winner = deploy(both(2)).selected.variant
    update = deploy(both(3))
    assert update.selected.variant == winner
    assert {each.verdict for each in update.candidates[1:]} == {"skipped"}
    manifest = agent.store.manifest(agent.store.pointer("scaler").active.version)
    assert [agent.store.blobs.is_intact(each.file) for each in manifest.variants].count(True) == 1

    broken = deploy(both(4, **{winner: scaler(-4)}))
    assert broken.selected.variant != winner
    assert {each.verdict for each in broken.candidates if each.variant == winner} == {"inaccurate"}
    assert factor_served() == 4


def test_a_variant_that_the_device_cannot_run_is_not_fetched(rig, agent):
    variants = {"onnx-fp32": scaler(2), "edgetpu-int8": os.urandom(500_000)}
    outcome = deploy(rig.bundle(2, variants=variants))
    assert outcome.candidates[-1].verdict == "unavailable"
    assert outcome.bytes_received < 50_000


def test_a_changed_interface_is_rejected_until_allowed(rig, agent):
    deploy(rig.bundle(2))
    renamed = rig.bundle(3, input_name="pixels")
    outcome = deploy(renamed)
    assert outcome.state == "rejected"
    assert "input x: float32 (N, 4) is gone" in outcome.reason
    assert "--allow-interface-change" in outcome.reason
    assert factor_served() == 2
    assert deploy(renamed, allow_interface_change=True).state == "active"
    np.testing.assert_array_equal(sdk.infer("scaler", {"pixels": X})["y"], 3 * X)


def test_target_and_tags_pick_the_devices_and_several_need_a_yes(rig):
    for name, site in (("a", "north"), ("b", "north"), ("c", "south")):
        rig.device(name, "rpi", {"site": site})
    bundle = rig.bundle(2, target="rpi")
    assert "--yes" in edge("deploy", bundle, "--tag", "site=north", status=2).stderr
    result = edge_json("deploy", bundle, "--target", "rpi", "--tag", "site=north", "--yes")
    assert {each["name"]: each["state"] for each in result["devices"]} == {
        "a": "active",
        "b": "active",
    }
    nobody = edge("deploy", bundle, "--tag", "site=east", status=2).stderr
    assert "edge device add" in nobody
    assert "--device local" in nobody


def test_no_later_rollback_returns_to_a_withdrawn_version(rig, agent):
    good = rig.bundle(2)
    deploy(good)
    deploy(rig.bundle(3))
    assert host_tools.rollback("scaler").succeeded
    deploy(good)
    with pytest.raises(InputError, match="no earlier version"):
        host_tools.rollback("scaler")
    assert factor_served() == 2


def test_repeating_a_pending_rollback_does_not_undo_it(rig, agent):
    good = host_tools.deploy(rig.bundle(2), devices=["cam-1"]).version
    deploy(rig.bundle(3))
    agent.stop()
    assert [host_tools.rollback("scaler", timeout=0.1).versions for _ in "12"] == [
        {"cam-1": good}
    ] * 2
    agent.start()
    eventually(lambda: factor_served() == 2)


def test_a_second_command_does_not_send_the_pieces_again(rig, agent):
    bundles = [rig.bundle(2, name=name, padding=os.urandom(3_000_000)) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        received = [each.bytes_received for each in pool.map(deploy, bundles)]
    # Sent twice would be 6 MB. A stall makes the device ask again for up to 0.5 MB.
    assert all(3_000_000 < each < 4_600_000 for each in received)
    with pytest.raises(InputError, match="only in case"):
        deploy(bundles[0], name="A")


def test_a_device_that_falls_silent_is_shown_so(rig, agent, monkeypatch):
    monkeypatch.setattr("host_tools.connection.session.session._QUIET_SECONDS", 1)

    def kill_once_it_works(text):
        if "no answer for" in text:
            raise KeyboardInterrupt
        if text.startswith("cam-1:"):
            agent.kill()

    with pytest.raises(KeyboardInterrupt) as interrupt:
        deploy(rig.bundle(2), progress=kill_once_it_works)
    said = " ".join(interrupt.value.__notes__)
    assert "is not cancelled, and may still take effect on cam-1." in said
    assert "`edge rollback scaler` takes it back." in said


def test_a_dead_broker_is_an_error_that_spares_the_devices_on_other_routes(rig, agent):
    rig.mosquitto.kill()
    result = host_tools.deploy(rig.bundle(2), devices=["cam-1", "local"])
    assert [each.state for each in result.devices] == ["pending", "active"]
    assert "Cannot use the broker" in result.devices[0].reason
