"""The types and checks that all formats of class names share."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Names = tuple[str, ...]
# A limit of six digits bounds how many skipped numbers `by_number` may have to fill in.
NUMBER = "[0-9]{1,6}"
JSON_HINT = 'give a JSON list such as ["cat", "dog"], which is taken as it is'


class ClassNames(NamedTuple):
    names: Names = ()
    # True if the user gave the names, and False if they came with the model.
    given: bool = False


class UnclearNames(Exception):
    """The names cannot be read. The message continues a sentence that starts with the file."""


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text) is not None


def are_characters(names: Sequence[str]) -> bool:
    """Whether most names are single characters. An alphabet may also have entries like "<unk>"."""
    return 2 * sum(len(name) == 1 for name in names) > sum(map(bool, names))


def by_number(numbers: Sequence[int], names: Sequence[str]) -> Names:
    """Order `names` by their `numbers`. A skipped number, as in COCO, becomes its own name."""
    named = dict(zip(numbers, names, strict=True))
    if len(named) < len(names):
        raise UnclearNames("gives one class number twice. Give each class one number.")
    if first := min(named, default=0):
        raise UnclearNames(
            f"numbers its classes from {first}, which leaves open what class 0 is. Number them "
            f"from 0, with the background if the model has one, or {JSON_HINT}."
        )
    return tuple(named.get(number, str(number)) for number in range(max(named, default=-1) + 1))
