"""Clones of one image join a fleet, on a plain Mosquitto and on the one that the hub runs."""

import json
import os
import shutil
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

import host_tools
import sdk
from host_tools.enrolment.clones.approval import approve_devices
from host_tools.enrolment.clones.join_tokens import create_join_token
from host_tools.enrolment.keys import add_key, replace_keys, revoke_key
from sdk.errors import InputError
from sdk.setup.device_config import read_config
from tests.processes import Agent, Hub, Process, edge_agent, eventually
from tests.system.machines.namespaces import PASSWORD, Board
from tests.system.rig import factor_served, scaler_bundle
from tests.tools import edge, edge_json

WAITS = "waits for `edge device approve"


@pytest.fixture
def boot(tmp_path):
    """Boots a clone of an image, with a disk of its own."""
    with ExitStack() as stack:

        def booted(image):
            disk = tmp_path / f"disk-{len(list(tmp_path.glob('disk-*')))}"
            disk.mkdir()
            config = replace(read_config(image), store="store", identity="identity.json")
            clone = stack.enter_context(Agent(config, disk))
            eventually(lambda: WAITS in clone.log or clone.process.poll())
            assert clone.process.poll() is None, clone.log
            clone.name = clone.log.partition(f"{WAITS} ")[2].partition("`")[0]
            clone.store_path = str(disk / "store")
            return clone

        yield booted


def test_a_clone_waits_then_gets_what_its_tags_were_given(rig, boot, monkeypatch):
    image = rig.folder / "pi.toml"
    edge("device", "image", "pi", "--target", "rpi", "--tag", "site=north", "-o", image)
    first, second = boot(image), boot(image)
    assert first.name != second.name
    first.kill()
    first.start()
    eventually(lambda: first.log.count(f"{WAITS} {first.name}") == 2)
    assert not host_tools.list_devices().devices

    assert [each.name for each in approve_devices([first.name], wait=30).approved] == [first.name]
    first.wait_until_connected()
    bundle = scaler_bundle(rig.folder, 2, target="rpi")
    assert host_tools.deploy(bundle, tags={"site": "north"}).succeeded

    said = edge("device", "approve", second.name, "--wait", "30").stdout
    assert "is active on 1" in said
    monkeypatch.setenv("EDGE_STORE", second.store_path)
    assert factor_served() == 2

    third = boot(image)
    revoke_key("pi")
    eventually(lambda: "token has been revoked" in third.log)
    with pytest.raises(InputError, match="Nothing was approved"):
        approve_devices([third.name])
    assert [each.online for each in host_tools.status().devices] == [True, True]


@pytest.mark.full
def test_a_model_that_is_loaded_into_an_image_serves_while_its_clone_waits(rig, boot, monkeypatch):
    image = rig.folder / "pi.toml"
    create_join_token("pi", image, target="rpi")
    clone = boot(image)
    clone.stop()
    edge_agent("load", rig.bundle(2), "--config", clone.config_path)
    clone.start()
    eventually(lambda: clone.log.count(WAITS) == 2)
    monkeypatch.setenv("EDGE_STORE", clone.store_path)
    assert factor_served() == 2
    assert clone.name in edge("device", "approve", "--wait", "10").stdout


@pytest.mark.full
def test_on_the_hubs_broker_each_has_its_own_login_until_it_is_revoked(tmp_path, boot, monkeypatch):
    with Hub(tmp_path, own_broker=True), ExitStack() as stack:
        image, key = tmp_path / "pi.toml", tmp_path / "ci.key"
        create_join_token("pi", image, target="rpi", tags={"site": "north"})
        add_key("ci", key)
        host_tools.add_device("cam-1", output=tmp_path / "cam.toml", tags={"site": "north"})
        config = replace(read_config(tmp_path / "cam.toml"), store=str(tmp_path / "cam-store"))
        assert config.broker.private_key is None
        camera = stack.enter_context(Agent(config, tmp_path)).wait_until_connected()
        ci = {**os.environ, "EDGE_HOME": str(tmp_path / "ci"), "EDGE_KEY": key.read_text()}
        edge("deploy", scaler_bundle(tmp_path, 2, target="rpi"), "--tag", "site=north", env=ci)

        clone, late = boot(image), boot(image)
        replace_keys(adopt=True)
        waiting = edge_json("device", "approve", env=ci)["waiting"]
        assert {each["name"] for each in waiting} == {clone.name, late.name}
        assert approve_devices([clone.name], wait=30).succeeded
        monkeypatch.setenv("EDGE_STORE", clone.store_path)
        assert factor_served() == 2

        revoke_key("pi")
        eventually(lambda: "cannot ask to join" in late.log)
        revoke_key("ci")
        assert "revoked" in edge("status", env=ci, status=1).stderr
        logged = len(camera.log)
        host_tools.remove_device("cam-1")
        eventually(lambda: "is not connected" in camera.log[logged:])
        assert [(each.name, each.online) for each in host_tools.status().devices] == [
            (clone.name, True)
        ]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_installer_takes_an_image_and_ssh_later_upgrades_its_clone(tmp_path):
    with Board(tmp_path) as board, ExitStack() as stack:
        board.boot()

        def run(*arguments, **options):
            return json.loads(board.edge(*arguments, "--json", cwd=tmp_path, **options).stdout)

        run("hub", "init", "--address", "192.0.2.1", "-o", "hub.toml")
        command = board.edge_command("hub", "--config", tmp_path / "hub.toml")
        hub = stack.enter_context(Process(command, tmp_path / "hub.log"))
        eventually(lambda: "is connected to" in hub.log)
        token = run("device", "image", "pi", "--target", "rpi", "-o", "pi.toml")
        for file in token["files"]:
            shutil.copy(tmp_path / file, board.path("/root"))
        assert "can be cloned now" in board.run(token["install_command"])
        [clone] = eventually(lambda: run("device", "approve", "--all")["approved"])
        assert clone["hostname"] == "cam-1"

        add = ("device", "add", clone["name"], "--ssh", "me@cam-1", "--sudo-password-file", "-")
        [joined] = run("device", "list")["devices"]
        expected = {**joined, "ssh": "me@cam-1", "agent": sdk.__version__}
        assert run(*add, input=f"{PASSWORD}\n")["device"] == expected
        # Forgotten, its key is known again only once the installer has run.
        run("device", "remove", clone["name"])
        assert run(*add, input=f"{PASSWORD}\n")["device"]["fingerprint"] == joined["fingerprint"]
