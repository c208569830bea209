"""What every form of class names has in common."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Names = tuple[str, ...]
# Six digits bound the gaps that a list can ask to have filled.
NUMBER = "[0-9]{1,6}"
AS_JSON = 'give a JSON list such as ["cat", "dog"], which is taken as it is'


class ClassNames(NamedTuple):
    names: Names = ()
    # The user gave them. Otherwise they came with the model.
    given: bool = False


class UnclearNames(Exception):
    """The rest of a sentence whose subject is the file, and then the next step."""


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text) is not None


def are_characters(names: Sequence[str]) -> bool:
    """An alphabet may have a few longer entries, such as "<unk>" or a letter with its accent."""
    return 2 * sum(len(name) == 1 for name in names) > sum(map(bool, names))


def by_number(numbers: Sequence[int], names: Sequence[str]) -> Names:
    """A number that is skipped, as ten are in COCO's list, is its own name."""
    named = dict(zip(numbers, names, strict=True))
    if len(named) < len(names):
        raise UnclearNames("gives one class number twice. Give each class one number.")
    if first := min(named, default=0):
        raise UnclearNames(
            f"numbers its classes from {first}, which leaves open what class 0 is. Number them "
            f"from 0, with the background if the model has one, or {AS_JSON}."
        )
    return tuple(named.get(number, str(number)) for number in range(max(named, default=-1) + 1))
