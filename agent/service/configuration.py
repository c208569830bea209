"""Merges a new config with the one that a device already has. It changes no file."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from agent.enrolment.identity import read_identity
from agent.service.layout import PREVIOUS_CONFIG, is_hidden
from sdk.base.paths import SYSTEM_CONFIG
from sdk.errors import InputError
from sdk.setup.device_config import DeviceConfig, parse_config, render_config

_NO_KEY = "0" * 64


class Settled(NamedTuple):
    config: DeviceConfig
    text: str
    notes: tuple[str, ...] = ()


def settle(offered_text: str, source: str, held_text: str | None, keep_key: bool) -> Settled:
    """Return the config to use. The device's settings stay, unless the new file sets them."""
    offered = parse_config(offered_text, source, SYSTEM_CONFIG.parent, {"device_key": _NO_KEY})
    if held_text is None:
        if offered.device_key == _NO_KEY:
            raise InputError(
                f"{source} upgrades a device that has its key already, and this one has none. On "
                f"the host, run `edge device remove {offered.name}`, and add it again."
            )
        return Settled(_usable(offered), offered_text)

    held = parse_config(held_text, str(SYSTEM_CONFIG), SYSTEM_CONFIG.parent)
    if held.join_token is not None and offered.join_token is None:
        # A clone is upgraded under its own name, and from then on is a device like any other.
        identity = read_identity(Path(held.identity))
        if identity is not None and identity.name == offered.name:
            held = identity.applied_to(held)
            held_text = render_config(held)
    if (held.fleet, held.name) != (offered.fleet, offered.name):
        whose = "this fleet" if held.fleet == offered.fleet else f"another fleet ({held.fleet})"
        raise InputError(
            f"This device is enrolled as '{held.name}' in {whose}. To enrol it afresh, first run "
            "on it: sudo edge-agent uninstall --purge"
        )
    if (held.join_token is None) != (offered.join_token is None):
        raise InputError(
            f"Here '{held.name}' names {'an image' if held.join_token else 'a device'}, and in "
            f"{source} it does not. First run: sudo edge-agent uninstall --purge"
        )
    merged = _usable(_merged(held, offered, keep_key))
    if merged == held:
        edited = offered.broker not in (None, held.broker) and not keep_key
        note = f"[broker] in {SYSTEM_CONFIG} differs from that in {source}, and is kept."
        return Settled(held, held_text, (note,) * edited)
    changed = [key for key, value in asdict(merged).items() if value != getattr(held, key)]
    note = f"{SYSTEM_CONFIG} has a new {', '.join(changed)}. The old file is {PREVIOUS_CONFIG}."
    return Settled(merged, render_config(merged), (note,))


def _merged(held: DeviceConfig, offered: DeviceConfig, keep_key: bool) -> DeviceConfig:
    plain = DeviceConfig(name="", fleet="", root_key="", device_key=_NO_KEY)
    chosen = {key: value for key, value in asdict(offered).items() if value != getattr(plain, key)}
    if keep_key:
        chosen.pop("device_key", None)
    has_newer_broker = offered.broker_revision > held.broker_revision or held.broker is None
    link = offered if has_newer_broker and offered.broker is not None else held
    broker, login = link.broker, offered.broker
    if broker and broker.is_loopback and login and login.is_tunnel and login.password:
        broker = replace(broker, username=login.username, password=login.password)
    chosen.update(broker=broker, broker_revision=link.broker_revision)
    return replace(held, **chosen)


def _usable(config: DeviceConfig) -> DeviceConfig:
    store = Path(config.store)
    if is_hidden(store) or SYSTEM_CONFIG.parent in store.parents:
        raise InputError(
            f"The service cannot keep its store in {store}. Give `store` a whole path outside "
            "the home and temporary folders."
        )
    return config
