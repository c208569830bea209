from types import SimpleNamespace

from host_tools.connection.session.peer_group import PeerGroup, group_size
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.protocol.messages import Want
from sdk.protocol.wire import Piece

DIGEST = "a" * 64


def test_devices_take_turns_and_one_that_asks_twice_is_served_once(monkeypatch):
    sent = []

    def publish(topic, payload, retain):
        sent.append((topic.split("/")[2], Piece.decode(payload).number))

    link = SimpleNamespace(backlog=1000, publish=publish)
    monkeypatch.setattr("host_tools.connection.session.peer_group.Link", lambda *_: link)
    version_store = SimpleNamespace(pieces=lambda want: [Piece(want.blob, want.first, b"x")])
    group = PeerGroup(Broker.on_loopback(1), "fleet", [], Mailbox())
    for device, count in (("a", 2), ("b", 2), ("a", 3)):
        group.queue_pieces(device, Want(DIGEST, DIGEST, 0, count))
    group.send_pieces(version_store)
    assert sent == []

    link.backlog = 0
    group.send_pieces(version_store)
    assert sent == [("a", 0), ("b", 0), ("a", 1), ("b", 1), ("a", 2)]
    assert not group.has_queued_pieces


def test_a_group_keeps_within_the_broker_s_limit_on_subscriptions():
    assert group_size(Broker("mqtts://broker.test", max_subscriptions=50)) == 8
