"""The fleet's shared documents, through the test's own Mosquitto."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from paho.mqtt import publish

from host_tools.connection.blocking_link import BlockingLink
from host_tools.enrolment import keys
from host_tools.fleet.devices import Device, all_devices, register_all, unregister
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import read_secret
from host_tools.fleet.local_device import local_device
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.roster import open_roster
from host_tools.fleet.standing_orders import record_standing, standing_entries
from host_tools.fleet.sync import FleetSync, sync
from sdk.bundle.signing import SigningKey
from sdk.protocol import wire
from sdk.protocol.messages import Entry
from sdk.protocol.records import DeviceRecord, FleetDocument
from sdk.protocol.topics import Topics, shard_of
from tests.processes import Mosquitto, eventually

A, B = "a" * 64, "b" * 64


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path) as started:
        yield started


@pytest.fixture
def owner(mosquitto):
    fleet = Fleet.open()
    fleet.set_broker(mosquitto.broker)
    register_all(fleet, [Device(f"pi-{n}", A, "rpi", {"n": str(n)}) for n in range(3)])
    return fleet


@pytest.fixture
def guest(owner, tmp_path):
    def opened(name):
        secret = read_secret(keys.add_key(name, tmp_path / f"{name}.key").path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGE_HOME", str(tmp_path / name))
            return Fleet.open(secret=secret)

    return opened


def names(fleet):
    sync(fleet)
    return [device.name for device in all_devices(fleet)]


def retain(mosquitto, topic, payload):
    publish.single(topic, payload, 1, True, hostname="127.0.0.1", port=mosquitto.port)


def test_a_keyless_follower_restores_an_emptied_broker(owner, mosquitto, tmp_path, monkeypatch):
    monkeypatch.setattr("sdk.mqtt.subscriber._PACED_PER_SECOND", 100_000)
    local_device(owner)
    record_standing(owner, Entry("m", 0, A), "rpi", {})
    with FleetSync(owner.keyless_copy(tmp_path / "hub", mosquitto.broker)) as follower:
        mosquitto.stop()
        mosquitto.start()
        narrow = replace(mosquitto.broker, max_subscriptions=50)
        reader = owner.keyless_copy(tmp_path / "reader", narrow)
        with FleetSync(reader) as second:
            eventually(lambda: (follower.poll(), second.poll(), len(all_devices(reader)))[2] == 3)
            eventually(lambda: (follower.poll(), second.poll(), read_orders(reader))[2])
    assert names(reader) == ["pi-0", "pi-1", "pi-2"]


def test_an_old_or_forged_record_changes_nothing_and_is_overwritten(owner, guest, mosquitto):
    with open_roster(owner) as roster:
        old = roster.row("pi-0").signed
    unregister(owner, "pi-0")
    reader = guest("ci")
    assert names(reader) == ["pi-1", "pi-2"]
    forged = wire.sign(DeviceRecord("pi-0", B, "rpi", 2**60), reader.deploy_key(), owner.id, "pi-0")
    topic = Topics("edgeship", owner.id).roster(shard_of("pi-0"))
    for payload in (wire.encode(FleetDocument((old, forged))), b"{"):
        retain(mosquitto, topic, payload)
        assert names(reader) == ["pi-1", "pi-2"]
        with BlockingLink(mosquitto.broker, owner.id, lambda _: [topic]) as link:
            assert b"removed" in link.catch_up()[0].payload


def test_a_document_of_a_newer_format_is_left_alone(owner, mosquitto, caplog):
    topic = Topics("edgeship", owner.id).keys
    retain(mosquitto, topic, b'{"format":2}')
    sync(owner)
    assert "Upgrade edgeship" in caplog.text
    with BlockingLink(mosquitto.broker, owner.id, lambda _: [topic]) as link:
        assert link.catch_up()[0].payload == b'{"format":2}'


def test_orders_that_are_given_at_once_are_all_kept(guest):
    operators = [guest(f"op-{n}") for n in range(4)]
    for each in operators:
        sync(each)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda op: record_standing(op, Entry(op.grant.name, 0, A), "rpi", {}), operators
            )
        )
    late = guest("late")
    sync(late)
    assert {each.given.entry.model for each in read_orders(late)} == {f"op-{n}" for n in range(4)}


def test_a_newcomer_gets_the_last_order_that_covers_it(guest):
    ci = guest("ci")

    def given(target, **tags):
        owner = Fleet.open()
        sync(owner)
        device = Device("new", SigningKey().public, target, tags)
        return [each.version for each in standing_entries(read_orders(owner), device)]

    record_standing(ci, Entry("m", 0, A), "rpi", {})
    record_standing(Fleet.open(), Entry("m", 0, B), "rpi", {"site": "north"})
    keys.revoke_key("ci", adopt=True)
    assert (given("rpi"), given("rpi", site="north", row="1"), given("coral")) == ([A], [B], [])
    record_standing(Fleet.open(), Entry("m", 0, None), None, {"site": "north"})
    assert (given("rpi"), given("rpi", site="north")) == ([A], [])
    record_standing(guest("stolen"), Entry("other", 0, B), "rpi", {})
    assert keys.revoke_key("stolen").deployments.standing == ["other"]
    assert given("rpi") == [A]


@pytest.mark.full
@pytest.mark.parametrize("step", ["sign_roster_again", "settle_deployments", "move_durably"])
def test_an_interrupted_replacement_of_the_root_can_be_finished(owner, guest, step):
    reader, old = guest("ci"), owner.root_key().public
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys, step, lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            keys.replace_keys()
    assert len(names(Fleet.open())) == 3
    assert Fleet.open().can_sign
    keys.replace_keys()
    assert len(names(reader)) == 3
    assert reader.trust.roots == (Fleet.open().root_key().public,) != (old,)
    assert len(reader.trust.deploy_keys) == 2
