"""Rules shared by everything that is stored or sent: format numbers, names and digests."""

from __future__ import annotations

import re
from typing import Type, TypeVar

import msgspec

from sdk.errors import EdgeError, InputError

T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
# No model's name can end so. An agent that knows no shadows thus refuses their entries, and no
# app can ask for one.
_SHADOW = "@shadow"
# The name under which entries and reports hold an upgrade of the agent. No model can have it.
AGENT = "@agent"
_DIGEST = re.compile(r"[0-9a-f]{64}")


class TooNewError(Exception):
    """The cause of an error for a document in a newer format, which must not be replaced."""


def is_too_new(error: Exception) -> bool:
    return isinstance(error.__cause__, TooNewError)


class _Header(msgspec.Struct):
    format: int = 1


def decode_versioned(
    data: bytes, kind: Type[T], newest: int, subject: str, error: Type[EdgeError] = EdgeError
) -> T:
    """Decode a JSON document with a `format` number. Unknown fields are ignored."""
    try:
        found = msgspec.json.decode(data, type=_Header).format
        if found <= newest:
            return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as cause:
        raise error(f"{subject} is malformed: {cause}.") from cause
    raise error(
        f"{subject} has format {found}, and this edgeship reads up to {newest}. Upgrade edgeship."
    ) from TooNewError()


def is_name(text: str) -> bool:
    """Whether `text` can name a model or a device. Names become file names and MQTT topics."""
    return _NAME.fullmatch(text) is not None


def check_name(text: str, kind: str) -> str:
    if not is_name(text):
        raise InputError(
            f"{text!r} cannot name a {kind}. Use up to 64 ASCII letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return text


def shadow_of(model: str) -> str:
    """Return the name under which entries, reports and the store hold a model's shadow."""
    return model + _SHADOW


def is_shadow(name: str) -> bool:
    return name.endswith(_SHADOW)


def is_upgrade(name: str) -> bool:
    """Whether the name in an entry or a report stands for the agent, and so for no model."""
    return name == AGENT


def model_of(name: str) -> str:
    """Return a model's name, given that name or its shadow's."""
    return name[: -len(_SHADOW)] if is_shadow(name) else name


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def check_digest(text: str) -> None:
    # Digests become file names, so this also keeps them inside their folder.
    if not is_digest(text):
        raise ValueError(f"{text[:80]!r} is not a SHA-256 digest")
