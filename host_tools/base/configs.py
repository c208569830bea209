"""Rewrites a config file, keeping the settings and comments that a person has changed."""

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


def config_kind(name: str, newest: int, /, **expected: str | None) -> Kind:
    """Return the kind of config that has the `expected` settings. None means that one is absent."""

    def matches(path: Path) -> bool:
        settings = settings_in(path, newest)
        return all(settings.get(key) == value for key, value in expected.items())

    return Kind(name, matches)


def settings_in(path: Path, newest: int) -> dict[str, Any]:
    """Return the file's settings, or none if it is not TOML that this edgeship reads."""
    try:
        return parse_settings(read_text_file(path), newest)
    except InputError:
        return {}


def outdated_link(
    existing: Mapping[str, Any], owners: Broker | None, *, moved: bool, new_login: bool
) -> list[str]:
    """Return the [broker] settings to overwrite. `moved` means that the fleet's broker changed."""
    table = existing["broker"] if isinstance(existing.get("broker"), dict) else {}
    login = [table.get(key) for key in _LOGIN]
    is_owners = owners is not None and login == [getattr(owners, key) for key in _LOGIN]
    new_login = new_login or is_owners
    return [
        f"broker.{key}" for key in (*(_ADDRESS if moved else ()), *(_LOGIN if new_login else ()))
    ]


def write_config(path: Path, text: str, renewed: Collection[str]) -> list[str]:
    """Write `text` as a new config, or only its `renewed` settings ("a.b") into an existing one.

    Return a note if the file keeps settings that differ from `text`.
    """
    kept: list[str] = []
    if path.exists() and path.stat().st_size:
        document = tomlkit.parse(read_text_file(path))
        kept = _merge(document, tomlkit.parse(text), renewed)
        text = document.as_string()
    write_atomically(path, text.encode(), 0o600)
    return [f"{path.name} keeps its own {', '.join(kept)}. To change that, edit it."] * bool(kept)


def _merge(existing: Any, offered: Any, renewed: Collection[str], table: str = "") -> list[str]:
    spelled = {key.lower().replace("-", "_"): key for key in existing}
    kept = []
    for key in dict.fromkeys([*offered, *spelled]):
        own, name = spelled.get(key, key), table + key
        old, new = existing.get(own), offered.get(key)
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            kept += _merge(old, new, renewed, f"{name}.")
        elif new is not None and (name in renewed or isinstance(new, dict)):
            existing[own] = new
        elif name in renewed:
            del existing[own]
        elif old is not None:
            kept.append(name)
    return kept
