"""Checks that all groups of options share.

A group is a `TypedDict`. It types the keywords of the public functions, and the same dict then
travels to the code that uses it.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from sdk.base.text import suggest
from sdk.errors import InputError


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse_unknown(options: Mapping[str, object], group: type) -> None:
    known = group.__annotations__
    for name in sorted(options.keys() - known):
        raise InputError(f"There is no option {name!r} here. {suggest(name, known)}")


def check_choice(options: Mapping[str, object], name: str, choices: Collection[str]) -> None:
    value = options.get(name)
    if value is not None and value not in choices:
        raise InputError(f"There is no {flag(name)} {value!r}. {suggest(str(value), choices)}")


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False
