"""Class names, from the user's file or from the model's own metadata."""

import ast
import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from host_tools.builder.options import PathLike
from sdk.errors import InputError
from sdk.limits import MAX_PYTHON_NAMES_BYTES
from sdk.text import format_limit, one_line, read_text_file

# Ultralytics writes `names`, and Hugging Face `id2label`.
_METADATA_KEYS = ("names", "class_names", "classes", "labels", "id2label")
# Read line by line, these would give their syntax as names.
_STRUCTURED = (".json", ".yaml", ".yml", ".pbtxt", ".xml", ".toml")
_COLLECTIONS = ("{", '["', "[\n", "['")
_TABLES = (".csv", ".tsv")
_ONE_NAME = "Put one name on each line, alone or after its class number from 0, and no heading."
_SEPARATOR = re.compile("[,;\t]")
_NUMBER = "[0-9]{1,6}"
_NUMBERED = re.compile(rf"({_NUMBER})(?:\s*[:,;]\s*|\s+)(\S.*)")


def find_class_names(
    given: PathLike | Sequence[str] | None, metadata: Mapping[str, str]
) -> tuple[str, ...]:
    if given is None:
        found = (_parse_collection(metadata[key]) for key in _METADATA_KEYS if key in metadata)
        return next((names for names in found if names), ())
    if isinstance(given, str | os.PathLike):
        return read_class_names(Path(given))
    if not len(given) or not all(map(_is_text, given)):
        raise InputError("Give the class names as a file, or as a list of one or more strings.")
    return tuple(map(str, given))


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name on each line, or a JSON list, or a mapping from class numbers."""
    # The same name must be the same text to an app, however an editor spelt its accents and spaces.
    text = unicodedata.normalize("NFC", read_text_file(path)).replace("\xa0", " ").strip()
    if names := _parse_collection(text):
        return names
    if path.suffix.lower() in _STRUCTURED or text.startswith(_COLLECTIONS):
        raise InputError(
            f"'{path}' is no plain list of class names. Give a .txt file with one on each line, "
            'JSON such as ["cat", "dog"] or {"0": "cat", "1": "dog"}, or up to '
            f"{format_limit(MAX_PYTHON_NAMES_BYTES)} of the same in Python's spelling."
        )
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if path.suffix.lower() in _TABLES:
        rows = list(_table_rows(lines, path))
        lines, has_columns = [" ".join(row) for row in rows], any(len(row) > 1 for row in rows)
    else:
        has_columns = len(lines) == 1 and bool(_SEPARATOR.search(lines[0]))
    if not lines:
        raise InputError(f"'{path}' has no class names. Put one on each line.")
    if numbered := _by_number(lines, path):
        return numbered
    if has_columns:
        raise InputError(f"'{path}' has several columns. {_ONE_NAME}")
    return tuple(map(_unquoted, lines))


def _parse_collection(text: str) -> tuple[str, ...]:
    if not text.lstrip().startswith(("[", "{")):
        return ()
    for parse in (json.loads, _parse_python):
        try:
            names = parse(text)
            if isinstance(names, dict):
                names = next((names[key] for key in _METADATA_KEYS if key in names), names)
            if isinstance(names, dict):
                by_number = {int(number): name for number, name in names.items()}
                names = [by_number[number] for number in range(len(by_number))]
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
        if isinstance(names, list) and all(map(_is_text, names)):
            return tuple(names)
    return ()


def _is_text(name: object) -> bool:
    """An escape can spell half of a character, which no manifest can hold."""
    return isinstance(name, str) and not re.search("[\ud800-\udfff]", name)


def _parse_python(text: str) -> Any:
    """Python's parser takes a few hundred times the text's size in memory."""
    return ast.literal_eval(text) if len(text) <= MAX_PYTHON_NAMES_BYTES else None


def _table_rows(lines: list[str], path: Path) -> Iterator[list[str]]:
    """A spreadsheet's rows, without their empty cells."""
    found = _SEPARATOR.search(re.sub('"[^"]*"', "", "".join(lines[:1])))
    for line in lines:
        try:
            [row] = csv.reader([line], delimiter=found[0] if found else ",", strict=True)
        except csv.Error as cause:
            raise InputError(
                f"'{path}' has a broken row, {one_line(line)!r}. {_ONE_NAME}"
            ) from cause
        cells = [cell.strip() for cell in row if cell.strip()]
        if len(cells) > 2 or (len(cells) == 2 and not re.fullmatch(_NUMBER, cells[0])):
            raise InputError(f"'{path}' has other columns, as in {one_line(line)!r}. {_ONE_NAME}")
        if cells:
            yield cells


def _by_number(lines: list[str], path: Path) -> tuple[str, ...]:
    """Coral's and TensorFlow's label files start each line with the class number, from 0."""
    rows = [found.groups() for line in lines if (found := _NUMBERED.fullmatch(line))]
    if not rows:
        return ()
    if len(rows) < len(lines):
        counts_up = [int(number) for number, _ in rows[:2]] in ([0, 1], [1, 2])
        if counts_up and len(rows) * 2 >= len(lines):
            stray = next(line for line in lines if not _NUMBERED.fullmatch(line))
            raise InputError(
                f"'{path}' numbers its lines, but not {one_line(stray)!r}. Number or remove that "
                "one, or if the numbers belong to the names, give a JSON list."
            )
        return ()
    by_number = {int(number): _unquoted(name) for number, name in rows}
    if len(lines) > 1 and list(by_number) == list(range(1, len(lines) + 1)):
        raise InputError(
            f"'{path}' numbers its lines from 1, which leaves open what class 0 is. Number them "
            "from 0, or if the numbers belong to the names, give a JSON list."
        )
    if int(rows[0][0]) != 0:
        return ()
    if len(by_number) < len(lines):
        raise InputError(f"'{path}' gives one class number twice. Give each class one line.")
    return tuple(by_number.get(number, str(number)) for number in range(max(by_number) + 1))


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(r'"[^"]+"', name) else name
