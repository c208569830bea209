"""`init`: creates the fleet's keys, and chooses its broker and blob store."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from host_tools.fleet.blob_settings import blob_settings
from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import PRIVATE, SAVED_SECRET, Fleet, FleetFile
from host_tools.fleet.key_secret import read_secret
from host_tools.fleet.sync import refresh, share
from sdk.base.files import write_atomically
from sdk.base.progress import Progress, ignore_progress
from sdk.errors import InputError, LinkError
from sdk.mqtt.events import Cause, Disconnected, Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.protocol.records import JOIN, OWNER
from sdk.protocol.topics import Topics

_CONNECT_SECONDS, _ECHO_SECONDS = 50, 10


@dataclass(frozen=True)
class FleetSummary:
    fleet: str
    home: Path
    # The broker's URL, or None for the embedded broker that is reached through ssh.
    broker: str | None
    prefix: str | None
    blobs: str | None
    # The name of this computer's key: "owner", or a name from `edge key add`.
    key: str | None
    notes: tuple[str, ...]


def init(
    broker: Broker | None = None,
    *,
    embedded: bool = False,
    blobs: str | None = None,
    no_blobs: bool = False,
    allow_plaintext: bool = False,
    key_file: str | os.PathLike[str] | None = None,
    check: bool = True,
    progress: Progress = ignore_progress,
) -> FleetSummary:
    """Create the fleet's keys if there are none, and choose its broker and blob store.

    Pass a `Broker` to use an MQTT broker of your own, or `embedded` to go back to the embedded one.
    `blobs` is the URL of a store that devices fetch models from. To work on an existing fleet from
    this computer, pass a `key_file` that `add_key` wrote.
    """
    if broker is not None and embedded:
        raise InputError("--broker and --embedded contradict each other. Give only one.")
    if blobs is not None and no_blobs:
        raise InputError("--blobs and --no-blobs contradict each other. Give only one.")
    chooses = broker is not None or embedded or blobs is not None or no_blobs
    if key_file is not None:
        if chooses:
            raise InputError("A key names its broker and blob store. Give --key-file alone.")
        return _summary(_save_key(Path(key_file), check), [])
    chosen = broker and broker.inlined()
    store = None if blobs is None else blob_settings(blobs, allow_plaintext)
    fleet = Fleet.open()
    if chooses:
        fleet.require_owner("Choosing the broker or the blob store")
    before = fleet.settings
    if chosen is not None and check:
        progress(f"trying {chosen.url}")
        _test_broker(chosen, fleet.id)
    if store is not None and check:
        from host_tools.artifacts.blob_store import try_blobs

        store = try_blobs(store, progress)
    if chosen is not None or embedded:
        fleet.set_broker(chosen)
    if store is not None or no_blobs:
        fleet.set_blobs(store)
    notes = _stale_settings_notes(fleet, before)
    if store is not None and store.url != blobs:
        notes.append(f"The bucket is in another region, so its URL was saved as {store.url}.")
    if chosen is not None and check and (fault := share(fleet)):
        notes.append(fault)
    return _summary(fleet, notes)


def _save_key(path: Path, check: bool) -> Fleet:
    secret = read_secret(path)
    fleet = Fleet.open(secret=secret)
    if not fleet.settings.guest:
        raise InputError(f"{fleet.folder} has this fleet's own keys, and needs no other.")
    if check:
        refresh(fleet)
    saved = fleet.folder / SAVED_SECRET
    saved.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(saved, f"{secret.reveal()}\n".encode(), PRIVATE)
    return fleet


def _stale_settings_notes(fleet: Fleet, before: FleetFile) -> list[str]:
    moved, notes = fleet.settings.broker != before.broker, []
    if moved and (names := [each.name for each in all_devices(fleet) if not each.is_local]):
        listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        notes.append(
            f"Enrolled devices keep their link until `edge device add` is repeated: {listed}."
        )
    given = (each for each in fleet.trust.grants if not each.revoked and each.name != OWNER)
    stale = [
        each.name
        for each in given
        if moved or (fleet.settings.blobs != before.blobs and each.role != JOIN)
    ]
    if stale:
        notes.append(
            f"These keys hold the old settings: {', '.join(stale)}. Make new ones, and revoke them."
        )
    return notes


def _summary(fleet: Fleet, notes: list[str]) -> FleetSummary:
    broker, blobs, grant = fleet.settings.broker, fleet.settings.blobs, fleet.grant
    return FleetSummary(
        fleet=fleet.id,
        home=fleet.folder,
        broker=broker.url if broker else None,
        prefix=broker.prefix if broker else None,
        blobs=blobs.url if blobs else None,
        key=grant.name if grant else None,
        notes=tuple(notes),
    )


def _test_broker(broker: Broker, fleet: str) -> None:
    """Test the broker by sending ourselves a message under the fleet's topics."""
    client, mailbox = f"host-{secrets.token_hex(8)}", Mailbox()
    topic = Topics(broker.prefix, fleet).echo(client)
    link = Link(broker, client, [topic], mailbox)
    try:
        event = mailbox.get(_CONNECT_SECONDS)
        if link.publish(topic, b"echo"):
            event = mailbox.get(_ECHO_SECONDS)
    finally:
        link.close()
    if isinstance(event, Received):
        return
    why = f"it does not pass on messages under '{broker.prefix}/'. Check its access rules"
    if isinstance(event, Disconnected):
        why = event.reason
        if event.cause is Cause.UNTRUSTED_CERTIFICATE:
            why += ". Name its authority with --ca, and its host as its certificate does"
        elif event.cause in (Cause.LOST, Cause.TLS):
            why += ". Check whether that port speaks TLS, and whether it wants a --certificate"
            why += " or --alpn" if broker.port == 443 else ""
    raise LinkError(f"Cannot use the broker {broker.url}: {why}. To set it anyway, add --no-check.")
