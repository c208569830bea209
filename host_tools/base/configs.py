"""Writes a config again, and keeps what a person has changed in it: settings and comments."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from host_tools.base.outputs import Kind
from sdk.base.files import write_atomically
from sdk.base.text import read_text_file
from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.setup.config_text import parse_settings

_ADDRESS = ("url", "prefix", "ca", "server_name", "alpn", "allow_plaintext", "max_subscriptions")
_LOGIN = ("username", "password", "certificate", "private_key")


def config_kind(name: str, newest: int, /, **telling: str | None) -> Kind:
    """The configs that have the `telling` settings. None stands for one that they lack."""

    def matches(path: Path) -> bool:
        settings = settings_in(path, newest)
        return all(settings.get(key) == value for key, value in telling.items())

    return Kind(name, matches)


def settings_in(path: Path, newest: int) -> dict[str, Any]:
    """Empty, unless the file is TOML that this edgeship reads."""
    try:
        return parse_settings(read_text_file(path), newest)
    except InputError:
        return {}


def outdated_link(
    held: Mapping[str, Any], owners: Broker | None, *, moved: bool, new_login: bool
) -> list[str]:
    """The settings of [broker] to write again. `moved`: the fleet's broker is newer than `held`."""
    table = held["broker"] if isinstance(held.get("broker"), dict) else {}
    login = [table.get(key) for key in _LOGIN]
    is_owners = owners is not None and login == [getattr(owners, key) for key in _LOGIN]
    new_login = new_login or is_owners
    return [
        f"broker.{key}" for key in (*(_ADDRESS if moved else ()), *(_LOGIN if new_login else ()))
    ]


def write_config(path: Path, text: str, renewed: Collection[str]) -> list[str]:
    """Write `text`; into a config that is there, only its `renewed` settings, such as "a.b".

    Gives a note if the file keeps settings that differ from `text`.
    """
    kept: list[str] = []
    if path.exists() and path.stat().st_size:
        document = tomlkit.parse(read_text_file(path))
        kept = _merge(document, tomlkit.parse(text), renewed)
        text = document.as_string()
    write_atomically(path, text.encode(), 0o600)
    return [f"{path.name} keeps its own {', '.join(kept)}. To change that, edit it."] * bool(kept)


def _merge(held: Any, offered: Any, renewed: Collection[str], table: str = "") -> list[str]:
    spelled = {key.lower().replace("-", "_"): key for key in held}
    kept = []
    for key in dict.fromkeys([*offered, *spelled]):
        own, name = spelled.get(key, key), table + key
        old, new = held.get(own), offered.get(key)
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            kept += _merge(old, new, renewed, f"{name}.")
        elif new is not None and (name in renewed or isinstance(new, dict)):
            held[own] = new
        elif name in renewed:
            del held[own]
        elif old is not None:
            kept.append(name)
    return kept
