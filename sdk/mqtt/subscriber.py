"""Makes a connection's subscriptions, at a pace that the broker takes."""

from __future__ import annotations

import random
import threading
import time
from typing import Callable, Sequence

from paho.mqtt.client import Client
from paho.mqtt.reasoncodes import ReasonCode

from sdk.mqtt.events import Cause

ANSWER_SECONDS = 30
# AWS IoT takes no more in one SUBSCRIBE.
_TOPICS_PER_SUBSCRIBE = 8
# More at once would fill the broker's queue for us with retained messages, and it drops the rest.
_SUBSCRIBES_UNDER_WAY = 32
# AWS IoT allows a whole account 500 subscriptions a second. Devices need some of them too.
_PACED_PER_SECOND = 400
# Over that quota it refuses a subscription, or never answers.
_PACED_TRIES, _PACED_ANSWER_SECONDS, _FIRST_PAUSE_SECONDS = 4, 5, 1.0
_REFUSED = "it refused a subscription. Check its access rules and its limit on subscriptions"


class _Pace:
    """Gives each connection its turn. The quota is the account's, so all connections share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def reserve(self, count: int) -> float:
        """Return the seconds to wait before making `count` subscriptions."""
        with self._lock:
            now = time.monotonic()
            start = max(self._free_at, now)
            self._free_at = start + count / _PACED_PER_SECOND
        return start - now


_pace = _Pace()


class Subscriber:
    """Subscribes on the connection's thread, while paho's thread passes on the answers.

    `paced` is for a broker with quotas, where a failure may pass. `fail` ends the connection.
    """

    def __init__(self, paced: bool, fail: Callable[[str, bool, Cause], None]) -> None:
        self._paced, self._fail = paced, fail
        self._changed = threading.Condition()
        self._stopped = False
        # The topics of each SUBSCRIBE that has no answer yet, by packet id.
        self._unanswered: dict[int, Sequence[str]] = {}
        self._missing: dict[str, None] = {}
        self._on_granted: Callable[[], None] = lambda: None

    def subscribe(
        self, client: Client, topics: Sequence[str], on_granted: Callable[[], None] = lambda: None
    ) -> None:
        """Return once all `topics` are granted, or the connection has ended.

        `on_granted` runs on paho's thread, before any message that follows the last grant.
        """
        with self._changed:
            self._missing, self._on_granted = dict.fromkeys(topics), on_granted
            answered = False
            for attempt in range(_PACED_TRIES if self._paced else 1):
                if attempt:
                    self._pause(random.uniform(0.5, 1) * _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
                if self._paced:
                    self._pause(_pace.reserve(len(self._missing)))
                answered = self._send(client, list(self._missing), qos=1)
                if self._is_over():
                    return
        if answered:
            self._fail(_REFUSED, True, Cause.OTHER)
        else:
            self._fail("it did not answer", False, Cause.OTHER)

    def try_subscribing(self, client: Client, topic: str) -> bool:
        """Subscribe to a topic that the broker may refuse. Return whether it answered at all."""
        with self._changed:
            return self._send(client, [topic], qos=0)

    def take_answer(self, packet_id: int, codes: Sequence[ReasonCode]) -> None:
        with self._changed:
            if packet_id not in self._unanswered and any(code.is_failure for code in codes):
                # The connection repeated a subscription, and would now be deaf to its topic.
                self._fail(_REFUSED, not self._paced, Cause.OTHER)
            was_missing = bool(self._missing)
            for topic, code in zip(self._unanswered.pop(packet_id, ()), codes):
                if topic in self._missing and code.value == 0:
                    self._fail("it grants only QoS 0. Allow QoS 1", True, Cause.QOS_0)
                elif not code.is_failure:
                    self._missing.pop(topic, None)
            if was_missing and not self._missing:
                self._on_granted()
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _send(self, client: Client, topics: Sequence[str], qos: int) -> bool:
        """Return whether the broker answered every packet, be it with a refusal."""
        patience = _PACED_ANSWER_SECONDS if self._paced else ANSWER_SECONDS
        sent: set[int] = set()

        def wait_until_at_most(count: int) -> bool:
            def is_few() -> bool:
                return len(sent & self._unanswered.keys()) <= count

            self._changed.wait_for(lambda: self._stopped or is_few(), patience)
            return is_few()

        for start in range(0, len(topics), _TOPICS_PER_SUBSCRIBE):
            if self._stopped or not wait_until_at_most(_SUBSCRIBES_UNDER_WAY - 1):
                return False
            batch = topics[start : start + _TOPICS_PER_SUBSCRIBE]
            _, packet_id = client.subscribe([(topic, qos) for topic in batch])
            if packet_id is None:  # The socket has closed, and paho is about to report that.
                self._changed.wait_for(lambda: self._stopped, patience)
                return False
            self._unanswered[packet_id] = batch
            sent.add(packet_id)
        return wait_until_at_most(0)

    def _pause(self, seconds: float) -> None:
        self._changed.wait_for(self._is_over, seconds)

    def _is_over(self) -> bool:
        return self._stopped or not self._missing
