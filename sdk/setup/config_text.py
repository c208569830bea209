"""The TOML that the agent's and the hub's configs are written in, for people to edit."""

from __future__ import annotations

import json
import sys
from typing import Any

from msgspec import Struct

from sdk.base.text import suggest
from sdk.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def parse_settings(text: str, newest: int, *, keep_case: bool = False) -> dict[str, Any]:
    """Parse TOML, by default with keys in lower case. A `format` above `newest` is refused."""
    try:
        settings = tomllib.loads(text) if keep_case else _lower_keys(tomllib.loads(text))
    except tomllib.TOMLDecodeError as cause:
        raise InputError(f"{cause}. Correct that setting.") from cause
    except InputError:
        raise
    except (ValueError, RecursionError) as cause:
        raise InputError("A value is too long or too deeply nested. Correct it.") from cause
    if isinstance(found := settings.get("format"), int) and found > newest:
        raise InputError(
            f"It has format {found}, and this edgeship reads up to {newest}. Upgrade edgeship."
        )
    return settings


def refuse_unknown(settings: dict[str, Any], kind: type[Struct], **tables: type[Struct]) -> None:
    """Raise for an unknown key. `kind` defines the top level, and `tables` each table."""
    for name, own in (("", kind), *tables.items()):
        table, known = settings.get(name) if name else settings, own.__struct_fields__
        for key in table if isinstance(table, dict) else ():
            if key in known:
                continue
            if key in kind.__struct_fields__:
                raise InputError(f"`{key}` is no setting of the {name}. Move it above [{name}].")
            raise InputError(
                f"There is no setting {key!r}. {suggest(key, known)} If a newer edgeship wrote "
                "it, upgrade this one."
            )


def setting_line(key: str, value: object) -> str:
    # JSON's strings, numbers, booleans and arrays are TOML's too.
    return f"{key} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", "\\u007f")


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {
        key.lower().replace("-", "_"): _lower_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
    if len(lowered) < len(table):
        raise InputError("A setting is given twice, in different spellings. Remove one.")
    return lowered
