"""The link, against Mosquitto."""

from contextlib import closing

import pytest
from msgspec.structs import replace
from paho.mqtt import publish
from paho.mqtt.client import Client, MQTTMessageInfo

from sdk.errors import LinkError
from sdk.limits import MAX_INBOX_BYTES, MAX_MESSAGE_BYTES
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from tests.processes import Mosquitto


def next_event(mailbox, kind):
    while not isinstance(event := mailbox.get(60), kind):
        assert event is not None, f"no {kind} came"
    return event


def test_it_subscribes_again_when_the_broker_has_restarted(tmp_path):
    mailbox, topics = Mailbox(), [f"t/{n}" for n in range(20)]
    with Mosquitto(tmp_path) as server, closing(Link(server.broker, "a", topics, mailbox)) as link:
        for payload in (b"before", b"after"):
            next_event(mailbox, Connected)
            assert link.publish("t/19", payload)
            assert next_event(mailbox, Received).payload == payload
            server.kill()
            next_event(mailbox, Disconnected)
            assert not link.publish("t/19", b"into the void")
            server.start()


def test_it_connects_again_after_errors_in_and_around_pahos_thread(tmp_path, monkeypatch):
    stop, mailbox = Client.loop_stop, Mailbox()
    monkeypatch.setattr(Client, "loop_stop", lambda client: stop(client).join())
    monkeypatch.setattr(mailbox, "offer", lambda *_: 1 / 0)
    with Mosquitto(tmp_path) as server, closing(Link(server.broker, "a", ["t"], mailbox)) as link:
        next_event(mailbox, Connected)
        link.publish("t", b"x")
        assert "ZeroDivisionError" in next_event(mailbox, Disconnected).reason
        next_event(mailbox, Connected)


def test_a_host_is_connected_to_a_far_broker_once_it_has_what_is_retained(tmp_path, monkeypatch):
    monkeypatch.setattr(Broker, "is_loopback", False)
    monkeypatch.setattr("sdk.mqtt.connection._LULL_SECONDS", 2)
    mailbox = Mailbox()
    with Mosquitto(tmp_path) as server:
        publish.single("t", b"kept", 1, retain=True, hostname="127.0.0.1", port=server.port)
        with closing(Link(server.broker, "a", ["t"], mailbox)):
            assert [type(mailbox.get(60)) for _ in "12"] == [Received, Connected]


def test_a_broker_with_a_small_packet_limit_gives_a_size_hint(tmp_path):
    mailbox = Mailbox()
    server = Mosquitto(tmp_path, "max_packet_size 10000")
    with server, closing(Link(server.broker, "a", ["t"], mailbox)) as link:
        for _ in range(3):
            next_event(mailbox, Connected)
            link.publish("t", bytes(20_000))
            ended = next_event(mailbox, Disconnected)
        assert ended.lasting
        assert "20.0 kB. Raise its packet size limit" in ended.reason
        with pytest.raises(LinkError, match="the limit is"):
            link.publish("t", bytes(MAX_MESSAGE_BYTES + 1))


@pytest.mark.full
def test_it_starts_afresh_when_a_message_is_never_acknowledged(tmp_path, monkeypatch):
    monkeypatch.setattr(MQTTMessageInfo, "is_published", lambda _: False)
    mailbox = Mailbox()
    with Mosquitto(tmp_path) as server:
        broker = replace(server.broker, keepalive=4)
        with closing(Link(broker, "a", ["t"], mailbox)) as link:
            next_event(mailbox, Connected)
            link.publish("t", b"over the quota")
            assert "unacknowledged" in next_event(mailbox, Disconnected).reason
            next_event(mailbox, Connected)


def test_the_mailbox_drops_a_flood_but_never_our_own_events():
    mailbox = Mailbox()
    taken = [mailbox.offer(n, MAX_INBOX_BYTES // 3) for n in range(4)]
    mailbox.put("ours")
    assert taken == [True, True, False, False]
    assert [mailbox.get(0) for _ in range(4)] == [0, 1, "ours", None]
