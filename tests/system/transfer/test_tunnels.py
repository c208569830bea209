"""Devices behind `ssh -R`, through a real sshd on loopback."""

import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from msgspec.structs import replace

import host_tools
from agent.service.configuration import settle
from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.embedded_broker import loopback_login
from host_tools.connection.routes import connect
from host_tools.fleet.devices import Device, SshAccess, find_device, new_config, register
from host_tools.fleet.home import Fleet
from sdk.base.paths import SYSTEM_STORE
from sdk.base.progress import ignore_progress
from sdk.bundle.signing import SigningKey
from sdk.errors import LinkError
from sdk.protocol.requests import LogsRequest
from sdk.setup.device_config import read_config, render_config
from sdk.setup.installation import Installation
from tests.launched import LaunchedAgent, agent_wheel
from tests.processes import Agent, eventually, free_port
from tests.released import as_released, upgrade
from tests.system.machines import openssh
from tests.system.rig import scaler_bundle
from tests.tools import ROOT, edge_json

HOLD_A_SESSION = """
from tests.system.transfer.test_tunnels import session
with session() as held:
    print(flush=True)
    held.wait(lambda: False, 300)
"""


def enrol(name, destination, password="sesame"):
    fleet, port = Fleet.open(), free_port()
    config = new_config(fleet, name, loopback_login(port, name, password))
    key = SigningKey(config.device_key).public
    register(fleet, Device(name, key, "local", {}, SshAccess(destination, port, password)))
    return config


def session():
    fleet = Fleet.open()
    return connect(fleet, [find_device(fleet, "cam-1")], ignore_progress)


def ssh_processes(folder):
    config = str(folder / "ssh_config")
    return [
        each for each in psutil.process_iter(["cmdline"]) if config in (each.info["cmdline"] or ())
    ]


def answers(held):
    assert held.wait(lambda: held.peers["cam-1"].online, 90)
    return held.ask(held.peers["cam-1"], LogsRequest(1))


@pytest.fixture
def agent(tmp_path, monkeypatch):
    port = free_port()
    server = openssh.LoopbackServer(tmp_path, port)
    # Forwards of the user's own that fail must not matter.
    cam = ["HostName 127.0.0.1", f"Port {port}", f"LocalForward 127.0.0.1:{port} 127.0.0.1:{port}"]
    cam.append(f"RemoteForward 127.0.0.1:{port} 127.0.0.1:{port}")
    hosts = {
        "cam-1": [*cam, "ExitOnForwardFailure yes", "RemoteCommand tmux", "LogLevel QUIET"],
        "off": ["HostName 127.0.0.1", f"Port {free_port()}"],
        "stranger": [*cam, "HostKeyAlias unknown"],
    }
    monkeypatch.setenv("PATH", openssh.client_path(tmp_path, hosts))
    config = replace(enrol("cam-1", "cam-1"), store=str(tmp_path / "store"))
    with server, Agent(config, tmp_path) as started:
        eventually(lambda: "runs as" in started.log)
        yield started
    eventually(lambda: not ssh_processes(tmp_path))


def test_an_unreachable_device_has_sshs_words_and_stops_no_other(agent, tmp_path):
    enrol("cam-2", "off")
    enrol("cam-3", "stranger")
    names = ["cam-1", "cam-2", "cam-3"]
    good, off, stranger = host_tools.deploy(scaler_bundle(tmp_path, 2), devices=names).devices
    assert (good.state, off.state, stranger.state) == ("active", "pending", "pending")
    assert "Connection refused" in off.reason
    assert "Host key verification failed" in stranger.reason
    assert not ssh_processes(tmp_path)


@pytest.mark.full
def test_the_tunnel_outlasts_the_trial_of_a_new_agent(agent, tmp_path):
    agent.stop()
    launched = LaunchedAgent(agent.config, tmp_path).start()
    try:
        wheels = [agent_wheel(tmp_path, "9.0")]
        [device] = host_tools.upgrade_devices(["cam-1"], wheels=wheels, timeout=300).devices
    finally:
        launched.stop()
    assert (device.state, device.agent) == ("active", "9.0"), device


@pytest.mark.full
def test_a_device_that_is_retagged_over_ssh_gets_its_new_tags_model(agent, tmp_path, monkeypatch):
    key, url = SigningKey(agent.config.device_key).public, agent.config.broker.url
    installed = Installation("cam-1", key, "rpi", True, url, None, "", (), "cam-1")
    monkeypatch.setattr("host_tools.enrolment.adding.run_installer", lambda *_: installed)
    versions = []
    for factor, site in ((2, "south"), (3, "north")):
        assert host_tools.add_device("cam-1", tags={"site": site}).models == ()
        bundle = scaler_bundle(tmp_path, factor, target="rpi")
        versions.append(host_tools.deploy(bundle, tags={"site": site}).version)
    back = host_tools.add_device("cam-1", tags={"site": "south"})
    [given] = back.models
    assert (given.version, given.devices[0].state) == (versions[0], "active")
    assert (back.unreachable, back.notes) == (None, ())


@pytest.mark.full
def test_a_device_of_the_first_release_works_until_it_is_given_a_password(
    agent, tmp_path, monkeypatch, caplog
):
    agent.stop()
    config = replace(enrol("cam-1", "cam-1", None), store=str(tmp_path / "old-store"))
    with as_released(Agent(config, tmp_path)) as old, session() as held:
        assert answers(held)
        with pytest.raises(LinkError, match="refused the connection"):
            BlockingLink(config.broker, config.fleet).__enter__()
    assert "`edge device add cam-1`" in caplog.text

    def install(ssh, files, *_):
        """What the installer does to the config and the service, without root."""
        settled = settle(files["agent.toml"].decode(), "offer", render_config(installed), True)
        broker, key = settled.config.broker, SigningKey(config.device_key).public
        old.config_path.write_text(render_config(replace(config, broker=broker)))
        upgrade(old)
        return Installation("cam-1", key, "rpi", True, broker.url, None, "", (), broker.username)

    installed = replace(config, store=SYSTEM_STORE.as_posix())
    monkeypatch.setattr("host_tools.enrolment.adding.run_installer", install)
    caplog.clear()
    try:
        assert host_tools.add_device("cam-1", target="rpi").unreachable is None
    finally:
        old.stop()
    password = find_device(Fleet.open(), "cam-1").ssh.password
    assert password and password == read_config(old.config_path).broker.password
    assert "no password" not in caplog.text


def test_a_dropped_tunnel_is_reopened(agent, tmp_path):
    with session() as held:
        assert answers(held)
        [ssh] = ssh_processes(tmp_path)
        ssh.kill()
        assert held.wait(lambda: agent.log.count("is connected to") >= 2, 90)
        assert answers(held)


def test_commands_share_a_tunnel_and_one_takes_over_from_another_that_is_killed(agent, tmp_path):
    command = [sys.executable, "-c", HOLD_A_SESSION]
    with ExitStack() as stack:
        first = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT))
        stack.callback(first.kill)
        first.stdout.readline()
        second = stack.enter_context(session())
        assert answers(second)
        [ssh] = ssh_processes(tmp_path)

        first.kill()
        assert second.wait(lambda: agent.log.count("is connected to") >= 2, 90)
        assert answers(second)
        assert ssh not in ssh_processes(tmp_path)


def test_a_listener_left_by_a_dead_link_is_evicted_and_another_hosts_is_not(agent, tmp_path):
    command = [sys.executable, "-c", HOLD_A_SESSION]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as first:
        first.stdout.readline()
        [frozen] = ssh_processes(tmp_path)
        frozen.suspend()  # To sshd, a laptop that has gone to sleep.
        first.kill()
    try:
        record = Fleet.open().folder / "tunnels/cam-1.holder"
        ours = record.read_text()
        record.write_text(f"{ours.rpartition(' ')[0]} {'0' * 16}")
        [device] = edge_json("status")["devices"]
        assert not device["online"]
        assert "another computer" in device["unreachable"]

        record.write_text(ours)
        eventually(lambda: host_tools.status().devices[0].online)
    finally:
        frozen.kill()


@pytest.mark.full
def test_a_plan_hears_from_a_tunnelled_device_and_says_which_it_cannot_reach(agent, tmp_path):
    enrol("off", "off")
    bundle, path = scaler_bundle(tmp_path, 2), tmp_path / "fleet.toml"
    path.write_text(f"[[deploy]]\nbundle = '{bundle.name}'\ndevices = ['cam-1', 'off']")
    plan = host_tools.plan(path)
    assert [(each.online, each.at_most) for each in plan.changes] == [(True, False), (False, True)]
    assert "For 'off', this goes by what this computer last heard" in plan.notes[0]
    [table] = host_tools.apply(path).tables
    assert [each.state for each in table.devices] == ["active", "pending"]
    assert not host_tools.plan(path).would_change
