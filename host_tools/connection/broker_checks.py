"""Tests the features that edgeship needs of a broker, on topics that no device uses."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from host_tools.connection.blocking_link import BlockingLink, QosError
from host_tools.connection.hub.client import seek_hub
from host_tools.fleet.home import Fleet
from sdk.base.text import format_size, one_line
from sdk.errors import EdgeError, LinkError
from sdk.limits import KIB, MAX_MESSAGE_BYTES
from sdk.protocol.broker import Broker
from sdk.protocol.channels import FROM_DEVICE, TO_DEVICE
from sdk.protocol.topics import ROSTER_SHARDS, Topics
from sdk.setup.diagnosis import Finding
from sdk.version import VERSION

# This stands for a device in topics. No real device's name starts with an underscore.
_NOBODY = "_doctor"
# The most that one connection needs: the roster, the keys, the standing orders and an echo.
_SUBSCRIPTIONS = ROSTER_SHARDS + 3
_ECHO_SECONDS = 10
_RULES = "give this login the rules that docs/reference/broker-rules.md lists"


def broker_findings(fleet: Fleet, broker: Broker) -> Iterator[Finding]:
    """Run each check on a connection of its own, because a broker refuses by disconnecting."""
    checks = _BrokerChecks(fleet, broker)
    # If either of these fails, the other checks would fail for the same reason.
    for finding in (checks.connection, checks.qos):
        yield (found := finding())
        if found.level == "problem":
            return
    yield from (checks.retention(), checks.size(), checks.topics(), checks.subscriptions())
    yield _hub_finding(fleet)


class _BrokerChecks:
    def __init__(self, fleet: Fleet, broker: Broker) -> None:
        self._fleet, self._broker = fleet, broker
        self._topics = Topics(broker.prefix, fleet.id)

    def connection(self) -> Finding:
        fix = "check its address and your login: edge init --broker URL"
        if self._broker.server_name:
            fix = "start `edge hub` on its server; if it runs, this key may have been revoked"
        return _finding("broker", f"{self._broker.url} takes this login", fix, self._connect)

    def qos(self) -> Finding:
        fix = f"allow QoS 1 (Mosquitto: max_qos; EMQX: mqtt.max_qos_allowed), and {_RULES}"
        return _finding("QoS 1", "messages are passed on", fix, lambda: self._echo(b"x"))

    def retention(self) -> Finding:
        fix = (
            "turn retained messages on (Mosquitto and EMQX: retain_available; AWS IoT: allow "
            "iot:RetainPublish)"
        )
        return _finding("retained messages", "a later client gets them", fix, self._retain)

    def size(self) -> Finding:
        fix = (
            f"raise its limit to {MAX_MESSAGE_BYTES + 8 * KIB} bytes (Mosquitto: max_packet_size "
            "and message_size_limit; EMQX: mqtt.max_packet_size)"
        )
        passed = f"{MAX_MESSAGE_BYTES // KIB} KiB pass"
        return _finding("large messages", passed, fix, lambda: self._echo(bytes(MAX_MESSAGE_BYTES)))

    def topics(self) -> Finding:
        passed = "a host's are open; a device's own rules show in `edge doctor --device`"
        return _finding("topics", passed, _RULES, self._use_topics)

    def subscriptions(self) -> Finding:
        count = min(self._broker.max_subscriptions or _SUBSCRIPTIONS, _SUBSCRIPTIONS)
        fix = (
            f"allow {count} on a connection (EMQX: mqtt.max_subscriptions), or give its limit to "
            "`edge init` as --max-subscriptions (AWS IoT: 50)"
        )
        many = [self._topics.of(f"{_NOBODY}{number}", TO_DEVICE[0]) for number in range(count - 1)]
        passed = f"{count} on one connection"
        return _finding("subscriptions", passed, fix, lambda: self._echo(b"x", many))

    def _link(self, topics: list[str] | None = None) -> BlockingLink:
        return BlockingLink(self._broker, self._fleet.id, lambda _: topics or ())

    def _connect(self) -> None:
        with suppress(QosError), self._link():  # The next check reports that.
            pass

    def _echo(self, payload: bytes, also: list[str] | None = None) -> None:
        with self._link(also) as link:
            link.publish(link.echo, payload)
            if not any(each.payload == payload for each in link.catch_up(_ECHO_SECONDS)):
                raise LinkError(f"It dropped a message of {format_size(len(payload))}.")

    def _retain(self) -> None:
        with self._link() as writer:
            writer.publish(writer.echo, b"x", retain=True)
            try:
                writer.catch_up(_ECHO_SECONDS)
                with self._link([writer.echo]) as reader:
                    if not any(each.retained for each in reader.catch_up(_ECHO_SECONDS)):
                        raise LinkError("A client that subscribed later did not get one.")
            finally:
                writer.publish(writer.echo, b"", retain=True)

    def _use_topics(self) -> None:
        """Check that a message on each topic comes back: brokers acknowledge denied ones too."""
        topics, written = self._topics, []
        if self._fleet.can_sign:
            written = [topics.of(_NOBODY, channel) for channel in TO_DEVICE]
            written.append(f"{topics.roster(0).rpartition('/')[0]}/{_NOBODY}")
        read = [topics.keys, topics.standing, *(topics.of(_NOBODY, each) for each in FROM_DEVICE)]
        with self._link([*written, *read]) as link:
            for topic in written:
                link.publish(topic, b"x")
            back = {each.topic for each in link.catch_up(_ECHO_SECONDS)}
        if denied := [topic.replace(_NOBODY, "+") for topic in written if topic not in back]:
            raise LinkError(f"It passes nothing on under {', '.join(denied)}.")


def _finding(subject: str, passed: str, fix: str, attempt: Callable[[], None]) -> Finding:
    try:
        attempt()
    except LinkError as error:
        return Finding(subject, "problem", str(error), fix)
    return Finding(subject, "ok", passed)


def _hub_finding(fleet: Fleet) -> Finding:
    if not fleet.can_sign:
        return Finding("hub", "note", "not checked, because that needs a deploy key")
    try:
        with seek_hub(fleet) as hub:
            answer = hub and hub.answer
    except EdgeError as error:
        return Finding("hub", "problem", str(error), _RULES)
    if hub is None:
        detail = "none; without one or a blob store, only a running `edge deploy` serves models"
        return Finding("hub", "note", detail, "edge hub init -o hub.toml")
    if not answer:
        return Finding("hub", "note", "it has run, and does not answer now", "start `edge hub`")
    detail = f"holds {format_size(answer.used)} of at most {format_size(answer.room)}"
    if answer.edgeship != VERSION:
        detail += f"; it runs edgeship {answer.edgeship}"
    return Finding("hub", "ok", one_line(detail))
