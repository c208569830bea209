"""A runaway publisher, on the test's own Mosquitto."""

import os
import resource
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from paho.mqtt import publish

from sdk.limits import MAX_MESSAGE_BURST, MAX_MESSAGE_BYTES, MIB, PIECE_BYTES
from sdk.mqtt.events import Connected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.channels import Channel
from sdk.protocol.topics import Topics
from tests.processes import Mosquitto, eventually
from tests.sdk.mqtt.test_link import next_event
from tests.system.rig import deploy, factor_served

RESTS = "ignored for some seconds"


def send_all(server, messages):
    publish.multiple(messages, hostname="127.0.0.1", port=server.port)


def test_a_flood_is_cut_off_and_the_state_that_it_hid_arrives(tmp_path, caplog):
    mailbox, flood = Mailbox(), [("state", bytes(PIECE_BYTES), 1, False)] * MAX_MESSAGE_BURST
    with Mosquitto(tmp_path) as server:
        link = Link(server.broker, "device", ["state", "other"], mailbox, on_device=True)
        with closing(link):
            next_event(mailbox, Connected)
            send_all(server, [*flood, ("state", b"wanted", 1, True), ("other", b"too", 1, False)])
            heard = []
            while not {b"wanted", b"too"} <= set(heard):
                heard.append(next_event(mailbox, Received).payload)
    assert len(heard) < len(flood)
    assert RESTS in caplog.text


@contextmanager
def flooding(rig, channel, payload):
    topic, over = Topics("edgeship", rig.fleet.id).of("cam-1", channel), threading.Event()

    def flood():
        while not over.wait(0.01):
            send_all(rig.mosquitto, [(topic, payload, 0, False)] * 100)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@pytest.mark.full
@pytest.mark.parametrize("channel", [Channel.DESIRED, Channel.PIECE, Channel.REQUEST])
def test_an_agent_with_little_memory_outlasts_a_flood(rig, agent, channel):
    deploy(rig.bundle(2, padding=os.urandom(20 * MIB)))
    assert RESTS not in agent.log
    ledger = agent.store.agent / "ledger.json"
    written, pid = ledger.stat().st_mtime_ns, agent.process.pid
    held = int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (held + 32 * MIB, before[1]))
    with flooding(rig, channel, bytes(MAX_MESSAGE_BYTES)):
        eventually(lambda: RESTS in agent.log)
    assert (ledger.stat().st_mtime_ns, agent.process.poll()) == (written, None)
    assert "not connected" not in agent.log
    resource.prlimit(pid, resource.RLIMIT_DATA, before)  # The race's processes would inherit it.
    assert (deploy(rig.bundle(3)).state, factor_served()) == ("active", 3)
