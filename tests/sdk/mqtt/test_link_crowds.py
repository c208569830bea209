"""What a link does for the sake of large fleets."""

from collections import Counter
from contextlib import closing

from sdk.mqtt.events import Received
from sdk.mqtt.link import Link, retry_delay
from sdk.mqtt.mailbox import Mailbox
from tests.processes import Mosquitto, eventually


def test_devices_that_lose_their_broker_together_return_spread_out():
    seconds = Counter(int(retry_delay(1, False, one_of_many=True)) for _ in range(5000))
    assert max(seconds.values()) < 5000 * 0.15
    assert all(retry_delay(99, False, one_of_many=True) <= 60 for _ in range(100))


def test_more_retained_messages_than_mosquitto_queues_all_arrive(tmp_path):
    topics, mailbox = [f"t/{number}" for number in range(1040)], Mailbox()
    with Mosquitto(tmp_path) as server:
        with closing(Link(server.broker, "writer", ["unused"], Mailbox())) as writer:
            eventually(lambda: writer.connected)
            assert all(writer.publish(topic, b"x", retain=True) for topic in topics)
            eventually(lambda: not writer.backlog)
        with closing(Link(server.broker, "reader", topics, mailbox)):
            heard = set()
            while len(heard) < len(topics) and (event := mailbox.get(30)) is not None:
                if isinstance(event, Received):
                    heard.add(event.topic)
    assert heard == set(topics)
