"""What the files that people write, edge.toml and fleet.toml, have in common."""

import re
import unicodedata
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sdk.errors import EdgeError, InputError
from sdk.setup.config_text import parse_settings

_BACKSLASH = "Write paths with /, since a \\ between double quotes starts an escape"
# What web pages and word processors make of spaces and quotes.
_PASTED = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\u2018\u2019\u201c\u201d]")


@contextmanager
def naming(path: Path, place: str = "", *, keys: Container[str]) -> Iterator[None]:
    """Start an error with where it is, and call the flags in it by their `keys`."""
    try:
        yield
    except EdgeError as error:
        error.args = (f"{path}{place and ', '}{place}: {flags_as_keys(str(error), keys)}",)
        raise


def flags_as_keys(text: str, keys: Container[str]) -> str:
    def as_key(flag: re.Match[str]) -> str:
        return f"`{flag[1]}`" if flag[1].replace("-", "_") in keys else flag[0]

    return re.sub(r"(?<!\S)--([a-z-]+)", as_key, text)


def parse(text: str, newest: int) -> dict[str, Any]:
    """Return the top level by its plain keys. A `format` above `newest` is refused."""
    try:
        # The names of models, inputs, tags and metadata are the user's own.
        return by_plain_key(parse_settings(text, newest, keep_case=True))
    except InputError as cause:
        if not (found := re.search(r"at line (\d+)", str(cause))):
            raise
        line = text.split("\n")[int(found[1]) - 1].strip(" \t")
        hint = f" {_BACKSLASH}." if "\\" in line else ""
        if pasted := _PASTED.search(line):
            hint = (
                f" It has a {unicodedata.name(pasted[0]).lower()}. Type a plain one in its place."
            )
        raise InputError(f"{cause}{hint}\n  {line[:200]}") from cause


def by_plain_key(table: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for written, value in table.items():
        if (key := written.lower().lstrip("-").replace("-", "_")) in plain:
            raise InputError(f"`{written}` is given twice, in different spellings. Remove one.")
        plain[key] = value
    return plain
