"""`edge hub` as a process, with Mosquitto and real agents."""

import os
import random
import shutil
import signal
import socket
import ssl
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from msgspec.structs import replace

import host_tools
from agent.state.ledger_file import read_ledger
from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.hub.client import seek_hub
from host_tools.enrolment.clones.join_tokens import create_join_token
from host_tools.enrolment.keys import add_key, revoke_key
from host_tools.fleet.devices import (
    Device,
    all_devices,
    new_config,
    read_device,
    register,
    register_all,
)
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import read_secret
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.sync import sync
from host_tools.hub.broker.authority import login_for
from host_tools.hub.broker.certificates import login_name
from host_tools.hub.config import read_hub_config
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError, LinkError
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.channels import Channel
from sdk.protocol.topics import Topics, shard_of
from sdk.setup.device_config import read_config
from tests.processes import Agent, Hub, eventually
from tests.system.rig import scaler_bundle

# MQTT's first packet, from the client "slow", with no keepalive.
CONNECT_FOR_EVER = b"\x10\x10\x00\x04MQTT\x04\x02\x00\x00\x00\x04slow"


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A hub that a busy computer holds up is not taken for dead. A dead one leaves its will."""
    for name in ("_FIRST_ANSWER_SECONDS", "_SILENCE_SECONDS"):
        monkeypatch.setattr(f"host_tools.connection.hub.client.{name}", 90)


def padding(size):
    return random.Random(size).randbytes(size)


def retained(broker, fleet, topics):
    with BlockingLink(broker, fleet.id, lambda _: topics) as link:
        return {each.topic: each.payload for each in link.catch_up()}


def has_kept(history, device, report):
    desired, kept = history.retained(device) or (b"", None)
    return b"scaler" in desired and kept == report


def version_on(agent):
    pointer = agent.store.pointer("scaler")
    return pointer and pointer.active.version[:8]


def test_a_device_that_comes_back_after_host_hub_and_broker_have_gone_gets_its_model(rig):
    early, late = rig.device("early", "rpi"), rig.enrol("late", "rpi")
    fleet, topics = rig.fleet, Topics("edgeship", rig.fleet.id)
    hub = rig.enter_context(Hub(rig.folder))
    bundle = rig.bundle(2, padding=padding(1_000_000), target="rpi")
    deployment = host_tools.deploy(bundle, confirm=True, min_active=1, timeout=300)
    served, waiting = deployment.devices
    assert (served.state, waiting.state) == ("active", "pending")
    assert 1_000_000 < served.bytes_received < 1_600_000  # From both, it would be twice as much.
    early.stop()

    names = [topics.keys, topics.standing, topics.roster(shard_of("late"))]
    names += [topics.of(name, Channel.DESIRED) for name in ("early", "late")]
    names += [topics.of("early", Channel.REPORT)]
    before = retained(rig.mosquitto.broker, fleet, names)
    assert set(before) == set(names)
    home = Fleet.at(hub.data)
    with open_history(home) as history:  # It can restore only what it has heard.
        for name, report in (("early", before[names[-1]]), ("late", None)):
            eventually(partial(has_kept, history, read_device(fleet, name), report))
    eventually(lambda: read_orders(home))
    hub.stop()
    assert hub.process.returncode == 0
    rig.mosquitto.kill()
    rig.mosquitto.start()
    assert retained(rig.mosquitto.broker, fleet, names) == {}

    hub.start()
    eventually(lambda: retained(rig.mosquitto.broker, fleet, names) == before)
    late.start()
    eventually(lambda: version_on(late) == deployment.version)
    assert not home.can_sign
    with open_history(home) as history:

        def recorded_state():
            last = history.last_report(read_device(home, "late"))
            return last and "scaler" in last.report.models and last.report.models["scaler"].state

        eventually(lambda: recorded_state() == "active")
    assert "Traceback" not in hub.log and "Refused" not in hub.log


class Managed(ExitStack):
    """A fleet whose broker is the hub's."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.hub = self.enter_context(Hub(folder, own_broker=True))
        self.fleet = Fleet.open()
        self.topics = Topics("edgeship", self.fleet.id)

    def enrol(self, name, *, publish=True):
        config = new_config(self.fleet, name, None)
        key = SigningKey(config.device_key)
        register(self.fleet, Device(name, key.public, "rpi", {}))
        if publish:
            sync(self.fleet)
            # It says so once the rules are in force. An earlier connection would be cut.
            followed = f"follows: {len(all_devices(self.fleet))}."
            eventually(lambda: followed in self.hub.log)
        broker = login_for(self.fleet, "device", key)
        return replace(config, broker=broker, store=str(self.folder / f"{name}-store"))

    def agent(self, config):
        return self.enter_context(Agent(config, self.folder))

    def add_key(self, name):
        """Its login, whose rules are in force once the next `enrol` has returned."""
        add_key(name, path := self.folder / f"{name}.key")
        rules = self.hub.data / "mosquitto" / "access.conf"
        secret = read_secret(path)
        login = login_name("operator", SigningKey(secret.private_key).public)
        eventually(lambda: login in rules.read_text())
        return secret.broker

    def retained(self, *topics):
        return retained(self.fleet.settings.broker, self.fleet, topics)

    def listen(self, broker, topics):
        """A connection that is up, and the mailbox of what becomes of it."""
        mailbox = Mailbox()
        link = Link(broker, f"test-{os.urandom(4).hex()}", topics, mailbox)
        self.callback(link.close)
        eventually(lambda: isinstance(mailbox.get(0.1), Connected))
        return link, mailbox


@pytest.fixture
def managed(tmp_path):
    with Managed(tmp_path) as started:
        yield started
    assert "Traceback" not in started.hub.log


def is_refused(broker, fleet):
    try:
        with BlockingLink(broker, fleet.id):
            return False
    except LinkError:
        return True


@pytest.mark.full
def test_its_own_broker_serves_a_detached_deployment_and_outlasts_being_killed(managed):
    config = managed.enrol("cam-1")
    bundle = scaler_bundle(managed.folder, 2, padding=padding(200_000), target="rpi")
    deployment = host_tools.deploy(bundle, devices=["cam-1"], detach=True)
    assert deployment.served_later and deployment.devices[0].state == "pending"
    desired = managed.topics.of("cam-1", Channel.DESIRED)
    before = managed.retained(desired)

    first = managed.hub.mosquitto_pid
    os.kill(first, signal.SIGKILL)
    eventually(lambda: managed.hub.log.count("is connected to") >= 2)
    eventually(lambda: managed.retained(desired) == before)
    managed.hub.kill()  # Its Mosquitto is left behind, and holds the port.
    managed.hub.start()

    agent = managed.agent(config)
    eventually(lambda: version_on(agent) == deployment.version)
    last = managed.hub.mosquitto_pid
    managed.hub.stop()
    assert managed.hub.process.returncode == 0
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_a_device_can_use_only_its_own_topics(managed):
    one, _ = managed.enrol("one"), managed.enrol("two")
    topics, fleet = managed.topics, managed.fleet
    everything = [topics.of(name, channel) for name in ("one", "two") for channel in Channel]
    everything += [topics.keys, topics.standing, topics.roster(0), topics.echo("x"), "elsewhere"]
    own = {channel: topics.of("one", channel) for channel in Channel}
    link, mailbox = managed.listen(one.broker, ["#"])

    def heard_by_the_device(payload):
        heard = set()
        while own[Channel.TRACE] not in heard:
            event = mailbox.get(30)
            heard |= {event.topic} if event.payload == payload else set()
        return heard

    last_the_trace = [*sorted(set(everything) - {own[Channel.TRACE]}), own[Channel.TRACE]]
    with BlockingLink(fleet.settings.broker, fleet.id, lambda _: everything) as owner:
        for topic in last_the_trace:
            link.publish(topic, b"from the device")
        heard_by_the_device(b"from the device")
        written = {each.topic for each in owner.catch_up() if each.payload == b"from the device"}
        for topic in last_the_trace:
            owner.publish(topic, b"from the owner")
        read = heard_by_the_device(b"from the owner")
    assert written == {
        f"edgeship/{fleet.id}/one/{name}"
        for name in ("report", "progress", "want", "reply", "presence", "trace")
    }
    assert read == {topics.keys} | {
        f"edgeship/{fleet.id}/one/{name}" for name in ("desired", "piece", "request", "trace")
    }
    assert is_refused(replace(one.broker, certificate=None, private_key=None), fleet)


def test_a_revoked_device_key_or_token_is_cut_off_and_stays_out(managed):
    fleet, topics = managed.fleet, managed.topics
    create_join_token("image", managed.folder / "image.toml", target="rpi")
    logins = {
        "ci": managed.add_key("ci"),
        "image": read_config(managed.folder / "image.toml").broker,
        "cam-1": managed.enrol("cam-1").broker,
    }
    _, bystander = managed.listen(managed.enrol("cam-2").broker, ["#"])
    left = topics.of("nobody", Channel.DESIRED)
    with BlockingLink(logins["ci"], fleet.id) as link:
        link.publish(left, b"the operator's", retain=True)
        link.catch_up()

    for name, broker in logins.items():
        link, mailbox = managed.listen(broker, [topics.keys])
        (host_tools.remove_device if name == "cam-1" else revoke_key)(name)
        eventually(lambda: isinstance(mailbox.get(0.1), Disconnected))  # noqa: B023
        eventually(lambda: is_refused(broker, fleet) and not link.connected)  # noqa: B023
        link.close()
    assert not any(isinstance(each, Disconnected) for each in iter(lambda: bystander.get(0), None))
    assert managed.retained(left) == {left: b"the operator's"}

    managed.hub.stop()
    managed.hub.start()
    assert is_refused(logins["cam-1"], fleet) and not is_refused(fleet.settings.broker, fleet)


def test_a_handshake_from_before_a_revocation_is_cut_whenever_it_logs_in(managed):
    broker = managed.enrol("cam-1").broker
    plain = socket.create_connection((broker.host, broker.port), timeout=90)
    with broker.tls_context().wrap_socket(plain, server_hostname=broker.host) as slow:
        host_tools.remove_device("cam-1")
        eventually(lambda: is_refused(broker, managed.fleet))
        with suppress(ConnectionError, ssl.SSLEOFError):  # It is the timeout that fails the test.
            slow.sendall(CONNECT_FOR_EVER)
            while slow.recv(16):
                pass


@pytest.mark.full
def test_a_device_follows_new_credentials_and_then_refuses_the_old_hub(managed):
    hub, agent = managed.hub, managed.agent(managed.enrol("cam-1")).wait_until_connected()
    old, new = hub.config.read_text(), managed.folder / "new.toml"
    old_login = read_hub_config(hub.config).broker
    host_tools.init_hub(new, revoke_old=True)
    with pytest.raises(LinkError, match="credentials have been replaced"):
        sync(Fleet.open())

    hub.stop()
    hub.config.write_text(new.read_text())
    hub.start()
    eventually(lambda: read_ledger(agent.store).keys == Fleet.open().trust.chain)
    assert eventually(lambda: host_tools.status().devices[0].online)
    link, mailbox = managed.listen(old_login, [managed.topics.keys])
    assert isinstance(mailbox.get(30), Disconnected)
    link.close()

    hub.stop()
    hub.config.write_text(old)
    with pytest.raises(InputError, match="have been replaced"):
        host_tools.run_hub(hub.config)
    shutil.rmtree(hub.data)
    hub.start()
    eventually(lambda: "credentials have been replaced" in agent.log)
    agent.stop()
    refusals = agent.log.count("have been replaced")
    agent.start()
    eventually(lambda: agent.log.count("have been replaced") > refusals)


def test_a_device_that_connects_before_its_record_is_published_is_not_left_deaf(managed):
    config = managed.enrol("cam-1", publish=False)
    _, mailbox = managed.listen(config.broker, [managed.topics.keys])
    assert mailbox.get(0) is None
    sync(managed.fleet)
    eventually(lambda: getattr(mailbox.get(0.1), "topic", None) == managed.topics.keys)


@pytest.mark.full
def test_an_operator_never_sees_the_broker_before_its_records_are_back(managed):
    operator = managed.add_key("ci")
    managed.enrol("cam-1")
    roster = managed.topics.roster(shard_of("cam-1"))
    _, mailbox = managed.listen(operator, [roster])
    os.kill(managed.hub.mosquitto_pid, signal.SIGKILL)
    eventually(lambda: isinstance(mailbox.get(0.1), Disconnected))
    first = eventually(lambda: isinstance(event := mailbox.get(0.1), Received) and event)
    assert first.retained


@pytest.mark.full
def test_a_full_hub_refuses_a_version_and_the_host_serves_it_instead(rig, agent):
    rig.enter_context(Hub(rig.folder, max_disk="100kB"))
    bundle = rig.bundle(2, padding=padding(200_000))
    with pytest.raises(LinkError, match="max_disk"):
        host_tools.deploy(bundle, devices=["cam-1"], detach=True)
    deployment = host_tools.deploy(bundle, devices=["cam-1"], timeout=120)
    assert deployment.devices[0].state == "active" and not deployment.served_later


@pytest.mark.full
def test_new_root_keys_cost_the_hub_no_device_and_no_data(managed):
    config = managed.enrol("cam-1")
    bundle = scaler_bundle(managed.folder, 2, target="rpi")
    deployment = host_tools.deploy(bundle, devices=["cam-1"], detach=True)
    host_tools.replace_keys(adopt=True)
    agent = managed.agent(config)
    eventually(lambda: version_on(agent) == deployment.version)


@pytest.mark.full
def test_the_host_serves_in_the_place_of_a_hub_that_dies(rig):
    agent, hub = rig.enrol(), rig.enter_context(Hub(rig.folder))

    def switch_over(text):
        if "offline" in text and agent.process is None:  # The hand-over is done.
            hub.kill()
            agent.start()

    bundle = rig.bundle(2, padding=padding(200_000))
    deployment = host_tools.deploy(bundle, devices=["cam-1"], timeout=120, progress=switch_over)
    assert deployment.shipment.source == "hub" and deployment.devices[0].state == "active"
    with seek_hub(rig.fleet) as client:
        assert not client.alive


@pytest.mark.full
def test_a_thousand_devices_state_is_restored(managed):
    fleet, topics = managed.fleet, managed.topics
    names = [f"cam-{number}" for number in range(1000)]
    register_all(fleet, [Device(name, SigningKey().public, "rpi", {}) for name in names])
    bundle = scaler_bundle(managed.folder, 2, target="rpi")
    host_tools.deploy(bundle, confirm=True, detach=True)
    wanted = {topics.of(name, Channel.DESIRED) for name in names}
    wanted |= {topics.roster(shard_of(name)) for name in names}
    before = managed.retained(*wanted)
    assert set(before) == wanted
    eventually(lambda: "follows: 1000" in managed.hub.log)
    with open_history(home := Fleet.at(managed.hub.data)) as history:
        devices = all_devices(home)
        eventually(lambda: all(b"scaler" in (history.retained(d) or [b""])[0] for d in devices))
    managed.hub.kill()
    managed.hub.start()
    eventually(lambda: managed.retained(*wanted) == before)
