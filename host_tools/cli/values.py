"""Parses the values of options: shapes, pairs, sizes and lists of numbers."""

import math
import re
from collections.abc import Iterable

from sdk.errors import InputError

_SIZE = re.compile(r"(\d{1,15}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    """INPUT=1x3x224x224, INPUT=1,3,224,224 or INPUT=[1, 3, 224, 224]; INPUT=[] is a scalar."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        name, _, sizes = (part.strip() for part in text.rpartition("="))
        parts = re.split(r"\s*[xX\u00d7,]\s*|\s+", _unbracketed(sizes).removesuffix(","))
        parts = [] if sizes in ("[]", "()") else parts
        if not name or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
            raise InputError(
                f"--shape takes an input's name and sizes of 1 or more, not {text!r}. "
                "Write it like: --shape image=1x3x224x224"
            )
        if name in shapes:
            raise InputError(f"--shape names {name!r} twice. Give it once.")
        shapes[name] = tuple(map(int, parts))
    return shapes


def parse_pairs(
    texts: Iterable[str] | None, option: str, *, at_last: bool = False
) -> dict[str, str]:
    """KEY=VALUE, split at the first '=', or at the last where the key may hold one."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.rpartition("=") if at_last else text.partition("=")
        if not (key and equals):
            raise InputError(f"{option} takes two parts joined by '=', such as a=b, not {text!r}.")
        if key in pairs:
            raise InputError(f"{option} names {key!r} twice. Give it once.")
        pairs[key] = value
    return pairs


def parse_size(text: str, option: str = "The size") -> int:
    """Bytes, from 500MB, 0.5GiB or a plain number. MB is 1000 kB, and MiB is 1024 KiB."""
    size = 0
    if match := _SIZE.fullmatch(text.strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = round(float(number) * (1024 if binary else 1000) ** power)
    if size < 1:
        raise InputError(f"{option} must be like 500MB or 0.5GiB, and above zero, not {text!r}.")
    return size


def parse_floats(text: str, option: str = "The option") -> tuple[float, ...]:
    """Finite numbers with commas between them, such as 0.485,0.456,0.406."""
    try:
        numbers = tuple(float(part) for part in re.split(r"\s*,\s*|\s+", _unbracketed(text)))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes numbers such as 0.485,0.456,0.406, not {text!r}.")
    return numbers


def parse_amount(text: str, option: str, unit: str) -> float:
    """A number, with or without its unit."""
    try:
        return float(text.strip().lower().removesuffix(unit.lower()))
    except ValueError:
        raise InputError(f"{option} takes a number such as 1.5 or 20, not {text!r}.") from None


def _unbracketed(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("[]", "()") else text
