"""One of a link's connections to the broker, from its handshake to its end."""

from __future__ import annotations

import contextlib
import logging
import socket
import ssl
import threading
import time
from collections import deque
from typing import Any, Callable

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from sdk.base.network import NO_CHECK_TIME, NOT_YET_VALID
from sdk.limits import KIB, MAX_MESSAGE_BYTES, MAX_MESSAGES_PER_SECOND, MAX_QUEUED_MESSAGES
from sdk.mqtt.events import Cause, Connected, Oversized, Received, Resumed
from sdk.mqtt.mailbox import Mailbox
from sdk.mqtt.rate_limit import RateLimiter
from sdk.mqtt.settings import LinkSettings
from sdk.mqtt.subscriber import ANSWER_SECONDS, Subscriber
from sdk.protocol.hub_names import DOMAIN

log = logging.getLogger("edgeship")

# Mosquitto and the embedded broker retain their names here. Both answer in order: they send a
# subscription's retained message before they handle the client's next packet.
VERSION_TOPIC, EMBEDDED_VERSION = "$SYS/broker/version", b"edgeship"
_IN_ORDER_VERSIONS = (b"mosquitto version", EMBEDDED_VERSION)
# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH.
_HOSTNAME_MISMATCH = 62
# EMQX, HiveMQ and AWS IoT send retained messages some time after they confirm a subscription.
_LULL_SECONDS = 0.5
# After this long, a broker is taken to retain nothing on the topic that is to be read first.
_FIRST_TOPIC_SECONDS = 10


class _Client(Client):
    """Reports an error that ends paho's thread, which would otherwise leave the link seeming up."""

    on_crash: Callable[[str], None]

    def loop_forever(self, *arguments: Any, **options: Any) -> MQTTErrorCode:
        try:
            return super().loop_forever(*arguments, **options)
        except Exception as error:
            self.on_crash(f"a packet could not be handled ({type(error).__name__})")
            return MQTTErrorCode.MQTT_ERR_PROTOCOL


class Connection:
    """One attempt to connect, with its own paho client, so that no queue outlives it."""

    def __init__(self, settings: LinkSettings, mailbox: Mailbox, ask_version: bool) -> None:
        self.ready = False
        # The broker hung up when it was asked for its version, as some do at a denied topic.
        self.version_denied = False
        self.ended = threading.Event()
        self.reason = ""
        self.lasting = False
        self.cause = Cause.OTHER
        limited = settings.topics if settings.on_device else ()
        self.rate_limiters = {topic: RateLimiter(time.monotonic()) for topic in limited}
        self._settings = settings
        self._mailbox = mailbox
        broker = settings.broker
        self._is_hub = (broker.server_name or "").endswith(DOMAIN)
        self._in_order = self._is_hub
        # Asking a distant broker would save little, and AWS IoT hangs up at a reserved topic.
        may_ask = ask_version and broker.is_loopback and not (self._is_hub or broker.has_quotas)
        self._asks_version = may_ask and (not settings.on_device or settings.first is not None)
        self._subscriber = Subscriber(broker.has_quotas, self.end)
        # The end of the connection sets both of these too.
        self._accepted = threading.Event()
        self._may_go_on = threading.Event()
        self._retained_at = 0.0
        self._sent: deque[tuple[MQTTMessageInfo, int]] = deque()
        self._largest_taken = self._largest_failed = 0
        self._sent_changed = threading.Condition()
        self._client: Client | None = None

    def run(self, closing: threading.Event) -> None:
        try:
            try:
                client = self._connect(check_dates=True)
            except ssl.SSLCertVerificationError as error:
                if not self._settings.on_device or error.verify_code != NOT_YET_VALID:
                    raise
                log.warning("The clock is behind the broker's certificate; its dates are ignored.")
                client = self._connect(check_dates=False)
        except Exception as error:  # Whatever it was, this thread must live to try again.
            self._end_for(error)
            return
        self._client = client
        client.loop_start()
        if not closing.is_set():
            if self._accepted.wait(ANSWER_SECONDS):
                self._subscribe(client)
            else:
                self.end("it did not answer")
            self._watch_acknowledgements()
        client.disconnect()
        with contextlib.suppress(AttributeError):  # paho's thread ended just before the join.
            client.loop_stop()
        if (sock := client.socket()) is not None:
            sock.close()

    def end(self, reason: str, lasting: bool = False, cause: Cause = Cause.OTHER) -> None:
        if not self.ended.is_set():
            self.reason, self.lasting, self.cause = reason, lasting, cause
            self.ended.set()
            self._accepted.set()
            self._may_go_on.set()
            self._subscriber.stop()

    def publish(self, topic: str, payload: bytes, retain: bool) -> bool:
        # paho's own queue has no bound.
        if self._client is None or not self.wait_for_backlog(MAX_QUEUED_MESSAGES - 1, timeout=5):
            return False
        with self._sent_changed:  # The broker may hang up before the message is even noted.
            info = self._client.publish(topic, payload, qos=1, retain=retain)
            # paho also reports this for a message that was sent, if the broker hung up at once.
            if info.rc:
                self._largest_failed = max(self._largest_failed, len(payload))
            else:
                self._sent.append((info, len(payload)))
        return not info.rc

    def resubscribe(self, topic: str) -> None:
        if self._client is not None and self.ready:
            self._client.subscribe(topic, 1)

    def wait_for_backlog(self, most: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        with self._sent_changed:
            while self.ready and not self.ended.is_set() and time.monotonic() < deadline:
                if self.backlog() <= most:
                    return True
                self._sent_changed.wait(0.02)
        return False

    def refused_bytes(self) -> int:
        """The size of an unacknowledged message far larger than any that was taken, or 0."""
        with self._sent_changed:
            self.backlog()
            size = max([self._largest_failed, *(size for _, size in self._sent)])
        return size if size > max(2 * self._largest_taken, 8 * KIB) else 0

    def backlog(self) -> int:
        with self._sent_changed:
            while self._sent and self._sent[0][0].is_published():
                self._largest_taken = max(self._largest_taken, self._sent.popleft()[1])
            return len(self._sent)

    def _end_for(self, error: Exception) -> None:
        if not isinstance(error, ssl.SSLCertVerificationError):
            self.end(
                str(error), cause=Cause.TLS if isinstance(error, ssl.SSLError) else Cause.OTHER
            )
        elif self._is_hub and error.verify_code == _HOSTNAME_MISMATCH:
            reason = "its credentials have been replaced. Start the hub with its newest config"
            self.end(reason, lasting=True)
        else:
            self.end(str(error), lasting=True, cause=Cause.UNTRUSTED_CERTIFICATE)

    def _subscribe(self, client: Client) -> None:
        topics, first = self._settings.topics, self._settings.first
        if self.ended.is_set():
            return
        if self._asks_version and not self._subscriber.try_subscribing(client, VERSION_TOPIC):
            self.version_denied = self.cause is Cause.LOST
            self.end("it did not answer")
            return
        if first is not None and not self._in_order:
            self._subscriber.subscribe(client, [first])
            self._may_go_on.wait(_FIRST_TOPIC_SECONDS)
            topics = [topic for topic in topics if topic != first]

        def announce_unless_more_may_come() -> None:
            # Only a host concludes anything from a retained message being absent.
            if self._in_order or self._settings.on_device:
                self._announce(client)

        self._subscriber.subscribe(client, topics, announce_unless_more_may_come)
        if not self.ready:
            self._wait_for_lull()
            self._announce(client)

    def _wait_for_lull(self) -> None:
        self._retained_at = time.monotonic()
        latest = self._retained_at + ANSWER_SECONDS
        while (left := min(self._retained_at + _LULL_SECONDS, latest) - time.monotonic()) > 0:
            if self.ended.wait(left):
                return

    def _announce(self, client: Client) -> None:
        if not self.ended.is_set():
            if (beacon := self._settings.beacon) is not None:
                client.publish(beacon.topic, beacon.up, qos=1, retain=True)
            self.ready = True
            self._mailbox.put(Connected(self._settings))

    def _watch_acknowledgements(self) -> None:
        """End the connection if a message stays unacknowledged.

        AWS IoT silently drops what is over a quota, and paho never resends.
        """
        overdue = None
        while not self.ended.wait(2 * self._settings.broker.keepalive):
            with self._sent_changed:
                oldest = self._sent[0] if self.backlog() else None
            if oldest is not None and oldest is overdue:
                self.end("it left a message unacknowledged")
            overdue = oldest

    def _connect(self, check_dates: bool) -> Client:
        broker = self._settings.broker
        client = _Client(
            CallbackAPIVersion.VERSION2, self._settings.client_id, reconnect_on_failure=False
        )
        client.connect_timeout = 15
        if broker.username:
            client.username_pw_set(broker.username, broker.password)
        if broker.uses_tls:
            context = broker.tls_context()
            if not check_dates:
                context.verify_flags |= NO_CHECK_TIME
            client.tls_set_context(context)
        if (beacon := self._settings.beacon) is not None:
            client.will_set(beacon.topic, beacon.down, qos=1, retain=True)
        client.on_crash = self.end
        client.on_log = self._on_log
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        client.on_publish = self._on_publish
        client.on_disconnect = lambda *_: self.end("the connection was lost", cause=Cause.LOST)
        client.connect(broker.host, broker.port, broker.keepalive)
        return client

    def _on_socket_open(self, client: Client, data: Any, sock: Any) -> None:
        # Otherwise each small request waits 40 ms for a delayed acknowledgement.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_log(self, client: Client, data: Any, level: int, text: str) -> None:
        # TLS 1.3 refuses a certificate only after the handshake, and paho merely logs that.
        if "ALERT_CERTIFICATE_REVOKED" in text:
            self.end("this login has been revoked. Ask the fleet's owner for another", lasting=True)

    def _on_connect(self, client: Client, data: Any, flags: Any, code: Any, extra: Any) -> None:
        client.on_log = None  # It costs a formatted line for every packet.
        if code.is_failure:
            lasting = str(code) != "Server unavailable"
            self.end(f"it refused the connection: {code}. Check the credentials", lasting)
            return
        self._accepted.set()

    def _on_subscribe(self, client: Client, data: Any, mid: int, codes: Any, extra: Any) -> None:
        self._subscriber.take_answer(mid, codes)

    def _on_message(self, client: Client, data: Any, message: MQTTMessage) -> None:
        if message.topic == VERSION_TOPIC:
            if message.payload.startswith(_IN_ORDER_VERSIONS):
                self._in_order = True
                self._may_go_on.set()
            return
        if message.retain:
            self._retained_at = time.monotonic()
        if not self._admit(client, message):
            return
        event: object = Oversized(message.topic, len(message.payload))
        size = 0
        if len(message.payload) <= MAX_MESSAGE_BYTES:
            event = Received(self._settings, message.topic, bytes(message.payload), message.retain)
            size = len(message.payload)
        if not self._mailbox.offer(event, size):
            # Connecting again brings back whatever retained message was dropped.
            self.end("more messages came than could be handled")
        if message.topic == self._settings.first:
            self._may_go_on.set()

    def _admit(self, client: Client, message: MQTTMessage) -> bool:
        """Return whether a message is within its topic's rate, and pause a flooded topic.

        Unsubscribing keeps a flood off the link too, and leaves the other topics working.
        """
        topic, size, now = message.topic, len(message.payload), time.monotonic()
        if (limiter := self.rate_limiters.get(topic)) is None:
            return True
        if limiter.paused:
            return False
        # A retained message counts only up to the size limit, as a pause would fetch it again.
        if limiter.spend(min(size, MAX_MESSAGE_BYTES) if message.retain else size, now):
            return True
        if limiter.is_calm(now):
            log.warning(
                "More is sent to %s than the limit of %d small messages a second. The topic is "
                "ignored for some seconds at a time, until that ends. Stop its publisher.",
                *(topic, MAX_MESSAGES_PER_SECOND),
            )
        timer = threading.Timer(limiter.pause(now), self._resume, (client, topic))
        timer.daemon = True
        client.unsubscribe(topic)
        timer.start()
        return False

    def _resume(self, client: Client, topic: str) -> None:
        if not self.ended.is_set():
            self.rate_limiters[topic].paused = False
            client.subscribe(topic, 1)  # This also fetches the current retained message.
            self._mailbox.put(Resumed(topic))

    def _on_publish(self, *_: Any) -> None:
        if self._sent_changed.acquire(blocking=False):
            self._sent_changed.notify_all()
            self._sent_changed.release()
