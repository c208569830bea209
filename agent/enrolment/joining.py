"""Asks to join the fleet with the image's token at a clone's first boot, and awaits approval."""

from __future__ import annotations

import logging
import socket
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Callable, Sequence

from msgspec.structs import replace

from agent import logs
from agent.enrolment.identity import Identity, own_identity, read_hardware, save
from agent.link.uplink import client_id
from agent.state.ledger_file import read_ledger, write_ledger
from agent.state.removals import Removals
from agent.state.store_writer import StoreWriter
from agent.supervisor import Supervisor
from sdk.base.text import one_line
from sdk.bundle.signing import SigningKey, fingerprint
from sdk.errors import TrustError
from sdk.hardware.board import read_board
from sdk.mqtt.events import Connected, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.records import Admission, Application, DiscoveryCall, FleetDocument, JoinRequest
from sdk.protocol.topics import Topics
from sdk.protocol.trust import Trust
from sdk.setup.device_config import DeviceConfig

log = logging.getLogger("edgeship")


def join(
    image: DeviceConfig, sidecars: Sequence[Sequence[str]], should_stop: Callable[[], bool]
) -> DeviceConfig:
    """Serve the image's models until the clone is admitted, and return its own config."""
    identity = own_identity(image, read_hardware(), lambda: _disown(image))
    if not identity.admitted:
        with closing(JoinClient(image, identity)) as client:
            offline = replace(identity.applied_to(image), broker=None)
            Supervisor(offline, sidecars).run(lambda: client.poll() or should_stop())
        identity = client.identity
    return identity.applied_to(image)


def _disown(image: DeviceConfig) -> None:
    store = StoreWriter(Path(image.store))
    store.create()
    ledger = read_ledger(store)
    ledger.disown()
    Removals(store).clear()
    write_ledger(store, ledger)


class JoinClient:
    """Asks to join. It sends only in reply to a host's discovery call, so waiting costs little."""

    def __init__(self, image: DeviceConfig, identity: Identity) -> None:
        assert image.broker is not None
        self.identity = identity
        self._path = Path(image.identity)
        self._token = SigningKey(image.join_token)
        self._key = SigningKey(identity.secret)
        self._trust = Trust.pinned(image.fleet, image.root_key)
        self._refuse = logs.Refusals()
        self._calls: deque[str] = deque(maxlen=4)
        self._status = ""
        self._topics = Topics(image.broker.prefix, image.fleet)
        token = fingerprint(self._token.public)
        self._discovery = self._topics.discovery(token)
        self._requests = self._topics.join_requests(token)
        self._admission = self._topics.admission(token, identity.name)
        self._mailbox = Mailbox()
        self._link = Link(
            image.broker,
            f"{client_id(identity.applied_to(image))}-new",
            [self._topics.keys, self._discovery, self._admission],
            self._mailbox,
            on_device=True,
        )

    def poll(self) -> bool:
        """Handle waiting messages, and return whether the device is admitted."""
        for _ in range(16):
            event = self._mailbox.get(0)
            if isinstance(event, Received) and event.payload:
                try:
                    self._receive(event)
                except (TrustError, OSError) as error:
                    self._refuse(TrustError(one_line(error)))
            elif isinstance(event, Connected):
                self._log_status(f"waits for `edge device approve {self.identity.name}`")
            elif isinstance(event, Disconnected):
                self._log_status(
                    f"cannot ask to join at {self._link.settings.broker.url}: {event.reason}"
                )
        if self._calls:
            self._ask(self._calls.popleft())
        return self.identity.admitted

    def close(self) -> None:
        self._link.close()

    def _receive(self, message: Received) -> None:
        if message.topic == self._discovery:
            self._calls.append(wire.decode(message.payload, DiscoveryCall).id[:64])
            return
        items = wire.decode(message.payload, FleetDocument).items
        if message.topic == self._topics.keys:
            self._trust = self._trust.updated(items, self._refuse)
            if self._trust.has_revoked(self._token.public):
                self._log_status("cannot join: its image's token has been revoked")
        elif items:
            *lists, signed = items
            trust = self._trust = self._trust.updated(lists, self._refuse)
            admission = wire.verify(signed, Admission, trust.roots, trust.fleet, self.identity.name)
            if admission.key != self._key.public:
                raise TrustError("the admission is for another key")
            admitted = replace(self.identity, admitted=True, certificate=admission.certificate)
            self.identity = save(self._path, admitted)
            self._log_status("has joined the fleet")

    def _ask(self, call: str) -> None:
        hardware, fleet = self.identity.hardware, self._trust.fleet
        application = Application(
            call,
            hostname=socket.gethostname(),
            board=read_board().model or "",
            serial=hardware.serial or " ".join(hardware.addresses),
        )
        request = JoinRequest(wire.sign(application, self._key, fleet, self.identity.name))
        self._link.publish(self._requests, wire.encode(wire.sign(request, self._token, fleet)))

    def _log_status(self, status: str) -> None:
        if status != self._status:
            log.info("'%s' %s.", self.identity.name, one_line(status))
        self._status = status
