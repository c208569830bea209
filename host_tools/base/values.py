"""Parses the values of options: shapes, pairs, amounts and lists of numbers."""

import math
import re
from collections.abc import Iterable, Mapping

from sdk.base.input_shapes import ONLY_INPUT
from sdk.errors import InputError

# The input that each output feeds, beside those that are found. "none" finds none.
StateOption = Mapping[str, str] | str


def parse_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    """Parse 1x3x8x8, 1,3,8,8 or [1, 3, 8, 8], with or without INPUT=. [] is a scalar."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        name, equals, sizes = (part.strip() for part in text.rpartition("="))
        parts = re.split(r"\s*[xX\u00d7,]\s*|\s+", _unbracketed(sizes).removesuffix(","))
        parts = [] if sizes in ("[]", "()") else parts
        if (equals and not name) or not all(re.fullmatch("[1-9][0-9]{0,8}", x) for x in parts):
            raise InputError(
                f"--shape takes sizes of 1 or more, not {text!r}. Write it like 1x3x224x224, "
                "or like image=1x3x224x224 for one of several inputs."
            )
        name = name or ONLY_INPUT
        if name in shapes:
            raise InputError(
                f"--shape is given twice for {repr(name) if name else 'the same input'}. "
                "Give it once for each input, as INPUT=1x3x224x224."
            )
        shapes[name] = tuple(map(int, parts))
    return shapes


def parse_pairs(
    texts: Iterable[str] | None, option: str, *, at_last: bool = False
) -> dict[str, str]:
    """Split each KEY=VALUE at its first '=', or with `at_last` at its last."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.rpartition("=") if at_last else text.partition("=")
        if not (key and equals):
            raise InputError(f"{option} takes two parts joined by '=', such as a=b, not {text!r}.")
        if key in pairs:
            raise InputError(f"{option} names {key!r} twice. Give it once.")
        pairs[key] = value
    return pairs


def parse_state(given: object) -> Mapping[str, str] | None:
    """Return the pairs that `--state` names, or None if the model is to have no state."""
    if isinstance(given, str):
        return None if given.lower() == "none" else parse_pairs([given], "--state")
    given = {} if given is None else given
    if not isinstance(given, Mapping) or {*map(type, (*given, *given.values()))} - {str}:
        raise InputError(f"--state is {given!r}. Give the input of each output by name, or none.")
    return given


def parse_pinned(texts: Iterable[str] | None) -> dict[str, str]:
    """Split each INPUT=VALUE. The value stays text until the input's type is known."""
    pairs = (re.sub(r"\s*=\s*", "=", text.strip(), count=1) for text in texts or ())
    return parse_pairs(pairs, "--set")


def parse_floats(text: str, option: str) -> tuple[float, ...]:
    """Parse finite numbers with commas between them, such as 0.485,0.456,0.406."""
    try:
        numbers = tuple(map(float, _listed(text)))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes numbers such as 0.485,0.456,0.406, not {text!r}.")
    return numbers


def parse_counts(texts: Iterable[str] | None, option: str) -> list[int]:
    """Parse whole numbers from an option that is repeated or given a list such as 1,4,16."""
    parts = [part for text in texts or () for part in _listed(text)]
    for part in parts:
        if not re.fullmatch("[0-9]{1,9}", part):
            raise InputError(f"{option} takes whole numbers such as 1,4,16, not {part!r}.")
    return list(map(int, parts))


def parse_scale(text: str) -> float:
    """Parse a number, or a ratio such as 1/255."""
    parts = [parse_floats(part, "--scale") for part in text.split("/", 1)]
    if any(len(part) != 1 or part[0] == 0 for part in parts):
        raise InputError(f"--scale is {text!r}. Give one number above 0, or a ratio such as 1/255.")
    return parts[0][0] / (parts[1][0] if len(parts) > 1 else 1)


def parse_amount(text: str, option: str, unit: str) -> float:
    """Parse a number, with or without its unit."""
    try:
        return float(text.strip().lower().removesuffix(unit.lower()))
    except ValueError:
        raise InputError(f"{option} takes a number such as 1.5 or 20, not {text!r}.") from None


def _listed(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", _unbracketed(text))


def _unbracketed(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("[]", "()") else text
