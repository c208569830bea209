"""Reads the values of `--set`, each as the type and shape of its input."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.interface import Array, PinnedInput, TensorSpec, format_shape, shape_fits
from sdk.limits import MAX_PINNED_VALUES

# By input name: text as the flag takes it, a number, or a list or array of them.
Values = Mapping[str, Any]

_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def read_pinned(values: Values, inputs: Sequence[TensorSpec]) -> tuple[PinnedInput, ...]:
    """Return the values in the order of the `inputs`, or raise if one fits none."""
    names = [spec.name for spec in inputs]
    for name in values:
        if name not in names:
            raise InputError(
                f"--set names {name!r}, and the model has no such input. "
                + suggest(str(name), names)
            )
    return tuple(_pinned(values[spec.name], spec) for spec in inputs if spec.name in values)


def as_array(pinned: PinnedInput) -> Array:
    dtype = object if pinned.dtype == "str" else pinned.dtype
    return np.array(pinned.values, dtype).reshape(pinned.shape)


def _pinned(given: Any, spec: TensorSpec) -> PinnedInput:
    if isinstance(given, str) and spec.dtype != "str":
        given = re.split(r"\s*,\s*|\s+", re.sub(r"[][()]", " ", given).strip().removesuffix(","))
    items = np.array(given, object)
    shape = _shape(items, spec)
    if math.prod(shape) > MAX_PINNED_VALUES:
        raise InputError(
            f"--set cannot pin {spec}, which has over {MAX_PINNED_VALUES} values. Leave it out."
        )
    values = tuple(_typed(item, spec) for item in items.ravel().tolist())
    return PinnedInput(spec.name, spec.dtype, shape, values * (math.prod(shape) // len(values)))


def _shape(items: Array, spec: TensorSpec) -> tuple[int, ...]:
    """Fit the values to the input. One value fills it, and a free axis takes what is left."""
    wanted, count = spec.shape, items.size
    if wanted is None and count:
        return () if count == 1 else items.shape
    if count and shape_fits(items.shape, wanted):
        return items.shape
    shape = [size if isinstance(size, int) else 1 for size in wanted or ()]
    free = [axis for axis, size in enumerate(wanted or ()) if isinstance(size, str)]
    least = math.prod(shape)
    if free and count > least > 0:
        shape[free[-1]] = count // least
    if least and (count == 1 or (items.ndim == 1 and count == math.prod(shape))):
        return tuple(shape)
    raise InputError(
        f"--set gives {spec.name!r} {count} values, and it has the shape {format_shape(wanted)}. "
        + ("Give one value." if least == 1 and not free else "Give as many, such as 1,2, or one.")
    )


def _typed(item: object, spec: TensorSpec) -> bool | int | float | str:
    text = str(item).lower()
    value: bool | int | float | str | None
    if spec.dtype == "str":
        value, wanted = item if isinstance(item, str) else None, "text"
    elif spec.dtype == "bool":
        value, wanted = _TRUTH.get(text), "true or false"
    elif spec.dtype.startswith("float"):
        value, wanted = _float(text, spec.dtype), "a finite number"
    elif spec.dtype.startswith(("int", "uint")):
        value, wanted = _integer(text, spec.dtype), "a whole number that it can hold"
    else:
        raise InputError(f"--set cannot pin {spec}, only numbers, booleans and text.")
    if value is None:
        raise InputError(
            f"--set has {item!r} for the input {spec.name!r}, which is {spec.dtype}. Give {wanted}."
        )
    return value


def _float(text: str, dtype: str) -> float | None:
    try:
        with np.errstate(over="ignore"):
            value = float(np.array(float(text), dtype))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _integer(text: str, dtype: str) -> int | None:
    limits = np.iinfo(dtype)
    try:
        number = Decimal(text)  # A float would round a large one.
        is_whole = limits.min <= number <= limits.max and number == int(number)
    except InvalidOperation:
        return None
    return int(number) if is_whole else None
