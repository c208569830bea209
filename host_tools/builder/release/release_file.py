"""Reads an `edge.toml`, which names a release's models, their build options and its side files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions, check_build_options
from host_tools.builder.release.toml_file import by_plain_key, naming, parse
from host_tools.builder.release.written_options import (
    OPTION_KEYS,
    find_path,
    read_options,
    refuse_key,
)
from sdk.base.formats import check_name
from sdk.base.text import read_text_file
from sdk.errors import InputError

FILE_NAME = "edge.toml"
_FORMAT = 1
_TOP_KEYS = ("name", "files", "models", "format")
_EXAMPLE = 'a table such as [models.det], with model = "det.onnx" below it'
_naming = partial(naming, keys=OPTION_KEYS)


@dataclass(frozen=True)
class MemberSource:
    model: Path
    options: BuildOptions


@dataclass(frozen=True)
class ReleaseFile:
    path: Path
    name: str
    files: tuple[Path, ...]
    members: Mapping[str, MemberSource]

    def check_options(self, target: str) -> None:
        """Refuse the options that no build for `target` could follow."""
        for name, member in self.members.items():
            with _naming(self.path, f"[models.{name}]"):
                check_build_options(member.options, target)


def is_release_path(source: object) -> bool:
    """Whether `source` is a TOML file, or a folder with an edge.toml."""
    if not isinstance(source, str | os.PathLike):
        return False
    # Unlike `Path.is_file`, this leaves an unreadable path for its reader to explain.
    holds_one = os.path.isfile(Path(source) / FILE_NAME)  # noqa: PTH113
    return holds_one or Path(source).suffix.lower() == ".toml"


def read_release_file(source: PathLike) -> ReleaseFile:
    """Read an edge.toml, or the one in a folder. Every path that it gives exists."""
    path = Path(source) / FILE_NAME if Path(source).is_dir() else Path(source)
    text = read_text_file(path)
    with _naming(path):
        settings = parse(text, _FORMAT)
        _refuse_unknown(settings)
        name = _release_name(settings, path)
        tables = _member_tables(settings.get("models"))
    with _naming(path, "files"):
        files = _side_files(settings.get("files", []), path.parent)
    members = {}
    for member, table in tables.items():
        with _naming(path, f"[models.{member}]"):
            members[member] = _member(table, path.parent)
    return ReleaseFile(path, name, files, members)


def _refuse_unknown(settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key in _TOP_KEYS:
            continue
        if key == "model" and isinstance(value, dict | list):
            raise InputError(f"The tables are called `models`. Give each model {_EXAMPLE}.")
        if key == "model" or key in OPTION_KEYS:
            raise InputError(f"`{key}` belongs to one model. Move it below its [models.NAME].")
        if isinstance(value, dict) and "model" in value:
            raise InputError(f"There is no table [{key}]. Call it [models.{key}].")
        refuse_key(key, _TOP_KEYS)


def _release_name(settings: Mapping[str, Any], path: Path) -> str:
    # A folder's name would differ between two checkouts, and deploy a second release.
    if not isinstance(name := settings.get("name"), str):
        raise InputError(
            "`name` must give the name that apps call the release by. Put a line such as "
            f'name = "{path.resolve().parent.name}" above the first table.'
        )
    return check_name(name, "release")


def _member_tables(models: object) -> dict[str, Mapping[str, Any]]:
    if not (models and isinstance(models, dict)):
        raise InputError(f"`models` must name at least one model. Give each {_EXAMPLE}.")
    tables: dict[str, Mapping[str, Any]] = {}
    for name, table in models.items():
        check_name(name, "model")
        if name.lower() in map(str.lower, tables):
            raise InputError(f"[models.{name}] differs from another only in case. Rename one.")
        if name == "model" and not isinstance(table, dict):
            raise InputError(f"[models] lacks the model's name. Give each model {_EXAMPLE}.")
        if name in ("name", "files") and not isinstance(table, dict):
            raise InputError(f"`{name}` belongs to the release. Move it above [models].")
        if not isinstance(table, str | dict):
            raise InputError(f"`models.{name}` is not a model. Give each {_EXAMPLE}.")
        tables[name] = {"model": table} if isinstance(table, str) else table
    return tables


def _member(table: Mapping[str, Any], folder: Path) -> MemberSource:
    settings = by_plain_key(table)
    if "name" in settings:
        raise InputError(
            "A model is named by its table. If `name` is the release's, move it above the first "
            "table, and otherwise remove it."
        )
    if "files" in settings:
        raise InputError("`files` belongs to the release. Move it above the first table.")
    model = settings.pop("model", None)
    if model is None and (near := {"path", "file", "onnx", "models"} & settings.keys()):
        raise InputError(f"There is no key {min(near)!r}. Did you mean 'model'?")
    options = read_options(settings, folder)
    if not isinstance(model, str):
        raise InputError('`model` must give the model\'s file, as in model = "det.onnx".')
    return MemberSource(find_path(model, folder, "model"), options)


def _side_files(written: object, folder: Path) -> tuple[Path, ...]:
    texts = [written] if isinstance(written, str) else written
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise InputError('Give a list of paths, such as ["dict.txt"].')
    paths = tuple(find_path(text, folder, "files") for text in texts)
    for path in paths:
        if not path.is_file():
            raise InputError(f"'{path}' is not a file. List each side file by itself.")
    return paths
