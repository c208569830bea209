"""A host that signs and sends whatever a test asks for, with none of the real one's checks."""

import hashlib
import itertools

import paho.mqtt.client as mqtt

from sdk.base.formats import AGENT
from sdk.bundle.blob import Blob
from sdk.bundle.seal import Seal
from sdk.bundle.signing import SigningKey
from sdk.limits import PIECE_BYTES
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Catalog, Desired, Entry, Parcel
from sdk.protocol.records import DEPLOY, OWNER, UPGRADE, Grant, KeyList
from sdk.protocol.topics import Topics
from sdk.protocol.trust import Trust
from sdk.protocol.upgrades import Upgrade
from sdk.setup.device_config import DeviceConfig
from sdk.transfer import codec
from tests.processes import eventually

FLEET, DEVICE = "fleet", "cam-1"


class Keys:
    """A root, the owner, a key with the right to upgrade, and a plain deploy key."""

    def __init__(self):
        self.root, self.owner, self.upgrader, self.plain, self.device = (
            SigningKey() for _ in range(5)
        )
        self.number = 0
        self.sign_list()

    def sign_list(self, *, revoked=False):
        grants = (
            Grant(OWNER, DEPLOY, self.owner.public),
            Grant("ops", DEPLOY, self.upgrader.public, revoked, rights=(UPGRADE,)),
            Grant("ci", DEPLOY, self.plain.public),
        )
        self.number += 1
        keys = KeyList(self.number, grants, (self.root.public,))
        self.chain = (wire.sign(keys, self.root, FLEET),)

    def config(self, folder, **settings):
        return DeviceConfig(
            name=DEVICE,
            fleet=FLEET,
            root_key=self.root.public,
            device_key=self.device.reveal(),
            store=str(folder / "store"),
            **settings,
        )


class BareHost:
    def __init__(self, folder, mosquitto):
        self.keys, self.report, self.wanted, self.is_sending = Keys(), None, [], True
        self._folder, self._blobs, self._sequences = folder, {}, itertools.count(1)
        self._topics = Topics(mosquitto.broker.prefix, FLEET)
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self._client.on_message = self._on_message
        self._client.connect("127.0.0.1", mosquitto.port)
        for channel in (Channel.REPORT, Channel.WANT):
            self._client.subscribe(self._topics.of(DEVICE, channel), 1)
        self._client.loop_start()

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()

    def entry(self, *wheels, key=None):
        """Sign an upgrade for the installation that the device reports. No wheels cancel one."""
        version = catalog = None
        if wheels:
            upgrade = Upgrade({path.name: Blob.of_file(path) for path in wheels})
            version, manifest = upgrade.version, self._folder / "manifest"
            manifest.write_bytes(wire.encode(upgrade))
            parcels = tuple(map(self._parcel, (manifest, *wheels)))
            seal = Seal.of(version, FLEET, self.keys.owner)
            catalog = self._hold(wire.encode(Catalog(seal, parcels)))
        platform = eventually(lambda: self.report).platform
        entry = Entry(
            AGENT,
            next(self._sequences),
            version,
            catalog,
            epoch=self.keys.number,
            installation=platform and platform.installation,
        )
        return wire.sign(entry, key or self.keys.upgrader, FLEET, DEVICE)

    def send(self, *entries):
        payload = wire.encode(Desired(self.keys.chain, entries))
        self._publish(Channel.DESIRED, payload)

    def upgrade(self, *wheels):
        self.send(entry := self.entry(*wheels))
        return self.outcome(entry)

    def outcome(self, entry):
        def settled():
            own = self.report.models.get(AGENT)
            return own and own.entry == entry and own.state != "pending" and own

        return eventually(settled, 240)

    def restarted(self, agent, change=lambda: None):
        """Cut the agent's power, make a change, and return its first report afterwards."""
        agent.kill()
        change()
        self.report = None
        agent.start()
        return eventually(lambda: self.report)

    def _parcel(self, path):
        codec.encode(path, self._folder / "encoded")
        data = (self._folder / "encoded").read_bytes()
        pieces = [data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES)]
        index = b"".join(hashlib.sha256(piece).digest() for piece in pieces)
        return Parcel(
            Blob.of_file(path), self._hold(data), self._hold(index) if pieces[1:] else None
        )

    def _hold(self, data):
        self._blobs[(blob := Blob.of_bytes(data)).sha256] = data
        return blob

    def _publish(self, channel, payload):
        self._client.publish(self._topics.of(DEVICE, channel), payload, 1, channel.retained)

    def _on_message(self, client, data, received):
        _, channel = self._topics.parse(received.topic)
        trust = Trust.pinned(FLEET, self.keys.root.public)
        message = channel.decode(received.payload, trust, DEVICE, self.keys.device.public)
        if channel is Channel.REPORT:
            self.report = message
            return
        self.wanted.append(message.blob)
        for number in range(message.first, message.first + message.count * self.is_sending):
            piece = self._blobs[message.blob][number * PIECE_BYTES :][:PIECE_BYTES]
            self._publish(Channel.PIECE, wire.Piece(message.blob, number, piece).encode())
