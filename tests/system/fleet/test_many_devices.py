"""A few dozen simulated devices, over several connections as a large fleet is."""

import os

import host_tools
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import all_devices
from host_tools.fleet.history import open_history
from sdk.protocol.channels import Channel
from tests.processes import eventually
from tests.tools import edge


def following(rig, devices, **options):
    history = rig.enter_context(open_history(rig.fleet))
    session = Session(rig.fleet, history, [], **options)
    rig.callback(session.close)
    session.add_peers(rig.mosquitto.broker, [Peer(device) for device in devices])
    session.start()
    return session


def online(session):
    return {name for name, peer in session.peers.items() if peer.online}


def test_all_become_active_survive_a_broker_restart_and_are_summarised(rig, monkeypatch):
    monkeypatch.setattr("host_tools.connection.session.peer_group._MOST_DEVICES", 10)
    devices = rig.simulate(24, target="rpi")
    bundle = rig.bundle(2, target="rpi", padding=os.urandom(150_000))
    deployment = host_tools.deploy(bundle, confirm=True, timeout=300)
    assert [each.state for each in deployment.devices] == ["active"] * 24
    assert {version[:8] for version in devices.versions().values()} == {deployment.version}

    rig.mosquitto.kill()
    eventually(lambda: not devices.connected())
    rig.mosquitto.start()
    eventually(lambda: len(devices.connected()) == 24)
    devices.call(count=10)
    devices.stop(devices.names[:5])
    summary = edge("status").stdout
    assert "24 devices, 19 online" in summary
    assert "Offline: sim-0001, sim-0002, sim-0003 and 2 more" in summary
    [row] = [line.split() for line in summary.splitlines() if line.startswith("scaler")]
    assert row[1:7] == ["active", deployment.version, "onnx-fp32", "cpu", "24", "19"]
    assert "sim-0024" not in summary


def test_a_reader_without_a_key_sees_devices_come_and_go(rig):
    devices = rig.simulate(3, target="rpi")
    (first, second, third), (a, b, c) = all_devices(rig.fleet), devices.names
    rig.fleet.key_path("deploy").unlink()
    session = following(rig, [first, second], read_only=True)
    assert session.wait(lambda: online(session) == {a, b}, 60)
    assert session.peers[a].retained is None

    devices.stop([a])
    session.add_peers(rig.mosquitto.broker, [Peer(third)])
    assert session.wait(lambda: online(session) == {b, c}, 60)
    devices.close()
    assert session.wait(lambda: all(peer.present is False for peer in session.peers.values()), 60)


def test_a_report_that_the_broker_dropped_is_read_again(rig, monkeypatch):
    [name] = rig.simulate(1, target="rpi").names
    receive, dropped = Session._receive, []

    def lose_reports_before_the_hello(session, group, peer, channel, message):
        if channel is Channel.REPORT and peer.hello is None:
            dropped.append(message)
        else:
            receive(session, group, peer, channel, message)

    monkeypatch.setattr(Session, "_receive", lose_reports_before_the_hello)
    session = following(rig, all_devices(rig.fleet))
    assert session.wait(lambda: online(session) == {name}, 60)
    assert dropped
