"""Turns a TOML table into `BuildOptions`, taking the flags' spellings as well as Python's.

Each option's type says how its value is read, so a new option needs nothing here.
"""

import inspect
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, cast, get_args, get_origin, get_type_hints

import host_tools
from host_tools.base.values import (
    parse_amount,
    parse_floats,
    parse_pairs,
    parse_pinned,
    parse_scale,
    parse_shapes,
)
from host_tools.builder.options import BuildOptions
from host_tools.models.pytorch.base import ExportOptions
from sdk.base.input_shapes import ONLY_INPUT
from sdk.base.text import suggest
from sdk.errors import InputError

# A module's export options are Python objects, and a model's name is its table's.
_TYPES = {
    name: kind
    for name, kind in get_type_hints(BuildOptions).items()
    if name != "name" and name not in ExportOptions.__annotations__
}
# The option that each key sets. A flag that can be repeated is the singular of its keyword.
OPTION_KEYS = {
    **{name.removesuffix("s"): name for name in _TYPES},
    **{f"no_{name}": name for name, kind in _TYPES.items() if kind is bool},
    **{name: name for name in _TYPES},
}
_UNITS = {"min_snr": "dB", "max_latency": "ms", "max_latency_ms": "ms", "soak": "s", "timeout": "s"}
_PYTHON_ONLY = ("model", "options", "confirm", "announce", "progress", "dry_run")


def read_options(table: Mapping[str, Any], folder: Path) -> BuildOptions:
    """Return the options in `table`, whose keys have underscores. Paths start at `folder`."""
    options: dict[str, Any] = {}
    for key, value in table.items():
        if (name := OPTION_KEYS.get(key)) is None:
            refuse_key(key, ("model", *_TYPES))
        if name in options:
            raise InputError(f"`{name}` is given twice, in different spellings. Remove one.")
        if name == "shapes":
            options[name] = _shapes(value)
        elif name == "metric" and isinstance(value, str):
            options[name] = _metric(value, folder)
        else:
            read = read_value(key, value, _TYPES[name], folder)
            options[name] = not read if key == f"no_{name}" else read
    return cast(BuildOptions, options)


def refuse_key(key: str, known: Collection[str]) -> NoReturn:
    for keyword in inspect.signature(host_tools.deploy).parameters:
        flag = re.sub("(?<=device)s$|(?<=tag)s$|_ms$", "", keyword)
        if key in (keyword, flag) and keyword not in (*_PYTHON_ONLY, "files"):
            raise InputError(
                f"`{key}` says how to deploy, and this file says only what to build. Remove it, "
                f"and give --{flag.replace('_', '-')} to `edge deploy`."
            )
    raise InputError(f"There is no key {key!r}. {suggest(key, known)}")


def find_path(text: str, folder: Path, key: str) -> Path:
    """Return the file or folder that `text` names, with either kind of slash."""
    if not text.strip():
        raise InputError(f"`{key}` has an empty path. Give one, or remove the key.")
    if re.search(r"[\x00-\x1f]", text):  # As in "models\rec.onnx".
        raise InputError(
            f"`{key}` is {text!r}, in which a \\ started an escape. Write the path with /."
        )
    try:
        for spelling in (text, text.replace("\\", "/")):
            if (path := folder / Path(spelling).expanduser()).exists():
                return path
    except (OSError, RuntimeError) as cause:  # A name that is too long, or an unknown ~user.
        raise InputError(f"`{key}` names {text!r}, which cannot be read: {cause}") from cause
    if "*" in text:
        raise InputError(f"`{key}` has the pattern {text!r}. Write out each path in full.")
    if path.is_symlink():
        raise InputError(f"`{key}` names '{path}', a link whose target does not exist.")
    near = sorted(each.name for each in path.parent.glob("*"))
    raise InputError(
        f"`{key}` names '{path}', which does not exist. Paths start at this file's folder."
        + (f" {suggest(path.name, near)}" if near else "")
    )


def read_value(key: str, value: object, kind: Any, folder: Path) -> object:
    """Read `value` as the first member of the type `kind` that it can be."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    kinds = {get_origin(each) or each: get_args(each) for each in members if each is not NoneType}
    if Any in kinds or object in kinds or (type(value) in kinds and not isinstance(value, str)):
        return value
    if os.PathLike in kinds:
        kinds.pop(Mapping, None)  # Arrays, which only Python can give.
        if isinstance(value, str):
            return find_path(value, folder, key)
    if float in kinds and (number := _number(key, value, Sequence in kinds)) is not None:
        return number
    if int in kinds and isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
        return int(value)
    if str in kinds and isinstance(value, str) and not (Mapping in kinds and "=" in value):
        # A word that stands by itself is one of a few, which the flags take in any case.
        return value.lower() if kind is not str and value.isalpha() else value
    if str in kinds and kind is str and type(value) is int:
        return str(value)
    if Mapping in kinds and (pairs := _pairs(key, value)) is not None:
        inner = kinds[Mapping][1]
        return {
            name: read_value(f"{key}.{name}", each, inner, folder) for name, each in pairs.items()
        }
    if Sequence in kinds and isinstance(value, str | list):
        items = re.split(r"\s*,\s*", value.strip()) if isinstance(value, str) else value
        read = [read_value(key, each, kinds[Sequence][0], folder) for each in items]
        return [str(each).lower() for each in read] if key.startswith("variant") else read
    raise InputError(f"`{key}` cannot be {value!r}. Give {_described(kinds)}.")


def _number(key: str, value: object, several: bool) -> object:
    if type(value) is int:
        return float(value)
    if not isinstance(value, str):
        return None
    flag = f"--{key.replace('_', '-')}"
    if several:
        return parse_floats(value, flag)
    if key == "scale":
        return parse_scale(value)
    return parse_amount(value, flag, _UNITS.get(key, "%"))


def _pairs(key: str, value: object) -> Mapping[str, object] | None:
    if isinstance(value, dict):
        return dict(_flattened(value))
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
        return parse_pinned(texts) if key == "set" else parse_pairs(texts, f"`{key}`")
    return None


def _flattened(table: Mapping[str, object], above: str = "") -> Iterator[tuple[str, object]]:
    """Undo TOML's reading of a name with dots, such as input.1, as nested tables."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{above}{name}.")
        else:
            yield above + name, value


def _shapes(value: object) -> dict[str, tuple[int, ...]]:
    if isinstance(value, dict):
        return parse_shapes(
            f"{sizes}" if name == ONLY_INPUT else f"{name}={sizes}"
            for name, sizes in _flattened(value)
        )
    is_several = isinstance(value, list) and value and all(isinstance(x, str) for x in value)
    return parse_shapes(cast(list[str], value) if is_several else [str(value)])


def _metric(text: str, folder: Path) -> str:
    """Look for a metric's module beside the file, and not in the working folder."""
    where, _, function = text.rpartition(":")
    if where.endswith(".py"):
        return f"{find_path(where, folder, 'metric')}:{function}"
    beside = folder / f"{where.replace('.', '/')}.py"
    return f"{beside}:{function}" if where and beside.is_file() else text


def _described(kinds: Collection[object]) -> str:
    words = {
        os.PathLike: "a path in quotes",
        bool: "true or false, without quotes",
        float: "a number",
        int: "a whole number",
        str: "text in quotes",
        Mapping: 'a table such as { a = "b" }',
        Sequence: "a list",
    }
    shown = [kind for kind in words if kind in kinds and not (kind is str and os.PathLike in kinds)]
    return " or ".join(words[kind] for kind in shown)
