"""Joins samples into batches, for a model whose batch size is fixed above 1."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from host_tools.samples.row import SampleRow
from sdk.errors import InputError
from sdk.interface import Tensors, TensorSpec


class Batcher:
    """Batches rows. `labels` and `notes` are complete once `batches` has been exhausted."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        # For each batch, the label of its only row or a list of its rows' labels.
        self.labels: list[Any] = []
        self.notes: list[str] = []

    def batches(self, rows: Iterable[SampleRow]) -> Iterator[Tensors]:
        waiting: list[SampleRow] = []
        for row in rows:
            waiting.append(row)
            size = _rows_in_a_batch(waiting[0].arrays, self._inputs)
            if len(waiting) == size:
                self.labels.append(row.label if size == 1 else [each.label for each in waiting])
                yield _join([each.arrays for each in waiting], self._inputs, row.origin)
                waiting = []
        if waiting and not self.labels:
            raise InputError(f"The model takes batches of {size}. Give at least that many samples.")
        if waiting:
            self.notes.append(
                f"the last {len(waiting)} samples do not fill a batch, and are not used"
            )


def _rows_in_a_batch(feed: Tensors, inputs: Sequence[TensorSpec]) -> int:
    """Return the model's fixed batch size if `feed` is only one row of a batch, or else 1."""
    fixed = {spec.name: spec.shape[0] for spec in inputs if spec.shape}
    short = [n for name, n in fixed.items() if isinstance(n, int) and n != len(feed[name])]
    return max(short, default=1)


def _join(feeds: list[Tensors], inputs: Sequence[TensorSpec], origin: str) -> Tensors:
    if len(feeds) == 1:
        return feeds[0]
    joined = dict(feeds[0])
    for spec in inputs:
        parts = [feed[spec.name] for feed in feeds]
        if spec.shape and spec.shape[0] != len(parts[0]):
            if len({part.shape for part in parts}) > 1:
                raise InputError(f"{origin} has samples of several sizes for one batch of {spec}.")
            joined[spec.name] = np.concatenate(parts)
    return joined
