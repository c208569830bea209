"""Checks that the sizes which a model gives one name are equal in a call."""

from __future__ import annotations

from typing import Sequence, Tuple

from sdk.errors import InputError
from sdk.interface import Tensors, TensorSpec

# An input's name, and one of its axes.
Axis = Tuple[str, int]


def free_sizes(inputs: Sequence[TensorSpec]) -> dict[str, list[Axis]]:
    """Return the axes of each free size besides the batch. An unnamed size has only one."""
    sizes: dict[str, list[Axis]] = {}
    for spec in inputs:
        for axis, size in enumerate(spec.shape or ()):
            if axis and isinstance(size, str):
                name = f"{spec.name}[{axis}]" if size == "?" else size
                sizes.setdefault(name, []).append((spec.name, axis))
    return sizes


def require_one_size(name: str, axes: Sequence[Axis], feeds: Tensors) -> None:
    """ncnn never compares two tensors' sizes. It would read or write past the end of one."""
    if len({feeds[tensor].shape[axis] for tensor, axis in axes}) > 1:
        sizes = (f"{feeds[each].shape[axis]} on axis {axis} of '{each}'" for each, axis in axes)
        raise InputError(
            f"The size '{name}' is {' and '.join(sizes)}. Resize the inputs so that they agree."
        )
