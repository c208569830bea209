"""`edge doctor`, against a Mosquitto that lacks one thing at a time."""

import pytest

from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.broker_checks import broker_findings
from host_tools.fleet.home import Fleet
from sdk.protocol.broker import Broker
from tests.processes import Mosquitto, free_port


def problems(broker):
    fleet = Fleet.open()
    fleet.set_broker(broker)
    found = [each for each in broker_findings(fleet, broker) if each.level == "problem"]
    return {each.subject: f"{each.detail} {each.fix}" for each in found}


@pytest.mark.parametrize(
    ("setting", "subject", "said"),
    [
        ("max_qos 0", "QoS 1", "max_qos"),
        ("retain_available false", "retained messages", "retain_available"),
        ("max_packet_size 100000", "large messages", "131072"),
        ("message_size_limit 100000", "large messages", "131072"),
        ("acl_file RULES", "topics", "/+/piece"),
    ],
)
def test_what_a_broker_lacks_is_named_with_its_fix(tmp_path, monkeypatch, setting, subject, said):
    # Some of these settings hide that the broker is Mosquitto, which needs no wait.
    monkeypatch.setattr("sdk.mqtt.connection._LULL_SECONDS", 0)
    rules = tmp_path / "rules"
    allowed = ("_echo/+", "_fleet/#", "+/desired", "+/request")
    rules.write_text("".join(f"topic edgeship/+/{topic}\n" for topic in allowed))
    with Mosquitto(tmp_path, setting.replace("RULES", str(rules))) as mosquitto:
        found = problems(mosquitto.broker)
    assert list(found) == [subject]
    assert said in found[subject]


def test_a_broker_with_its_defaults_passes_and_is_left_as_it_was(tmp_path):
    with Mosquitto(tmp_path) as mosquitto:
        assert problems(mosquitto.broker) == {}
        with BlockingLink(mosquitto.broker, "any", lambda _: ["edgeship/#"]) as link:
            assert link.catch_up() == []


def test_a_broker_that_is_down_is_one_problem():
    assert list(problems(Broker.on_loopback(free_port()))) == ["broker"]
