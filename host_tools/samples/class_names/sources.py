"""Reads class names from the user's file or list, or from the model itself."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from host_tools.base.paths import PathLike
from host_tools.models.original import Original
from host_tools.samples.class_names.base import ClassNames, Names, UnclearNames, are_characters
from host_tools.samples.class_names.documents import KEYS, from_document, parse_document
from host_tools.samples.class_names.lines import from_lines
from host_tools.samples.class_names.tables import csv_rows, from_table, has_headings, workbook_rows
from sdk.base.text import format_limit, read_text_file
from sdk.errors import InputError
from sdk.limits import MAX_NAMES_DOCUMENT_BYTES, MAX_TEXT_FILE_BYTES
from sdk.runtimes.litert.metadata import packed_files
from sdk.runtimes.model_formats import TFLITE

# Read line by line, these would give their syntax as names.
_DOCUMENTS = (".json", ".yaml", ".yml", ".pbtxt", ".xml", ".toml")
_OPENINGS = re.compile(r"""\s*(\{|\[\s*["'{\n])""")
# A JSON escape can produce a lone surrogate, which a manifest cannot hold. NUL marks a binary file.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def find_class_names(
    given: PathLike | Sequence[str] | Mapping[int, str] | None, model: Original
) -> ClassNames:
    if given is None:
        return ClassNames(_own_names(model))
    if isinstance(given, str | os.PathLike):
        return ClassNames(read_class_names(Path(given)), given=True)
    try:
        names = from_document(given) if isinstance(given, Mapping) else tuple(given)
    except UnclearNames as cause:
        raise InputError(f"The mapping of class names {cause}") from cause
    if not _are_text(names) or isinstance(given, set | frozenset):
        raise InputError("Give the class names as a file, or as a list of one or more strings.")
    return ClassNames(tuple(map(str, names)), given=True)


def read_class_names(path: Path) -> Names:
    suffix = path.suffix.lower()
    try:
        if suffix == ".xlsx":
            names = from_table(workbook_rows(path))
        else:
            names = _from_text(read_text_file(path, _detect_encoding), suffix)
    except UnclearNames as cause:
        raise InputError(f"'{path}' {cause}") from cause
    if not names:
        raise InputError(f"'{path}' has no class names. Put one on each line.")
    if not _are_text(names):
        raise InputError(f"'{path}' has names that are not text. Save it as UTF-8.")
    return names


def _detect_encoding(data: bytes) -> str | None:
    """Guess the encoding. Excel saves CSV in the Windows code page, and does not record which."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(data, encoding_era=era, max_bytes=MAX_TEXT_FILE_BYTES)["encoding"]


def _from_text(text: str, suffix: str) -> Names:
    document = parse_document(text, suffix)
    if names := from_document(document):
        return names
    # Not splitlines: it also breaks at characters that an alphabet may list.
    lines = text.split("\n")
    if suffix in _DOCUMENTS or document or (_OPENINGS.match(text) and not are_characters(lines)):
        raise UnclearNames(
            'is no plain list of class names. Give one on each line, JSON such as ["cat", "dog"] '
            f'or {{"0": "cat", "1": "dog"}}, or up to {format_limit(MAX_NAMES_DOCUMENT_BYTES)} of '
            "the same in YAML or Python, alone or under `names`."
        )
    if suffix in (".csv", ".tsv") or has_headings(lines[0]):
        return from_table(csv_rows(text))
    return from_lines(lines)


def _own_names(model: Original) -> Names:
    """Return the names that the model carries. Metadata that does not parse as names is ignored."""
    stated = [model.metadata[key] for key in KEYS if key in model.metadata]
    for text in packed_files(model.path) if model.format == TFLITE else stated:
        if "\n" not in text and not _OPENINGS.match(text):
            if "," not in text:
                continue
            text = text.replace(",", "\n")
        with contextlib.suppress(UnclearNames):
            if _are_text(names := _from_text(re.sub(r"\r\n?", "\n", text), "")):
                return names
    return ()


def _are_text(names: Sequence[object]) -> bool:
    return bool(names) and all(isinstance(x, str) and not _NOT_TEXT.search(x) for x in names)
