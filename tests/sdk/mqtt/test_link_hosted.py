"""The link at brokers that have quotas, or that send retained messages in their own time."""

import time
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace
from paho.mqtt import publish

from agent.link.uplink import Uplink
from sdk.bundle.signing import SigningKey
from sdk.mqtt.connection import VERSION_TOPIC
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.channels import Channel
from sdk.protocol.topics import Topics
from sdk.protocol.trust import Trust
from sdk.setup.device_config import DeviceConfig
from tests.hosted_broker import HostedBroker
from tests.processes import Mosquitto

TOPICS = Topics("edgeship", "fleet")


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path) as started:
        yield started


def retain(mosquitto, topic):
    publish.single(topic, b"kept", 1, retain=True, hostname="127.0.0.1", port=mosquitto.port)


def hiding_its_version(verdict="refuse"):
    return lambda topics: verdict if topics == [VERSION_TOPIC] else "pass"


def uplink_to(broker, mailbox):
    key = SigningKey()
    config = DeviceConfig(
        name="cam", fleet="fleet", root_key=key.public, device_key=key.reveal(), broker=broker
    )
    return closing(Uplink(config, Trust.pinned("fleet", key.public), mailbox))


@pytest.mark.parametrize("verdict", ["refuse", "hang up"])
def test_a_host_awaits_late_retained_messages_on_loopback_too(mosquitto, monkeypatch, verdict):
    monkeypatch.setattr("sdk.mqtt.connection._LULL_SECONDS", 60)
    retain(mosquitto, "t")
    hosted = HostedBroker(mosquitto, hiding_its_version(verdict), late={"t": 0.1})
    with hosted, closing(Link(hosted.broker, "a", ["t"], mailbox := Mailbox())):
        assert isinstance(mailbox.get(60), Received)


def test_nobody_waits_at_a_mosquitto_on_loopback(mosquitto, monkeypatch):
    monkeypatch.setattr("sdk.mqtt.connection._LULL_SECONDS", 600)
    monkeypatch.setattr("sdk.mqtt.connection._FIRST_TOPIC_SECONDS", 600)
    mailbox = Mailbox()
    with closing(Link(mosquitto.broker, "a", ["t"], mailbox)), uplink_to(mosquitto.broker, mailbox):
        assert [type(mailbox.get(20)) for _ in "12"] == [Connected, Connected]


def test_a_device_reads_revocations_before_its_entries(mosquitto):
    in_order = [TOPICS.keys, TOPICS.of("cam", Channel.DESIRED)]
    for topic in in_order:
        retain(mosquitto, topic)
    hosted = HostedBroker(mosquitto, hiding_its_version(), late={TOPICS.keys: 0.3})
    with hosted, uplink_to(hosted.broker, mailbox := Mailbox()):
        events = [mailbox.get(60) for _ in "123"]
    assert [each.topic for each in events if isinstance(each, Received)] == in_order


def test_a_device_connects_to_a_broker_that_has_lost_the_key_lists(mosquitto, monkeypatch):
    monkeypatch.setattr("sdk.mqtt.connection._FIRST_TOPIC_SECONDS", 0.05)
    hosted = HostedBroker(mosquitto, hiding_its_version())
    with hosted, uplink_to(hosted.broker, mailbox := Mailbox()):
        assert isinstance(mailbox.get(60), Connected)


def test_a_link_whose_repeated_subscription_is_refused_starts_afresh(mosquitto):
    verdicts, mailbox = iter(["pass", "refuse"]), Mailbox()
    with HostedBroker(mosquitto, lambda _: next(verdicts, "pass")) as hosted:
        broker = replace(hosted.broker, max_subscriptions=50)
        with closing(Link(broker, "a", ["t"], mailbox, on_device=True)) as link:
            assert isinstance(mailbox.get(60), Connected)
            link.reread("t")
            assert not mailbox.get(60).lasting
            assert isinstance(mailbox.get(60), Connected)


def test_connections_share_the_quota_of_subscriptions(mosquitto):
    mailbox, topics, began = Mailbox(), [f"t/{n}" for n in range(50)], time.monotonic()
    with HostedBroker(mosquitto, lambda _: "pass") as hosted, ExitStack() as stack:
        broker = replace(hosted.broker, max_subscriptions=50)
        for client in "abcde":
            stack.enter_context(closing(Link(broker, client, topics, mailbox)))
        assert [type(mailbox.get(60)) for _ in "abcde"] == [Connected] * 5
    made = 0
    for moment, batch in sorted(hosted.subscribes):
        made += len(batch)
        assert made <= 50 + 400 * (moment - began)
    assert made == 250


@pytest.mark.parametrize("failures", [["refuse", "ignore", "refuse"], ["refuse"] * 4])
def test_subscriptions_over_a_quota_are_retried_a_few_times(mosquitto, monkeypatch, failures):
    monkeypatch.setattr("sdk.mqtt.subscriber._FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("sdk.mqtt.subscriber._PACED_ANSWER_SECONDS", 1)
    retain(mosquitto, "t/9")
    verdicts, topics = iter(failures), [f"t/{n}" for n in range(10)]

    def decide(batch):
        return next(verdicts, "pass") if "t/9" in batch else "pass"

    with HostedBroker(mosquitto, decide) as hosted:
        broker = replace(hosted.broker, max_subscriptions=50)
        with closing(Link(broker, "a", topics, mailbox := Mailbox())):
            event = mailbox.get(60)
    if len(failures) == 4:
        assert isinstance(event, Disconnected)
        assert event.lasting
        assert "refused a subscription" in event.reason
    else:
        assert (event.topic, event.payload) == ("t/9", b"kept")
        assert [len(batch) for _, batch in hosted.subscribes] == [8, 2, 2, 2, 2]
