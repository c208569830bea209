"""Class names, from the user's file or from the model's own metadata."""

import ast
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from host_tools.builder.options import PathLike
from sdk.errors import InputError
from sdk.text import read_text_file

# Ultralytics writes `names`, and Hugging Face `id2label`.
_METADATA_KEYS = ("names", "class_names", "classes", "labels", "id2label")


def find_class_names(
    given: PathLike | Sequence[str] | None, metadata: Mapping[str, str]
) -> tuple[str, ...]:
    if given is None:
        found = (_parse_collection(metadata[key]) for key in _METADATA_KEYS if key in metadata)
        return next((names for names in found if names), ())
    if isinstance(given, str | os.PathLike):
        return read_class_names(Path(given))
    if not len(given) or not all(isinstance(name, str) for name in given):
        raise InputError("Give the class names as a file, or as a list of one or more strings.")
    return tuple(map(str, given))


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name on each line, or a JSON list, or a mapping from class numbers."""
    text = read_text_file(path).strip()
    if names := _parse_collection(text):
        return names
    if text.startswith(("{", '["', "[\n", "[\r", "['")):
        raise InputError(f"'{path}' is no list of class names. Put one name on each line.")
    names = tuple(line.strip() for line in text.splitlines() if line.strip())
    if not names:
        raise InputError(f"'{path}' has no class names. Put one on each line.")
    return _without_numbers(names, path)


def _parse_collection(text: str) -> tuple[str, ...]:
    if not text.lstrip().startswith(("[", "{")):
        return ()
    for parse in (json.loads, ast.literal_eval):
        try:
            names = parse(text)
            if isinstance(names, dict):
                by_number = {int(number): name for number, name in names.items()}
                names = [by_number[number] for number in range(len(by_number))]
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()


def _without_numbers(lines: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """Coral's and TensorFlow's label files start each line with the class number, from 0."""
    parts = [line.split(maxsplit=1) for line in lines]
    numbers = [part[0].rstrip(":") for part in parts]
    if numbers[0] != "0" or not all(len(part) == 2 for part in parts):
        return lines
    if not all(number.isdecimal() and len(number) < 6 for number in numbers):
        return lines
    by_number = {int(number): part[1] for number, part in zip(numbers, parts, strict=True)}
    if len(by_number) < len(lines):
        raise InputError(f"'{path}' gives one class number twice. Give each class one line.")
    return tuple(by_number.get(number, str(number)) for number in range(max(by_number) + 1))
