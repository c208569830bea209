"""Keeps the inputs that `--set` pins out of the samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from host_tools.base.pinned_values import Values, as_array, read_pinned
from sdk.app.inputs import holds_value
from sdk.errors import InputError
from sdk.interface import Interface, PinnedInput, Tensors


def apart_from_pinned(interface: Interface, values: Values) -> tuple[Interface, Tensors]:
    """Return what the samples must fill, and the constants for a model that still takes them."""
    pinned = read_pinned(values, (*interface.inputs, *(each.spec for each in interface.pinned)))
    for old in interface.pinned:
        if old.name in values and old not in pinned:
            raise InputError(f"The model was built with --set {old}. Leave --set out.")
    fed = [each for each in pinned if each not in interface.pinned]
    inputs = tuple(spec for spec in interface.inputs if spec.name not in values)
    rest = replace(interface, inputs=inputs, pinned=(*interface.pinned, *fed))
    return rest, {each.name: as_array(each) for each in fed}


def without_pinned(
    arrays: Mapping[str, Any], pinned: Sequence[PinnedInput], origin: str
) -> dict[str, Any]:
    """Refuse samples that were recorded with another value, for all rows or for any one."""
    rest = dict(arrays)
    for each in (each for each in pinned if each.name in rest):
        given = rest.pop(each.name)
        has_rows = isinstance(given, list | tuple) or np.ndim(given) > 0
        if not (
            holds_value(given, each) or (has_rows and all(holds_value(x, each) for x in given))
        ):
            raise InputError(
                f"{origin} has another value for {each.name!r} than --set {each}. "
                "Give samples that were made with that value, or correct --set."
            )
    return rest
