"""Takes the pinned inputs out of the samples."""

from collections.abc import Mapping, Sequence
from typing import Any

from sdk.app.inputs import holds_value
from sdk.errors import InputError
from sdk.interface import PinnedInput


def without_pinned(
    arrays: Mapping[str, Any], pinned: Sequence[PinnedInput], origin: str
) -> dict[str, Any]:
    """Refuse samples that were recorded with another value, for all rows or for any one."""
    rest = dict(arrays)
    for each in (each for each in pinned if each.name in rest):
        given = rest.pop(each.name)
        has_rows = isinstance(given, list | tuple) or getattr(given, "ndim", 0)
        if not (
            holds_value(given, each) or (has_rows and all(holds_value(x, each) for x in given))
        ):
            raise InputError(
                f"{origin} has another value for {each.name!r} than --set {each}. "
                "Give samples that were made with that value, or correct --set."
            )
    return rest
