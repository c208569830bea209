"""`init`: the fleet's keys, and the broker through which it reaches devices."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import Fleet
from sdk.children import Progress, ignore_progress
from sdk.errors import InputError, LinkError
from sdk.protocol.broker import Broker
from sdk.protocol.link import Disconnected, Link, Received
from sdk.protocol.mailbox import Mailbox
from sdk.protocol.topics import Topics

_CONNECT_SECONDS, _ECHO_SECONDS = 50, 10


@dataclass(frozen=True)
class FleetSummary:
    fleet: str
    home: Path
    # None is the embedded broker, through ssh.
    broker: str | None
    prefix: str | None
    notes: tuple[str, ...]


def init(
    broker: Broker | None = None,
    *,
    embedded: bool = False,
    check: bool = True,
    progress: Progress = ignore_progress,
) -> FleetSummary:
    """Make the fleet's keys if there are none. Set a stock `broker`, or go back to `embedded`."""
    if broker is not None and embedded:
        raise InputError("--broker and --embedded contradict each other. Give only one.")
    chosen = broker and broker.inlined()
    fleet = Fleet.open()
    before = fleet.settings.broker
    if chosen is not None and check:
        progress(f"trying {chosen.url}")
        _try(chosen, fleet.id)
    if chosen is not None or embedded:
        fleet.set_broker(chosen)
    now, notes = fleet.settings.broker, []
    if now != before and (names := [each.name for each in all_devices(fleet) if not each.is_local]):
        listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        notes.append(
            f"Enrolled devices keep their link until `edge device add` is repeated: {listed}."
        )
    return FleetSummary(
        fleet.id, fleet.folder, now.url if now else None, now.prefix if now else None, tuple(notes)
    )


def _try(broker: Broker, fleet: str) -> None:
    """Send ourselves a message under the fleet's topics."""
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
        if "CERTIFICATE_VERIFY_FAILED" in why:
            why += ". Name its authority with --ca, and its host as its certificate does"
        elif "was lost" in why or "SSL" in why:
            why += ". Check whether that port speaks TLS, and whether it wants a --certificate"
    raise LinkError(f"Cannot use the broker {broker.url}: {why}. To set it anyway, add --no-check.")
