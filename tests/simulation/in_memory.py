"""A whole fleet on one thread, quick enough to be run 10,000 times.

Sessions, history, key lists, ledger, the store's pointers and reports are the real ones. The broker
is a dictionary, files and SQLite live in memory, and installing a version always succeeds.
"""

import copy
import itertools
import sqlite3
from contextlib import closing, contextmanager

from msgspec.structs import replace

from agent.link.reports import model_reports
from agent.state.desired import take_entries
from agent.state.ledger import Ledger
from agent.state.store_writer import StoreWriter
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import Device
from host_tools.fleet.history import _SCHEMA, History
from host_tools.fleet.home import Fleet, FleetFile
from sdk.base.paths import edge_home
from sdk.bundle.signing import Signed, SigningKey
from sdk.errors import TrustError
from sdk.hardware.board import Board
from sdk.hardware.sensors import Sensors
from sdk.mqtt.events import Connected, Received
from sdk.mqtt.settings import LinkSettings
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.features import FEATURES
from sdk.protocol.messages import Desired, Hello, Reply, Report, Request
from sdk.protocol.presence import beacon_of
from sdk.protocol.records import DEPLOY, OWNER, Grant, KeyList
from sdk.protocol.topics import Topics
from sdk.protocol.trust import Trust
from sdk.store.race_results import Race
from sdk.store.reader import InstalledVersion

FLEET = "fleet"
TOPICS = Topics("edgeship", FLEET)
OPERATORS, DEVICES = (OWNER, "colleague"), ("cam-1", "cam-2")
KEYS = {name: SigningKey() for name in ("root", *OPERATORS, *DEVICES)}
_GRANTS = tuple(Grant(name, DEPLOY, KEYS[name].public) for name in OPERATORS)
_FOUNDING = wire.sign(KeyList(1, _GRANTS, (KEYS["root"].public,)), KEYS["root"], FLEET)
_TRUST = Trust.pinned(FLEET, KEYS["root"].public).updated([_FOUNDING], print)
_EMPTY_HISTORY = sqlite3.connect(":memory:")
_EMPTY_HISTORY.executescript(_SCHEMA)


def patch_in(monkeypatch):
    """A clock that ticks when read, and a hash for Ed25519, which would take most of the time."""
    clock = itertools.count(1_800_000_000 * 10**9, 10**9)
    monkeypatch.setattr("time.time_ns", lambda: next(clock))
    monkeypatch.setattr("host_tools.connection.session.peer_group.Link", MemoryLink)
    verified = Signed.verified

    def mark(scope, payload, key):
        return str(hash((scope, payload, key))).encode()

    def quick_sign(key, scope, payload):
        return Signed(payload, key.public, mark(scope, payload, key.public))

    def quick_verified(signed, scope, trusted):
        if signed.key in trusted and signed.signature == mark(scope, signed.payload, signed.key):
            return signed.payload.encode()
        return verified(signed, scope, trusted)

    monkeypatch.setattr(SigningKey, "sign", quick_sign)
    monkeypatch.setattr(Signed, "verified", quick_verified)


class Network:
    """A broker that delivers at once."""

    max_subscriptions = None
    prefix = TOPICS.prefix

    def __init__(self):
        self.retained, self.listeners = {}, {}

    def subscribe(self, topics, listener):
        for topic in topics:
            self.listeners.setdefault(topic, []).append(listener)
            if topic in self.retained:
                listener(topic, self.retained[topic], True)

    def unsubscribe(self, topics, listener):
        for topic in topics:
            self.listeners[topic].remove(listener)

    def publish(self, topic, payload, retain=False):
        if retain:
            self.retained[topic] = payload
        for listener in self.listeners.get(topic, ()):
            listener(topic, payload, False)
        return True


class MemoryLink:
    """Takes the place of a host's `Link`. Its broker is a `Network`."""

    def __init__(self, broker, client, topics, mailbox):
        self._topics, self._mailbox, self.broker = topics, mailbox, broker
        self.settings, self.publish = LinkSettings(broker, client, topics), broker.publish
        broker.subscribe(topics, self._receive)
        mailbox.put(Connected(self.settings))

    def reread(self, topic):
        if topic in self.broker.retained:
            self._receive(topic, self.broker.retained[topic], True)

    def close(self):
        self.broker.unsubscribe(self._topics, self._receive)

    def _receive(self, topic, payload, retained):
        self._mailbox.put(Received(self.settings, topic, payload, retained))


class MemoryFleet(Fleet):
    operator = OWNER

    def root_key(self):
        return KEYS["root"]

    def _own_key(self):
        return KEYS[self.operator]

    def _save(self, change):
        self.settings = change(self.settings)


class Home:
    """An operator's `EDGE_HOME`."""

    def __init__(self, operator):
        settings = FleetFile(id=FLEET, root=KEYS["root"].public, keys=_TRUST.chain)
        self.fleet = MemoryFleet(edge_home(), settings, _TRUST)
        self.fleet.operator = operator
        self._database = _copy_of(_EMPTY_HISTORY)

    def backup(self):
        saved = copy.copy(self)
        saved.fleet, saved._database = copy.copy(self.fleet), _copy_of(self._database)
        return saved

    def close(self):
        self._database.close()

    @contextmanager
    def command(self, network, *, read_only=False):
        peers = [Peer(Device(name, KEYS[name].public, "rpi", {})) for name in DEVICES]
        session = Session(self.fleet, History(self._database), peers, read_only=read_only)
        with closing(session):
            session.add_route(network, peers)
            settle(session)
            yield session
            settle(session)


def settle(session):
    """Until no message is left. A fleet that never falls silent fails."""
    for _ in range(200):
        if (event := session._mailbox.get(0)) is not None:
            session._handle(event)
            continue
        session._end_batch()
        if not session._mailbox._events:
            return
    raise AssertionError("the host and the devices never stop talking")


def _copy_of(database):
    made = sqlite3.connect(":memory:", isolation_level=None)
    database.backup(made)
    return made


class MemoryStore(StoreWriter):
    def __init__(self):
        self.pointers = {}

    def names(self):
        return sorted(self.pointers)

    def shadow_names(self):
        return []

    def pointer(self, name):
        return self.pointers.get(name)

    def remove(self, name):
        self.pointers.pop(name, None)

    def _put_with_fit(self, name, pointer):
        self.pointers[name] = pointer


class MemoryRemovals(dict):
    find = dict.get

    def keep(self, entries):
        self.update(entries)
        return True


class MemoryDevice:
    """What the supervisor does with the link, around the agent's own logic."""

    def __init__(self, name):
        self.name, self.network, self.trust = name, None, _TRUST
        self.ledger, self.store, self.removals = Ledger(), MemoryStore(), MemoryRemovals()
        # By model: the last entry that it carried out.
        self.done = {}
        self._report = Report((0, 0), "0", Board(), features=FEATURES)
        self._beacon = beacon_of(name, KEYS[name], TOPICS)
        self._topics = [TOPICS.of(name, each) for each in (Channel.DESIRED, Channel.REQUEST)]

    def connect(self, network):
        self.network = network
        self._report = replace(self._report, counter=(self._report.counter[0] + 1, 0))
        network.publish(self._beacon.topic, self._beacon.up, True)
        self._send_report(always=True)
        network.subscribe(self._topics, self._receive)

    def disconnect(self):
        self.network.unsubscribe(self._topics, self._receive)
        self.network.publish(self._beacon.topic, self._beacon.down, True)
        self.network = None

    def _receive(self, topic, payload, retained):
        if topic == self._topics[0]:
            self._take(wire.decode(payload, Desired))
            return
        request = wire.verify(payload, Request, self.trust.deploy_keys, FLEET, self.name)
        self._send(Channel.REPLY, Reply(request.id, Hello("", self._report.counter, Sensors())))

    def _take(self, desired):
        self.trust = self.trust.updated(desired.keys, _raise)
        entries, name = desired.entries, self.name
        take_entries(self.ledger, self.removals, entries, self.trust, name, 0, _only_if_not_stale)
        for assignment in self.ledger.pending():
            entry = self.done[assignment.entry.model] = assignment.entry
            if entry.version is None:
                self.store.remove(entry.model)
            else:
                withdrawn = entry.undoes and entry.undoes.version
                self.store.switch(entry.model, InstalledVersion(entry.version, Race()), withdrawn)
            self.ledger.record(assignment, state="active" if entry.version else "removed")
        self._send_report()

    def _send_report(self, *, always=False):
        models = model_reports(self.store, self.ledger, {})
        report = replace(self._report, models=models, keys=self.trust.chain)
        if always or report != self._report:
            starts, count = report.counter
            self._report = replace(report, counter=(starts, count + 1))
            self._send(Channel.REPORT, self._report)

    def _send(self, channel, message):
        payload = channel.encode(message, KEYS[self.name], FLEET, self.name)
        self.network.publish(TOPICS.of(self.name, channel), payload, channel.retained)


def _raise(error: TrustError):
    raise error


def _only_if_not_stale(error: TrustError):
    if "is older than" not in str(error):
        raise error
