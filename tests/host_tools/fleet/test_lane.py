from types import SimpleNamespace

from host_tools.fleet.connection.lane import Lane, lane_size
from sdk.protocol.broker import Broker
from sdk.protocol.mailbox import Mailbox
from sdk.protocol.messages import Want
from sdk.protocol.wire import Piece

DIGEST = "a" * 64


def test_devices_take_turns_and_one_that_asks_twice_is_served_once(monkeypatch):
    sent = []

    def publish(topic, payload, retain):
        sent.append((topic.split("/")[2], Piece.decode(payload).number))

    link = SimpleNamespace(backlog=1000, publish=publish)
    monkeypatch.setattr("host_tools.fleet.connection.lane.Link", lambda *_: link)
    shelf = SimpleNamespace(pieces=lambda want: [Piece(want.blob, want.first, b"x")])
    lane = Lane(Broker.on_loopback(1), "fleet", [], Mailbox())
    for device, count in (("a", 2), ("b", 2), ("a", 3)):
        lane.owe(device, Want(DIGEST, DIGEST, 0, count))
    lane.send_pieces(shelf)
    assert sent == []

    link.backlog = 0
    lane.send_pieces(shelf)
    assert sent == [("a", 0), ("b", 0), ("a", 1), ("b", 1), ("a", 2)]
    assert not lane.owes_pieces


def test_a_lane_keeps_within_the_broker_s_limit_on_subscriptions():
    assert lane_size(Broker("mqtts://broker.test", max_subscriptions=50)) == 8
