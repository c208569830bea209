"""Messages that a device or host must refuse, sent through the test's own Mosquitto."""

import json
import logging
from contextlib import closing

import pytest
from msgspec.structs import replace
from paho.mqtt import publish

import host_tools
from host_tools.artifacts.version_store import VersionStore
from sdk.bundle.signing import SigningKey
from sdk.hardware.board import read_board
from sdk.limits import MAX_MESSAGE_BYTES
from sdk.mqtt.events import Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Desired, Entry, Report, Request
from sdk.protocol.records import KeyList
from sdk.protocol.topics import Topics
from tests.bundles import Keys
from tests.formats import NEWER, as_json, with_added_fields
from tests.processes import eventually
from tests.system.rig import deploy, factor_served, model_status


def send(rig, channel, payload, retain=False):
    topic = Topics("edgeship", rig.fleet.id).of("cam-1", channel)
    publish.single(topic, payload, 1, retain, hostname="127.0.0.1", port=rig.mosquitto.port)


def retained(rig, channel):
    mailbox, topic = Mailbox(), Topics("edgeship", rig.fleet.id).of("cam-1", channel)
    with closing(Link(rig.mosquitto.broker, "reader", [topic], mailbox)):
        while not isinstance(event := mailbox.get(60), Received):
            assert event is not None
    return event.payload


def test_a_device_refuses_and_logs_what_it_cannot_trust(rig, agent):
    deploy(rig.bundle(2))
    first = retained(rig, Channel.DESIRED)
    deploy(rig.bundle(3))
    fleet, key, stranger = rig.fleet.id, rig.fleet.deploy_key(), SigningKey()
    removal = Entry("scaler", 2**60, None)
    harmless = wire.sign(replace(removal, model="scalez"), key, fleet, "cam-1")
    hello = wire.encode(wire.sign(Request("1", "hello"), key, fleet, "cam-1"))
    send(rig, Channel.REQUEST, hello)

    def desired(*entries, keys=()):
        return Channel.DESIRED, wire.encode(Desired(keys, entries))

    wordy = Request("x" * (MAX_MESSAGE_BYTES - 240), "hello")
    own_list = wire.sign(KeyList(9, (), (stranger.public,)), stranger, fleet)
    cases = [
        (desired(replace(harmless, payload=harmless.payload.replace("z", "r"))), "altered"),
        (desired(wire.sign(removal, stranger, fleet, "cam-1")), "unknown key"),
        (desired(keys=(own_list,)), "key list is signed by unknown key"),
        (desired(wire.sign(removal, key, fleet, "cam-2")), "another device"),
        (desired(wire.sign(removal, key, "other", "cam-1")), "another device or fleet"),
        ((Channel.DESIRED, first), "is older than"),
        ((Channel.DESIRED, bytes(1_000_000)), "over the limit"),
        ((Channel.DESIRED, b"{"), "malformed"),
        ((Channel.DESIRED, b'{"later":' + b"[" * 100_000), "malformed"),
        ((Channel.DESIRED, b'{"format":2}'), "Upgrade edgeship"),
        ((Channel.PIECE, b"short"), "a piece cannot be"),
        ((Channel.REQUEST, hello), "is a repeat"),
        ((Channel.REQUEST, wire.encode(wire.sign(wordy, key, fleet, "cam-1"))), "too large"),
        (
            (Channel.REQUEST, wire.encode(wire.sign(Request("2", "logs"), key, fleet, "cam-1"))),
            "earlier session",
        ),
    ]
    pointer = agent.store.pointer_path("scaler").read_bytes()
    for (channel, payload), said in cases:
        logged = len(agent.log)
        send(rig, channel, payload)
        eventually(lambda: said in agent.log[logged:])  # noqa: B023
    assert agent.store.pointer_path("scaler").read_bytes() == pointer
    assert (model_status().state, factor_served()) == ("active", 3)
    assert deploy(rig.bundle(4)).state == "active"


def test_what_a_later_release_adds_is_ignored_and_a_newer_format_is_reported(
    rig, agent, monkeypatch, caplog
):
    def later_encode(document):
        return json.dumps(with_added_fields(as_json(document), document)).encode()

    def too_new():
        own = SigningKey(agent.config.device_key).public
        report = wire.verify(retained(rig, Channel.REPORT), Report, [own], rig.fleet.id, "cam-1")
        return report.too_new or ""

    with monkeypatch.context() as patch:
        patch.setattr(wire, "encode", later_encode)
        assert (deploy(rig.bundle(2)).state, factor_served()) == ("active", 2)
    desired = retained(rig, Channel.DESIRED)
    assert b"added_later" in desired
    assert "Refused" not in agent.log

    def signed(message, key=None):
        return wire.sign(message, key or rig.fleet.deploy_key(), rig.fleet.id, "cam-1")

    for channel, document, kind in (
        (Channel.DESIRED, Desired(format=NEWER), "desired state"),
        (Channel.DESIRED, Desired((signed(KeyList(9, (), (), format=NEWER)),)), "key list"),
        (Channel.DESIRED, Desired((), (signed(Entry("scaler", 1, None, format=NEWER)),)), "entry"),
        (Channel.REQUEST, signed(Request("1", "hello", format=NEWER)), "request"),
    ):
        send(rig, channel, wire.encode(document))
        eventually(lambda: f"the {kind} has format {NEWER}" in too_new())  # noqa: B023
        assert too_new().endswith("Upgrade edgeship.")
        send(rig, Channel.DESIRED, desired)
    assert model_status().state == "active"
    eventually(lambda: not too_new())

    agent.stop()
    report = Report((9, 9), "9.0", read_board(), format=NEWER)
    payload = wire.encode(signed(report, SigningKey(agent.config.device_key)))
    send(rig, Channel.REPORT, payload, retain=True)
    host_tools.status()
    assert f"the report has format {NEWER}" in caplog.text
    assert "Upgrade edgeship" in caplog.text


def test_a_device_rejects_a_bundle_that_a_trusted_key_did_not_sign(rig, agent, monkeypatch):
    deploy(rig.bundle(2))
    stranger = Keys(rig.fleet.id)
    monkeypatch.setattr("sdk.bundle.seal.Seal.verify", lambda *_: None)  # A careless host.
    outcome = deploy(stranger.bundle(rig.folder / "foreign.edge", 3))
    assert outcome.state == "rejected"
    assert "unknown key" in outcome.reason
    assert factor_served() == 2


def test_a_file_that_differs_from_its_manifest_is_rejected(rig, agent, monkeypatch):
    deploy(rig.bundle(2))
    put = VersionStore.put

    def put_then_damage(version_store, *arguments):
        version = put(version_store, *arguments)
        [variant] = version_store.release(version).member().manifest.variants
        path = rig.fleet.folder / "versions" / version / variant.file.sha256
        path.write_bytes(path.read_bytes()[::-1])
        return version

    monkeypatch.setattr(VersionStore, "put", put_then_damage)
    outcome = deploy(rig.bundle(3))
    assert (outcome.state, factor_served()) == ("rejected", 2)
    assert "does not match its hash" in outcome.reason


@pytest.mark.parametrize("forgery", ["another device", "an old report"])
def test_a_host_refuses_a_report_that_is_not_the_devices_latest(rig, agent, caplog, forgery):
    deploy(rig.bundle(2))
    payload = retained(rig, Channel.REPORT)
    deploy(rig.bundle(3))
    version = model_status().version
    agent.stop()
    if forgery == "another device":
        key = SigningKey(rig.enrol("cam-2").config.device_key)
        own = SigningKey(agent.config.device_key).public
        report = replace(wire.verify(payload, Report, [own], rig.fleet.id, "cam-1"), counter=(9, 9))
        payload = wire.encode(wire.sign(report, key, rig.fleet.id, "cam-1"))
    send(rig, Channel.REPORT, payload, retain=True)
    with caplog.at_level(logging.WARNING):
        [device] = host_tools.status(devices=["cam-1"]).devices
    assert device.models[0].version == version
    assert "Refused a message" in caplog.text
