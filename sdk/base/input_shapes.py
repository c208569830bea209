"""Matches the shapes that a user gives with a model's inputs."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

from sdk.base.text import suggest
from sdk.errors import InputError

# The key of a shape that names no input. No tensor has this name.
ONLY_INPUT = ""


def shapes_by_input(
    shapes: Mapping[str, Sequence[int]], inputs: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """Return `shapes` keyed by input name, or raise if one names none of the `inputs`."""
    if ONLY_INPUT in shapes:
        sizes = "x".join(map(str, shapes[ONLY_INPUT]))
        if len(inputs) != 1:
            raise InputError(
                f"--shape {sizes} names no input, and the model has {len(inputs)}: "
                f"{', '.join(inputs) or 'none'}. Write it like: --shape INPUT={sizes}"
            )
        if len(shapes) > 1:
            raise InputError("The model has one input. Give --shape once.")
        shapes = dict.fromkeys(inputs, shapes[ONLY_INPUT])
    for name in shapes:
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}. {suggest(name, inputs)}")
    return {name: tuple(shape) for name, shape in shapes.items()}
