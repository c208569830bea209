"""The config that a host offers a device."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from msgspec.structs import replace

from host_tools.fleet.devices import new_config
from host_tools.fleet.home import Fleet
from host_tools.fleet.tunnel import DEVICE_PORT
from sdk.device_config import DeviceConfig
from sdk.errors import InputError
from sdk.formats import check_name
from sdk.protocol.broker import Broker

_MAX_TAGS, _MAX_TAG_CHARACTERS = 32, 128


@dataclass(frozen=True)
class Credentials:
    """A device's own login at the broker, in place of the host's. PEM is text or a path."""

    username: str | None = None
    password: str | None = field(default=None, repr=False)
    certificate: str | None = None
    private_key: str | None = field(default=None, repr=False)


def offer_for(
    fleet: Fleet, name: str, credentials: Credentials | None, *, may_tunnel: bool
) -> DeviceConfig:
    """With a new key, which a device that has one ignores."""
    broker, revision = fleet.settings.broker, fleet.settings.broker_revision
    # A broker on this computer's loopback is out of a device's reach.
    tunnel = may_tunnel and (broker is None or broker.is_loopback)
    if credentials is not None:
        if broker is None or tunnel:
            raise InputError(
                "Credentials are for a broker that the device can reach, and none is set. Run "
                "`edge init --broker URL` first."
            )
        broker = replace(broker, **asdict(credentials)).inlined()
        revision = max(revision, time.time_ns() // 1_000_000)
    config = new_config(fleet, name, Broker.on_loopback(DEVICE_PORT) if tunnel else broker)
    return replace(config, broker_revision=revision)


def check_tags(tags: Mapping[str, str]) -> Mapping[str, str]:
    if len(tags) > _MAX_TAGS:
        raise InputError(f"{len(tags)} tags are too many. Give up to {_MAX_TAGS}.")
    for key, value in tags.items():
        check_name(key, "tag")
        if len(value) > _MAX_TAG_CHARACTERS or not value.isprintable():
            raise InputError(
                f"The tag {key!r} must be one line of up to {_MAX_TAG_CHARACTERS} characters."
            )
    return tags
