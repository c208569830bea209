"""The agent's config: one TOML file that the host writes and a person can edit."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping, Optional

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from sdk.base.formats import check_name, is_digest
from sdk.base.paths import SYSTEM_STORE
from sdk.base.text import read_text_file
from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.setup.config_text import parse_settings, refuse_unknown, setting_line

CONFIG_FORMAT = 1
SYSTEM_IDENTITY = (SYSTEM_STORE.parent / "identity.json").as_posix()


class DeviceConfig(Struct, frozen=True, kw_only=True):
    format: int = CONFIG_FORMAT
    name: str
    fleet: str
    root_key: str
    device_key: str
    # An image has this instead of `device_key`. Each clone keeps its own key in `identity`.
    join_token: Optional[str] = None
    identity: str = SYSTEM_IDENTITY
    device_certificate: Optional[str] = None
    store: str = SYSTEM_STORE.as_posix()
    call_timeout: int = 120
    audit: bool = True
    metered: bool = False
    capture: bool = False
    http: Optional[str] = None
    http_token: Optional[str] = None
    # When the host last chose `broker`. Enrolling again replaces it only by a later choice.
    broker_revision: int = 0
    # Without one the agent takes only what `edge-agent load` gives it.
    broker: Optional[Broker] = None

    def __repr__(self) -> str:
        return f"DeviceConfig({self.name!r})"


_LEFT_AS_COMMENTS = (
    ("store", SYSTEM_STORE.as_posix()),
    ("identity", SYSTEM_IDENTITY),
    ("audit", True),
    ("metered", False),
    ("capture", False),
)
_COMMENTS = {
    "root_key": "The fleet's public root key. The device trusts only what it vouches for.",
    "device_key": "Secret: signs this device's reports.",
    "join_token": "Secret: lets each clone of this image ask to join, under a name of its own.",
    "identity": "Where a clone keeps the key that it makes at its first boot.",
    "device_certificate": "Logs device_key in at the broker that the fleet's hub runs.",
    "broker_revision": "Enrolling again replaces [broker] only if the host's is newer than this.",
    "store": "Where models are kept. Apps read it.",
    "call_timeout": "Seconds after which a model that has not answered counts as hung.",
    "audit": "Whether a lossy variant is checked on live calls, and demoted if it is wrong.",
    "metered": "On a link that you pay for by the byte, true spares the audit's download.",
    "capture": "Whether hard live inputs are written to the disk, for `edge collect`.",
    "http": 'To serve HTTP, set an address, as in: http = "127.0.0.1:8000"',
    "http_token": "Secret: beyond loopback, HTTP also needs an http_token, which clients send.",
}


def render_config(config: DeviceConfig) -> str:
    lines = ["# edgeship agent. This file holds secrets. Restart the agent after a change."]
    for key, value in asdict(config).items():
        if value is None or (key in ("device_key", "broker_revision") and not value):
            continue
        if key == "identity" and config.join_token is None:
            continue
        if key in _COMMENTS:
            lines.append(f"# {_COMMENTS[key]}")
        if key != "broker":
            unset = (key, value) in _LEFT_AS_COMMENTS
            lines.append("# " * unset + setting_line(key, value))
    if config.broker is not None:
        lines += ["", "[broker]"]
        settings = msgspec.to_builtins(config.broker)
        lines += [setting_line(key, value) for key, value in settings.items()]
    return "\n".join(lines) + "\n"


def read_config(path: Path) -> DeviceConfig:
    """Read a config. Its paths are relative to its folder, and `store` defaults to EDGE_STORE."""
    named = os.environ.get("EDGE_STORE")
    defaults = {"store": _whole_path("EDGE_STORE", named, Path.cwd())} if named else {}
    return parse_config(read_text_file(path), str(path), path.absolute().parent, defaults)


def parse_config(
    text: str, source: str, folder: Path | None = None, defaults: Mapping[str, Any] | None = None
) -> DeviceConfig:
    try:
        given = parse_settings(text, CONFIG_FORMAT)
        secret = "join_token" if "join_token" in given else "device_key"
        if secret == "join_token" and "device_key" in given:
            raise InputError("It has both `join_token` and `device_key`. Remove one.")
        settings = {**(defaults or {}), **given}
        if secret == "join_token":
            settings["device_key"] = ""
        refuse_unknown(settings, DeviceConfig, broker=Broker)
        config = msgspec.convert(settings, DeviceConfig)
        if folder is not None:
            store = _whole_path("store", config.store, folder)
            config = replace(config, store=store, broker=config.broker and config.broker.at(folder))
            if config.join_token is not None:
                config = replace(config, identity=_whole_path("identity", config.identity, folder))
        check_name(config.name, "device")
        check_name(config.fleet, "fleet")
        for key in ("root_key", secret):
            if not is_digest(settings[key]):
                raise InputError(f"`{key}` must be 64 hexadecimal digits. Enrol the device again.")
        if config.call_timeout < 1:
            raise InputError("`call_timeout` must be at least 1 second.")
        if config.broker is not None:
            config.broker.check()
        elif config.join_token is not None:
            raise InputError("`join_token` is of no use without a [broker].")
    except msgspec.ValidationError as cause:
        raise InputError(f"{source}: {cause}. Correct that setting.") from cause
    except InputError as cause:
        raise InputError(f"{source}: {cause}") from cause
    return config


def _whole_path(setting: str, path: str, folder: Path) -> str:
    if not path.strip() or any(character < " " for character in path):
        raise InputError(
            f"`{setting}` is {path!r}, which is not a path. In TOML, write a path with "
            "backslashes between single quotes."
        )
    expanded = os.path.expanduser(path)  # noqa: PTH111 - never raises
    if expanded.startswith("~"):
        raise InputError(f"`{setting}` is {path!r}, and there is no such home. Give a whole path.")
    return str(folder / expanded)
