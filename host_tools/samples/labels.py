"""Derives labels from a folder that has one sub-folder for each class."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_GUESS_NOTE = "sub-folders are taken as classes in alphabetical order; --class-names sets another"


class Classes(NamedTuple):
    # The class number of each file. It is empty if the folders give no labels.
    numbers: Sequence[int] = ()
    notes: tuple[str, ...] = ()
    # How many classes there are, where only the order of the folders gave their numbers.
    guessed: int = 0


def classes_by_folder(
    files: Sequence[Path], folders: Sequence[str], names: Sequence[str]
) -> Classes:
    """Label each file by its sub-folder. `folders` includes empty ones, which still count."""
    used = sorted({path.parts[0] for path in files if len(path.parts) > 1})
    if len(used) < 2:
        return Classes()
    if any(len(path.parts) == 1 for path in files):
        return no_labels("some samples are in none")
    by_name: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        by_name.setdefault(_plain(name), []).append(number)
    unclear = [folder for folder in used if len(by_name.get(_plain(folder), ())) != 1]
    if not unclear:
        return Classes([by_name[_plain(path.parts[0])][0] for path in files])
    if all(folder.isdecimal() for folder in used):
        return Classes([int(path.parts[0]) for path in files])
    if names:
        fault = "names several classes" if _plain(unclear[0]) in by_name else "is not a class name"
        return no_labels(f"{unclear[0]!r} {fault}")
    numbers = {folder: number for number, folder in enumerate(sorted(folders))}
    return Classes([numbers[path.parts[0]] for path in files], (_GUESS_NOTE,), len(folders))


def no_labels(cause: str) -> Classes:
    return Classes(notes=(f"sub-folders give no labels, because {cause}",))


def _plain(name: str) -> str:
    """Reduce a name to what a folder can spell, so that "T-shirt/top" matches "t_shirt_top"."""
    # macOS keeps an accent apart from its letter.
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name
