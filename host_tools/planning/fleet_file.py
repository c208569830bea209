"""Reads a `fleet.toml`, whose tables each say which devices run a bundle."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions
from host_tools.builder.release.toml_file import by_plain_key, naming, parse
from host_tools.builder.release.written_options import (
    OPTION_KEYS,
    find_path,
    read_options,
    read_value,
)
from host_tools.deployment.deploy import deploy
from host_tools.samples.options import READING_OPTIONS
from sdk.base.text import read_text_file, suggest
from sdk.bundle.archive import is_bundle_path
from sdk.errors import InputError

_FORMAT = 1
_EXAMPLE = '[[deploy]], with bundle = "yolo.edge" and target = "rpi" below it'
_NOT_IN_A_FILE = ("model", "files", "options", "dry_run", "confirm", "announce", "progress")
# A table takes the keywords of `deploy`, so a new option needs nothing here.
_KEYWORDS = {
    name: each
    for name, each in inspect.signature(deploy).parameters.items()
    if name not in _NOT_IN_A_FILE
}
_DEPLOY_KEYS = {
    "device": "devices",
    "tag": "tags",
    "max_latency": "max_latency_ms",
    "name": "name",
    **{name: name for name in _KEYWORDS},
}
# The build options that still mean something for a bundle: those of the comparison.
_COMPARING = ("metric", *READING_OPTIONS)
KEYS = {"bundle", *_DEPLOY_KEYS, *_COMPARING}


@dataclass(frozen=True)
class Table:
    path: Path
    # From 1, in the order of the file.
    number: int
    bundle: Path
    # Every keyword of `deploy` that is not a build option, with the defaults filled in.
    settings: Mapping[str, Any]
    options: BuildOptions

    def __str__(self) -> str:
        return f"table {self.number} ({self.bundle.name})"

    def naming(self) -> AbstractContextManager[None]:
        return naming(self.path, str(self), keys=KEYS)


def read_fleet_file(source: PathLike) -> list[Table]:
    """Return the tables, of which there is at least one. Every path that they give exists."""
    path = Path(source)
    text = read_text_file(path)
    with naming(path, keys=KEYS):
        written = _tables(parse(text, _FORMAT))
    tables = []
    for number, table in enumerate(written, 1):
        with naming(path, f"table {number}", keys=KEYS):
            tables.append(_table(path, number, by_plain_key(table)))
    return tables


def _tables(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "models" in settings:
        raise InputError(
            "This describes a release, as an edge.toml does. Give it to `edge build`, and name "
            f"the bundle in a fleet file: {_EXAMPLE}."
        )
    for key in settings:
        if key in KEYS:
            raise InputError(f"`{key}` belongs to one deployment. Move it below a [[deploy]].")
        if key not in ("deploy", "format"):
            raise InputError(f"There is no key or table {key!r}. {suggest(key, ['deploy'])}")
    tables = settings.get("deploy", [])
    tables = [tables] if isinstance(tables, dict) else tables  # Written as [deploy].
    if not (isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
        raise InputError(f"`deploy` must be tables. Start each with {_EXAMPLE}.")
    if not tables:
        raise InputError(
            f"It has no table, so nothing was changed. Start with {_EXAMPLE}. To take a model off "
            "every device, use `edge remove`."
        )
    return tables


def _table(path: Path, number: int, written: dict[str, Any]) -> Table:
    folder, bundle = path.parent, written.pop("bundle", None)
    given: dict[str, Any] = {}
    for key, value in written.items():
        if (name := _DEPLOY_KEYS.get(key)) in given:
            raise InputError(f"`{name}` is given twice, in different spellings. Remove one.")
        if name is not None:
            kind = str if name == "name" else _KEYWORDS[name].annotation
            given[name] = read_value(key, value, kind, folder)
        elif OPTION_KEYS.get(key) not in _COMPARING:
            _refuse_key(key)
    options = read_options({k: v for k, v in written.items() if k not in _DEPLOY_KEYS}, folder)
    if "name" in given:
        options["name"] = given.pop("name")
    if not isinstance(bundle, str):
        raise InputError('`bundle` must give a file from `edge build`, as in bundle = "yolo.edge".')
    if not is_bundle_path(found := find_path(bundle, folder, "bundle")):
        raise InputError(
            f"`bundle` names '{found}', which is not a .edge file. Make one with `edge build`, "
            "since building on each computer could give each its own version."
        )
    _check_selection(given)
    settings = {name: given.get(name, each.default) for name, each in _KEYWORDS.items()}
    return Table(path, number, found, settings, options)


def _refuse_key(key: str) -> None:
    if key in ("model", "path"):
        raise InputError(f"There is no key {key!r}. Did you mean 'bundle'?")
    if key in OPTION_KEYS or key in ("file", "files"):
        raise InputError(f"`{key}` says how to build, and a bundle is built already. Remove it.")
    if key in ("prune", "retry", "yes"):
        raise InputError(f"`{key}` is a flag of `edge apply`. Remove it here.")
    spelled = sorted(
        {each.removesuffix("_ms").replace("_", "-") for each in KEYS} - {"tag", "device"}
    )
    raise InputError(f"There is no key {key!r}. {suggest(key.replace('_', '-'), spelled)}")


def _check_selection(given: Mapping[str, Any]) -> None:
    """A table that is cut short, or whose list was filled with nothing, must not reach everyone."""
    for key in ("devices", "tags", "target"):
        if key in given and not given[key]:
            raise InputError(f"`{key}` is empty. Fill it in, or remove the key.")
    if given.keys().isdisjoint(("devices", "tags", "target")):
        raise InputError(
            'It chooses no devices. Add tags = { site = "north" }, devices = ["cam-1"] or '
            'target = "rpi".'
        )
    if "devices" in given and "tags" in given:
        raise InputError("`devices` names the devices, so `tags` would be ignored. Give only one.")
