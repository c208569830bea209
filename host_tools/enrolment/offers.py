"""What a host offers a device or another operator: a config, and a login at the broker."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from host_tools.base.outputs import SECRET, WHEEL, Kind, check_output
from host_tools.base.times import now_ms
from host_tools.connection.embedded_broker import loopback_login, new_password
from host_tools.fleet.devices import Device, new_config
from host_tools.fleet.home import Fleet
from host_tools.fleet.logins import LoginChoice
from host_tools.hub.broker.authority import issue_certificate, login_for, manages_broker
from host_tools.hub.broker.certificates import Role
from sdk.base.formats import check_name
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.hardware.targets import find_target
from sdk.limits import MAX_TAG_CHARACTERS, MAX_TAGS
from sdk.protocol.broker import TUNNEL_PORT, Broker
from sdk.setup.device_config import DeviceConfig
from sdk.setup.wheel import WHEEL_NAME


def offer_for(
    fleet: Fleet, name: str, login: LoginChoice, known: Device | None, *, over_ssh: bool
) -> DeviceConfig:
    """Return a device's config, with a new key that a device ignores if it already has one.

    If there is no login for a `known` device, the config leaves its link as it is.
    """
    broker, revision = fleet.settings.broker, fleet.settings.broker_revision
    has_tunnel = known is not None and known.tunnel_port is not None
    # A broker on this computer's loopback is out of a device's reach.
    tunnel = (over_ssh or has_tunnel) and (broker is None or broker.is_loopback)
    if broker is None or tunnel:
        if login.is_given:
            raise InputError(
                "Credentials are for a broker that the device can reach, and none is set. Run "
                "`edge init --broker URL` first."
            )
    elif manages_broker(fleet):
        login.refuse_at_hub()
        # That login is the owner's. The device's own comes from `with_certificate`.
        broker = replace(broker, certificate=None, private_key=None)
    elif known is not None and broker.has_login and not login.is_given:
        broker, revision, tunnel = None, 0, has_tunnel
    else:
        broker = login.at(broker, f"'{name}'")
        if login.is_given:
            revision = max(revision, now_ms())
    if tunnel:
        password = known.ssh.password if known and known.ssh else None
        if over_ssh and password is None:  # Only over ssh: a file may never be installed.
            password = new_password()
        broker = loopback_login(TUNNEL_PORT, name, password)
    return replace(new_config(fleet, name, broker), broker_revision=revision)


def with_certificate(fleet: Fleet, offer: DeviceConfig, key: str) -> DeviceConfig:
    """Add a certificate for the device's public `key`, if its broker is the hub's."""
    if not (offer.broker and offer.broker.server_name and manages_broker(fleet)):
        return offer
    return replace(offer, device_certificate=issue_certificate(fleet, "device", key))


def shared_broker(fleet: Fleet, role: Role, key: SigningKey, login: LoginChoice) -> Broker:
    """Return the broker, with the login for the holder of a new key or join token."""
    broker = fleet.settings.broker
    if broker is None:
        raise InputError(
            "Other computers reach the fleet through a broker, and none is set. Run `edge init "
            "--broker URL`, or `edge hub init`."
        )
    if not manages_broker(fleet):
        return login.at(broker, "The image" if role == "token" else "The key")
    login.refuse_at_hub()
    return login_for(fleet, role, key)


def check_secret_file(path: Path, kind: Kind = SECRET, inputs: Iterable[object] = ()) -> Path:
    if path.name in ("-", WHEEL_NAME):
        raise InputError(f"{path} cannot be used for a secret. Give -o another name.")
    return check_output(path, kind, inputs)


def wheel_beside(config: Path, inputs: Iterable[object] = ()) -> Path:
    return check_output(config.with_name(WHEEL_NAME), WHEEL, inputs, "folder in -o")


def check_device_target(target: str) -> None:
    if find_target(target).is_host:
        raise InputError("The target 'local' is this computer. For any other CPU, use 'rpi'.")


def check_tags(tags: Mapping[str, str]) -> Mapping[str, str]:
    if len(tags) > MAX_TAGS:
        raise InputError(f"{len(tags)} tags are too many. Give up to {MAX_TAGS}.")
    for key, value in tags.items():
        check_name(key, "tag")
        if len(value) > MAX_TAG_CHARACTERS or not value.isprintable():
            raise InputError(
                f"The tag {key!r} must be one line of up to {MAX_TAG_CHARACTERS} characters."
            )
    return tags
