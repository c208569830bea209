"""Several operators, each with one secret and an empty home, on the test's own Mosquitto."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from msgspec.structs import replace
from paho.mqtt import publish

import host_tools
from host_tools.enrolment.keys import add_key, list_keys, replace_keys, revoke_key
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import read_secret
from host_tools.fleet.order_store import read_orders
from sdk.bundle.blob import Blob
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError, TrustError
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Desired, Entry
from sdk.protocol.topics import Topics
from tests.processes import Agent, eventually
from tests.system.rig import deploy, factor_served, model_status
from tests.tools import edge, edge_json


@pytest.fixture
def agent(rig, monkeypatch):
    started = rig.device(target="rpi", tags={"site": "north"})
    monkeypatch.setenv("EDGE_STORE", started.config.store)
    return started


@pytest.fixture
def operator(rig, tmp_path_factory):
    """Acts as the holder of a key, each time in a home that is empty."""

    @contextmanager
    def holding(name):
        path = rig.folder / f"{name}.key"
        if not path.exists():
            add_key(name, path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGE_HOME", str(tmp_path_factory.mktemp(name)))
            patch.setenv("EDGE_KEY", path.read_text())
            yield Fleet.open()

    return holding


def test_two_empty_homes_deploy_at_once_and_a_third_rolls_back(rig, agent, operator):
    jobs = []
    for name, factor in (("ci", 2), ("lab", 5)):
        with operator(name):
            jobs.append((rig.bundle(factor, target="rpi"), name, dict(os.environ)))

    def run(job):
        bundle, name, env = job
        return edge_json("deploy", bundle, "--name", name, "--tag", "site=north", env=env)

    with ThreadPoolExecutor() as pool:
        assert [each["devices"][0]["state"] for each in pool.map(run, jobs)] == ["active"] * 2
    assert (factor_served("ci"), factor_served("lab")) == (2, 5)

    with operator("ci") as fleet:
        bundle = rig.bundle(3, target="rpi")
        assert host_tools.deploy(bundle, name="ci", tags={"site": "north"}).succeeded
        fleet.reload()
        assert {each.given.entry.model for each in read_orders(fleet)} == {"ci", "lab"}
        private = fleet.secret.private_key.encode()
        assert not any(private in path.read_bytes() for path in fleet.folder.glob("*.*"))
        assert not (fleet.folder / "keys").exists()
    assert factor_served("ci") == 3
    with operator("lab"):
        assert host_tools.rollback("ci").succeeded
    assert (factor_served("ci"), factor_served("lab")) == (2, 5)


def test_a_revoked_key_is_refused_and_what_it_installed_can_be_rolled_back_to(rig, agent, operator):
    with operator("ci") as before:
        assert deploy(rig.bundle(2)).state == "active"
    key = SigningKey(read_secret(rig.folder / "ci.key").private_key)

    def send(entry):
        signed = wire.sign(replace(entry, epoch=before.trust.number), key, before.id, "cam-1")
        topic = Topics("edgeship", before.id).of("cam-1", Channel.DESIRED)
        payload = wire.encode(Desired(before.trust.chain, (signed,)))
        publish.single(topic, payload, 1, True, hostname="127.0.0.1", port=rig.mosquitto.port)

    # It can never be fetched, and no clock will ever pass its sequence.
    send(Entry("scaler", 2**63 - 1, "f" * 64, Blob("e" * 64, 100)))
    eventually(lambda: model_status().state == "pending")
    revocation = revoke_key("ci")
    assert (revocation.deployments.pending, revocation.unpublished) == ({"scaler": ["cam-1"]}, None)
    eventually(lambda: "the key that signed it is revoked" in agent.log)

    send(Entry("scaler", 2**64, None))
    eventually(lambda: "signed by a revoked key" in agent.log)
    with operator("ci"), pytest.raises(TrustError, match="'ci' has been revoked"):
        deploy(rig.bundle(9))
    assert factor_served() == 2
    assert (deploy(rig.bundle(3)).state, factor_served()) == ("active", 3)
    assert host_tools.rollback("scaler").succeeded
    assert factor_served() == 2


@pytest.mark.full
def test_a_device_that_was_away_follows_new_keys_and_gets_what_was_adopted(rig, operator):
    away = rig.enrol(target="rpi")
    with operator("ci"):
        host_tools.deploy(rig.bundle(2), devices=["cam-1"], timeout=0.5)
    assert revoke_key("ci", adopt=True).deployments.pending == {"scaler": ["cam-1"]}
    with operator("lab"):
        pass
    old = Fleet.open().root_key().public
    assert replace_keys(adopt=True).deployments.pending == {"scaler": ["cam-1"]}
    assert old not in Fleet.open().trust.roots

    away.start().wait_until_connected()
    eventually(lambda: [each.state for each in statuses()[0].models] == ["pending"])
    assert "Refused" not in away.log
    with operator("lab"):  # Its secret is from before the replacement.
        assert deploy(rig.bundle(3)).state == "active"


def statuses():
    return host_tools.status().devices


def test_operators_learn_of_a_removed_device(rig, operator):
    for name in ("cam-1", "cam-2"):
        rig.enrol(name, target="rpi")
    with operator("ci") as fleet:
        assert len(host_tools.list_devices().devices) == 2
    assert host_tools.remove_device("cam-1").unpublished is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGE_HOME", str(fleet.folder))
        patch.setenv("EDGE_KEY_FILE", str(rig.folder / "ci.key"))
        with pytest.raises(InputError, match="No device 'cam-1'"):
            deploy(rig.bundle(2))


@pytest.mark.full
def test_the_key_commands_show_no_secret(rig, tmp_path):
    path = tmp_path / "wall.key"
    said = edge("key", "add", "wall", "--watch", "-o", path).stdout
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text()[20:60] not in said
    elsewhere = {**os.environ, "EDGE_HOME": str(tmp_path / "elsewhere")}
    assert edge_json("init", "--key-file", path, env=elsewhere)["fleet"] == rig.fleet.id
    rig.device(target="rpi")
    assert statuses()[0].online
    assert [each["online"] for each in edge_json("status", env=elsewhere)["devices"]] == [True]
    assert "can only watch" in edge("remove", "scaler", env=elsewhere, status=2).stderr
    assert "root key" in edge("key", "revoke", "wall", env=elsewhere, status=2).stderr
    assert "'wall' is revoked" in edge("key", "revoke", "wall").stdout
    assert [(each.name, each.revoked) for each in list_keys().keys] == [
        ("owner", False),
        ("wall", True),
    ]


@pytest.mark.full
def test_two_devices_with_one_identity_are_reported(rig, agent, tmp_path):
    assert not statuses()[0].duplicate_identity
    (tmp_path / "copy").mkdir()
    with Agent(replace(agent.config, store=str(tmp_path / "copy/store")), tmp_path / "copy"):
        eventually(lambda: "Another device uses this one's key" in agent.log)
        eventually(lambda: statuses()[0].duplicate_identity)
