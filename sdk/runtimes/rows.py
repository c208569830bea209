"""Serves a batch one row at a time, for a file that was converted with a batch of one."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from sdk.errors import InputError
from sdk.interface import Array, Tensors, TensorSpec


def batched_inputs(inputs: Sequence[TensorSpec]) -> list[str]:
    """Return the names of the inputs whose first dimension may vary."""
    return [spec.name for spec in inputs if spec.shape and isinstance(spec.shape[0], str)]


def run_by_rows(
    run_row: Callable[[Tensors], Tensors], batched: Sequence[str], feeds: Tensors
) -> Tensors:
    """Call `run_row` for each row of the `batched` inputs, and join its answers."""
    counts = {len(feeds[name]) for name in batched}
    if counts <= {1}:
        return run_row(feeds)
    if len(counts) > 1:
        sizes = ", ".join(f"'{name}' has {len(feeds[name])}" for name in batched)
        raise InputError(f"The inputs must have the same number of rows: {sizes}.")
    count = counts.pop()
    if count == 0:
        blank = {name: _blank_row(feeds[name]) for name in batched}
        return {name: row[:0] for name, row in run_row({**feeds, **blank}).items()}
    rows = [
        run_row({**feeds, **{name: feeds[name][i : i + 1] for name in batched}})
        for i in range(count)
    ]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _blank_row(like: Array) -> Array:
    return np.full((1, *like.shape[1:]), "" if like.dtype == object else 0, like.dtype)
