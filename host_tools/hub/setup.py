"""`hub init`: writes the hub's config and, for a fleet with no broker, sets one up."""

import hmac
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from host_tools.base.configs import config_kind, outdated_link, settings_in, write_config
from host_tools.base.outputs import check_output
from host_tools.connection.hub.history_messages import HubGrant
from host_tools.connection.key_uptake import catch_up
from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import Fleet, key_at
from host_tools.fleet.logins import Credentials, LoginChoice
from host_tools.hub.broker.authority import manages_broker, open_authority, revocation_list
from host_tools.hub.broker.certificates import login_name
from host_tools.hub.config import (
    DEFAULT_MAX_DISK,
    HUB_FORMAT,
    HubConfig,
    MosquittoSettings,
    Signer,
    broker_url,
    render_hub_config,
)
from sdk.base.locks import locked
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.protocol import wire
from sdk.protocol.broker import Broker, private_key_pem
from sdk.protocol.hub_names import generation_of, server_name
from sdk.protocol.records import OWNER

_PORT = 8883
_OWNERS_LOGIN_NOTE = (
    "The file holds your own login at the broker. If others can reach the hub's server, give the "
    "hub a login of its own, with --username or --certificate."
)
_REVOKED_NOTE = (
    "Start the hub with this file now: this computer no longer accepts the old one, and each "
    "device follows once it has reached the new one. Upgrade agents of the first release with "
    "`edge device add`, and make keys and images again: they know only the old credentials."
)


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
    max_disk: str | None = None,
    credentials: Credentials | None = None,
    revoke_old: bool = False,
) -> HubSetup:
    """Write to `output` the config that `run_hub` needs.

    If you give `address`, the HOST[:PORT] at which devices reach the server, the hub also runs
    Mosquitto, and that becomes the fleet's broker. Mosquitto listens on `listen`, which is
    IP[:PORT], or else on every interface. With `revoke_old`, devices refuse a broker that uses any
    earlier config.

    At a broker of your own, the hub logs in with `credentials`, or else with your login. If
    `output` already holds a config, the settings that you do not give are kept.
    """
    path = Path(output).absolute()
    fleet = Fleet.open()
    fleet.require_owner("`edge hub init`")
    # A device's config has a name, and a hub's has none.
    kind = config_kind("config of this fleet's hub", HUB_FORMAT, fleet=fleet.id, name=None)
    existing = settings_in(check_output(path, kind), HUB_FORMAT)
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
        max_disk=DEFAULT_MAX_DISK if max_disk is None else str(max_disk),
        keys=fleet.trust.chain,
        broker=broker,
    ).check()
    login, notes = LoginChoice(credentials), list[str]()
    if revoke_old and not was_managed:
        raise InputError(
            "--revoke-old is for a hub that runs the fleet's broker. At a broker of your own, "
            "change the hub's login there, and give the new one with --username or --certificate."
        )
    if address is not None or was_managed:
        login.refuse_at_hub()
        broker, config = _with_mosquitto(fleet, config, listen, revoke_old)
    else:
        config = replace(config, signer=_signer(fleet))
        if (own := login.or_existing(existing, broker)).is_given:
            config = replace(config, broker=own.at(broker, "The hub"))
        elif broker.has_login:
            notes.append(_OWNERS_LOGIN_NOTE)
    renewed = _outdated(path, fleet, broker, new_login=login.is_given or bool(config.mosquitto))
    if listen is not None or (before is not None and before.url != broker.url):
        renewed += ["mosquitto.interface", "mosquitto.port"]
    if max_disk is not None:
        renewed.append("max_disk")
    if revoke_old:
        config = _revoke_old(fleet, config.check(), broker)
        notes.append(_REVOKED_NOTE)
    notes += write_config(path, render_hub_config(config.check()), renewed)
    fleet.set_broker(broker)
    notes += _notes(fleet, moved=before is None or before.url != broker.url)
    return HubSetup(fleet.id, path, broker.url, config.mosquitto is not None, tuple(notes))


def _signer(fleet: Fleet) -> Signer:
    """At a broker of the user's, a stranger might answer in the hub's place, so the hub signs.

    Its key derives from the root key, so that writing the config again changes nothing.
    """
    root = fleet.root_key()
    key = SigningKey(hmac.digest(bytes.fromhex(root.reveal()), b"hub", "sha256").hex())
    return Signer(key.reveal(), wire.sign(HubGrant(key.public), root, fleet.id))


def _revoke_old(fleet: Fleet, config: HubConfig, owners: Broker) -> HubConfig:
    """Sign a key list that names the new generation, and add it to the config to be published."""
    with locked(fleet.folder / "keys.lock", timeout=120, holder="Another `edge key` command"):
        fleet.reload()
        catch_up(fleet)
        fleet.set_broker(owners)
        fleet.sign_keys(fleet.trust.grants, hub_generation=generation_of(owners, fleet.id) or 0)
    return replace(config, keys=fleet.trust.chain)


def _outdated(path: Path, fleet: Fleet, broker: Broker, *, new_login: bool) -> list[str]:
    """Return the settings of an earlier config that the host must overwrite."""
    if not (existing := settings_in(path, HUB_FORMAT)):
        return []
    before, saved_ms = fleet.settings.broker, path.stat().st_mtime_ns // 1_000_000
    moved = broker != before or fleet.settings.broker_revision >= saved_ms
    issued = ("stewards", "certificate", "private_key", "revocation_list")
    return [
        *("format", "root_key", "keys", "mosquitto"),
        *(f"mosquitto.{key}" for key in issued),
        *outdated_link(
            existing, before, moved=moved, new_login=new_login or "mosquitto" in existing
        ),
    ]


def _with_mosquitto(
    fleet: Fleet, config: HubConfig, listen: str | None, new_generation: bool
) -> tuple[Broker, HubConfig]:
    """Return the owner's login, and the config with Mosquitto's settings and the hub's login."""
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
    generation = (
        max(generation_of(broker, fleet.id) or 0, fleet.trust.hub_generation) + new_generation
    )
    name = server_name(fleet.id, generation)
    broker = replace(broker, ca=authority.own_certificate(), server_name=name)
    mosquitto = MosquittoSettings(
        interface=interface,
        port=port,
        stewards=(login_name("owner", owner.public), login_name("hub", hub.public)),
        certificate=authority.server_certificate(server.public, generation),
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


def _notes(fleet: Fleet, *, moved: bool) -> list[str]:
    notes = []
    if moved and (count := sum(not device.is_local for device in all_devices(fleet))):
        notes.append(
            f"Enrolled devices ({count}) keep their link until `edge device add` is repeated."
        )
    granted = [each.name for each in fleet.trust.grants if each.name != OWNER and not each.revoked]
    if moved and granted:
        notes.append(f"These keys name the old broker; make them again: {', '.join(granted)}.")
    return notes
