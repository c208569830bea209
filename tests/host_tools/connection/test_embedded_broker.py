import pytest
from msgspec.structs import replace

from host_tools.connection.embedded_broker import (
    HOST,
    BrokerClient,
    Endpoint,
    embedded_broker,
    loopback_login,
)
from sdk.bundle.signing import SigningKey
from sdk.mqtt.events import Connected
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.channels import Channel
from sdk.protocol.presence import beacon_of
from sdk.protocol.topics import Topics

KEY, TOPICS = SigningKey(), Topics("edgeship", "f")
OWN = TOPICS.of("cam", Channel.PIECE)


@pytest.fixture(scope="module")
def host():
    guests = {"cam": BrokerClient(KEY.public, "sesame"), "old": BrokerClient(KEY.public, None)}
    with embedded_broker(Endpoint("f", guests.get)) as broker:
        yield broker


def outcome(broker, topic, beacon=None):
    link = Link(broker, "client", [topic], mailbox := Mailbox(), beacon=beacon)
    event = mailbox.get(60)
    link.close()
    return "in" if isinstance(event, Connected) else event.reason


@pytest.mark.parametrize(
    ("name", "password", "topic", "words"),
    [
        ("cam", "sesame", OWN, "in"),
        ("cam", "sesame", TOPICS.keys, "in"),
        ("cam", "sesame", TOPICS.of("old", Channel.PIECE), "it refused a subscription"),
        ("cam", "sesame", "#", "it refused a subscription"),
        ("cam", "wrong", OWN, "it refused the connection"),
        (None, None, OWN, "it refused the connection"),
        ("old", "sesame", TOPICS.keys, "it refused the connection"),
        (HOST, "sesame", OWN, "it refused the connection"),
    ],
)
def test_a_login_opens_only_its_own_topics(host, name, password, topic, words):
    assert outcome(loopback_login(host.port, name, password), topic).startswith(words)


def test_only_a_device_that_has_no_password_is_known_by_its_will(host):
    nameless = replace(host, username=None, password=None)
    assert outcome(nameless, TOPICS.keys, beacon_of("old", KEY, TOPICS)) == "in"
    for name, key in (("old", SigningKey()), ("cam", KEY), ("stranger", KEY)):
        refusal = outcome(nameless, TOPICS.keys, beacon_of(name, key, TOPICS))
        assert "refused the connection" in refusal


def test_a_device_writes_only_its_own_topics(host):
    other = TOPICS.of("old", Channel.REPORT)
    listener = Link(host, "host", [other, TOPICS.keys, OWN], heard := Mailbox())
    device = Link(loopback_login(host.port, "cam", "sesame"), "cam", [OWN], told := Mailbox())
    try:
        assert isinstance(heard.get(60), Connected) and isinstance(told.get(60), Connected)
        for topic in (other, TOPICS.keys, OWN):
            assert device.publish(topic, b"x")
        assert heard.get(60).topic == OWN
    finally:
        device.close()
        listener.close()


def test_its_host_does_not_wait_for_late_retained_messages(host, monkeypatch):
    monkeypatch.setattr("sdk.mqtt.connection._LULL_SECONDS", 600)
    link = Link(host, "host", [OWN], mailbox := Mailbox())
    event = mailbox.get(20)
    link.close()
    assert isinstance(event, Connected)
