"""`hub init`: writes the hub's config and, for a fleet with no broker, sets one up."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import OWNER, PRIVATE, Fleet, key_at
from host_tools.hub.authority import manages_broker, open_authority, revocation_list
from host_tools.hub.certificates import login_name, server_name
from host_tools.hub.config import (
    DEFAULT_MAX_DISK,
    HubConfig,
    MosquittoSettings,
    broker_url,
    render_hub_config,
)
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.files import write_atomically
from sdk.locks import locked
from sdk.protocol.broker import Broker, private_key_pem

_PORT = 8883


@dataclass(frozen=True)
class HubSetup:
    fleet: str
    config: Path
    broker: str
    runs_mosquitto: bool
    notes: tuple[str, ...]


def init_hub(
    output: str | os.PathLike[str],
    *,
    address: str | None = None,
    listen: str | None = None,
    max_disk: str = DEFAULT_MAX_DISK,
) -> HubSetup:
    """Write the file that `run_hub` needs.

    With `address`, the HOST[:PORT] at which devices reach its server, the hub also runs Mosquitto,
    and that becomes the fleet's broker. It listens on `listen`, IP[:PORT], or else everywhere.
    """
    path = Path(output).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Give a file's name, in a folder that exists.")
    fleet = Fleet.open()
    fleet.require_owner("`edge hub init`")
    before, was_managed = fleet.settings.broker, manages_broker(fleet)
    if address is not None:
        url = broker_url(*_host_and_port(address, "--address", _PORT))
        broker = replace(before, url=url) if before and was_managed else Broker(url)
    elif before is None:
        raise InputError(
            "The fleet has no broker. To have the hub run one, give --address HOST, where devices "
            "will reach its server. To use your own, first run `edge init --broker URL`."
        )
    elif listen is not None and not was_managed:
        raise InputError("--listen is for a hub that runs Mosquitto. Give --address too.")
    else:
        broker = before
    config = HubConfig(
        fleet=fleet.id,
        root_key=fleet.settings.root,
        max_disk=str(max_disk),
        keys=fleet.trust.chain,
        broker=broker,
    ).check()
    if address is not None or was_managed:
        broker, config = _with_mosquitto(fleet, config, listen)
    write_atomically(path, render_hub_config(config.check()).encode(), PRIVATE)
    fleet.set_broker(broker)
    notes = _notes(fleet, config, moved=before is None or before.url != broker.url)
    return HubSetup(fleet.id, path, broker.url, config.mosquitto is not None, notes)


def _with_mosquitto(
    fleet: Fleet, config: HubConfig, listen: str | None
) -> tuple[Broker, HubConfig]:
    """The owner's login, and the config with the hub's."""
    broker, interface = config.broker, None
    port = broker.port
    if listen is not None:
        interface, port = _host_and_port(listen, "--listen", port)
    elif broker.is_loopback:
        interface = "127.0.0.1" if broker.host == "localhost" else broker.host
    with locked(fleet.folder / "authority.lock", timeout=30):
        key_at(fleet.key_path("authority"))
        owner = key_at(fleet.key_path("login"))
    authority, hub, server = open_authority(fleet), SigningKey(), SigningKey()
    broker = replace(broker, ca=authority.own_certificate(), server_name=server_name(fleet.id))
    mosquitto = MosquittoSettings(
        interface=interface,
        port=port,
        stewards=(login_name("owner", owner.public), login_name("hub", hub.public)),
        certificate=authority.server_certificate(server.public),
        private_key=private_key_pem(server),
        revocation_list=revocation_list(fleet),
    )
    hubs = broker.with_login(authority.client_certificate("hub", hub.public), hub)
    owners = broker.with_login(authority.client_certificate("owner", owner.public), owner)
    return owners, replace(config, broker=hubs, mosquitto=mosquitto)


def _host_and_port(text: str, option: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        plain = parts.netloc == text and "@" not in text and " " not in text
        if plain and parts.hostname and parts.port != 0:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise InputError(f"{option} takes HOST[:PORT], with an IPv6 address in brackets.")


def _notes(fleet: Fleet, config: HubConfig, *, moved: bool) -> tuple[str, ...]:
    notes = []
    if config.mosquitto is None and (config.broker.username or config.broker.certificate):
        notes.append(
            "The file holds your own login at the broker. To give the hub another, edit [broker]."
        )
    if moved and (count := sum(not device.is_local for device in all_devices(fleet))):
        notes.append(
            f"Enrolled devices ({count}) keep their link until `edge device add` is repeated."
        )
    granted = [each.name for each in fleet.trust.grants if each.name != OWNER and not each.revoked]
    if moved and granted:
        notes.append(f"These keys name the old broker; make them again: {', '.join(granted)}.")
    return tuple(notes)
