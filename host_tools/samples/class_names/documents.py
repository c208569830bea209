"""Reads class names from JSON, YAML or a Python literal."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import yaml

from host_tools.samples.class_names.base import Names, UnclearNames, by_number, is_number
from host_tools.samples.class_names.tables import from_table
from sdk.base.text import one_line
from sdk.limits import MAX_NAMES_DOCUMENT_BYTES

# The keys under which a config or a model's metadata lists class names, in order of preference.
KEYS = (
    "names",  # Ultralytics
    "class_names",
    "classes",
    "labels",
    "id2label",  # Hugging Face
    "label2id",
    "label_names",  # timm
    "class_to_idx",  # torchvision
    "idx_to_class",
    "categories",
    "character",  # PP-OCR
    "character_dict",
)


class _TextLoader(yaml.BaseLoader):  # type: ignore[misc]
    """Classes called no, on or 007 stay text. Only what could be a class number becomes one."""


_TextLoader.add_implicit_resolver("number", re.compile("(0|[1-9][0-9]{0,5})$"), list("0123456789"))
_TextLoader.add_constructor("number", lambda _, node: int(node.value))


def parse_document(text: str, suffix: str) -> Any:
    """Parse YAML, JSON or a Python literal, or return None for other text.

    A syntax error is raised only if the file's suffix says that it is YAML or JSON.
    """
    if suffix in (".yaml", ".yml"):
        try:
            return _parse_small(lambda text: yaml.load(text, _TextLoader), text)
        except yaml.YAMLError as cause:
            raise UnclearNames(f"is not valid YAML: {one_line(cause)} Correct that.") from cause
    if suffix != ".json" and not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        document = _parse_small(ast.literal_eval, text.strip())
        if document is None and suffix == ".json":
            raise UnclearNames(f"is not valid JSON: {one_line(cause)}. Correct that.") from cause
        return document


def from_document(document: Any) -> Names:
    """Return the class names in a parsed document, or () if it has no known layout."""
    if isinstance(document, Mapping):
        # PaddleOCR's inference.yml has its dictionary one level down.
        inner = document.get("PostProcess")
        settings = {**(inner if isinstance(inner, Mapping) else {}), **document}
        for key in KEYS:
            if isinstance(settings.get(key), Mapping | list | tuple):
                return _from_collection(settings[key])
    return _from_collection(document)


def _parse_small(parse: Callable[[str], Any], text: str) -> Any:
    """Parse `text` if it is small. These parsers need a few hundred times its size in memory."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parse(text) if len(text) <= MAX_NAMES_DOCUMENT_BYTES else None
    return None


def _from_collection(found: Any) -> Names:
    if not isinstance(found, Mapping | list | tuple) or not found:
        return ()
    if not isinstance(found, Mapping):
        return _from_records(found) if _are(Mapping, found) else _texts(found)
    keys, values = list(found), list(found.values())
    if _are(Mapping, values):
        # pandas writes each column as a mapping from the row's index.
        if any(len(column) != len(values[0]) for column in values):
            return ()
        if len(values) == 1:
            return () if _are(Mapping, list(values[0].values())) else _from_collection(values[0])
        return _from_records([{key: found[key].get(row) for key in keys} for row in values[0]])
    if _are(list, values) and all(len(pair) == 2 for pair in values):
        values = [name for _, name in values]  # imagenet_class_index.json: a synset, then its name
    # Folders may be called 0, 1, 10 and 2, so types say which side has the class numbers.
    if (_are(int, values) and _are(str, keys)) or not all(map(is_number, _texts(keys))):
        keys, values = values, keys
    numbers, names = _texts(keys), _texts(values)
    if not (numbers and names and all(map(is_number, numbers))):
        return ()
    return by_number(list(map(int, numbers)), names)


def _from_records(records: Sequence[Mapping[Any, Any]]) -> Names:
    fields = [key for key, value in records[0].items() if _texts([key, value])]
    rows = [_texts([record.get(field) for field in fields]) for record in records]
    if not all(rows):
        raise UnclearNames("has records with different fields. Give each an id and a name.")
    return from_table([_texts(fields), *rows])


def _texts(values: Sequence[Any]) -> Names:
    return tuple(map(str, values)) if _are(str | int, values) else ()


def _are(kind: Any, values: Sequence[Any]) -> bool:
    return all(isinstance(value, kind) and not isinstance(value, bool) for value in values)
