"""Reads class names from lines of text: characters, words, or words with their class numbers."""

import re
import unicodedata
from collections.abc import Sequence

from host_tools.samples.class_names.base import (
    JSON_HINT,
    NUMBER,
    Names,
    UnclearNames,
    are_characters,
    by_number,
)
from sdk.base.text import one_line

_NUMBER_FIRST = re.compile(rf"(?P<number>{NUMBER})(?:\s*[:,;]\s*|[.)]?\s+)(?P<name>\S.*)")
_NUMBER_LAST = re.compile(rf"(?P<name>.*[^\s:,;=])(?:\s*[:,;=]\s*|\s+)(?P<number>{NUMBER})")
# Kaldi's and k2's token tables, in which the character may be a space or a separator itself.
_TOKEN = re.compile(rf"(?P<name>.+)[ \t](?P<number>{NUMBER})")
# Real class numbers have few gaps and few repeated names, unlike "0 to 12" or "class 0".
_MOSTLY = 0.75


def from_lines(lines: Sequence[str]) -> Names:
    if are_characters(lines):
        return from_column(lines)
    tokens = [found for line in lines if (found := _TOKEN.fullmatch(line))]
    if len(tokens) == sum(map(bool, lines)) and are_characters([row["name"] for row in tokens]):
        return by_number([int(row["number"]) for row in tokens], [row["name"] for row in tokens])
    words = from_column(lines)
    if len(words) == 1 and re.search("[,;\t]", words[0]) and not _NUMBER_FIRST.fullmatch(words[0]):
        raise UnclearNames("has several columns on its only line. Put one name on each line.")
    numbered = _numbered(words, _NUMBER_FIRST) or _numbered(words, _NUMBER_LAST)
    return numbered or tuple(map(_unquoted, words))


def from_column(cells: Sequence[str]) -> Names:
    """Return the names in a column. Words are tidied, but single characters are not."""
    if are_characters(cells):
        last = max(place for place, cell in enumerate(cells) if len(cell) == 1 or cell.strip())
        return tuple(cells[: last + 1])
    words = tuple(word for word in map(tidy, cells) if word and not is_comment(word))
    if are_characters(words) and any(cell.isspace() or is_comment(cell) for cell in cells):
        raise UnclearNames(
            "lists characters with spaces around them, so it is unclear which lines count. Leave "
            "only the character on each line."
        )
    return words


def tidy(word: str) -> str:
    """Normalise accents and spaces, so that an app sees the same text from any editor."""
    return unicodedata.normalize("NFC", word).replace("\xa0", " ").strip()


def is_comment(line: str) -> bool:
    return line.startswith("# ")


def _numbered(lines: Sequence[str], pattern: re.Pattern[str]) -> Names:
    """Return the names of numbered lines in order, or () if the numbers are part of the names."""
    rows = [found for line in lines if (found := pattern.fullmatch(line))]
    numbers, names = [int(row["number"]) for row in rows], [_unquoted(row["name"]) for row in rows]
    if not rows or min(numbers) > 1 or len(rows) < min(2, len(lines)) or 2 * len(rows) < len(lines):
        return ()
    if min(len(set(numbers)), len(set(names))) < _MOSTLY * (max(numbers) + 1 - min(numbers)):
        return ()
    if len(rows) < len(lines):
        stray = next(line for line in lines if not pattern.fullmatch(line))
        raise UnclearNames(
            f"numbers its lines, but not {one_line(stray)!r}. Number or remove that one, or if "
            f"the numbers belong to the names, {JSON_HINT}."
        )
    return by_number(numbers, names)


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(r'"[^"]+"', name) else name
