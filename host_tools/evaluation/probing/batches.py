"""Checks accuracy on batches. Dynamic int8 has one scale per batch, so rows affect each other."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from host_tools.evaluation.probing.probes import REFUSALS, ProbeSamples, Run
from sdk.accuracy.check import ROUNDING_SNR, Criteria, judge
from sdk.bundle.manifest import Accuracy, Verdict
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Tensors

_MAX_SAMPLES, _MAX_VALUES = 64, 2**20
_QUICK_CHECK_SAMPLES = 4


class BatchResult(Struct, frozen=True):
    # The number of rows in the largest batch that passed. It is 0 if no batch ran or passed.
    rows: int = 0
    failure: Accuracy | None = None


def check_batches(
    original: Run, variant: Run, *, samples: ProbeSamples, folder: Path
) -> BatchResult:
    names = [each.input for each in samples.extents if each.batched]
    if not names or len(samples.feeds) < 2:
        return BatchResult()
    values = samples.input_values
    size = min(len(samples.feeds), int(np.clip(_MAX_VALUES // max(values, 1), 2, _MAX_SAMPLES)))
    starts = range(0, len(samples.feeds) - size + 1, size)
    groups = [samples.feeds[start : start + size] for start in starts]
    rows = sum(len(feeds[names[0]]) for feeds in groups[0])

    def answers(run: Run, name: str) -> TensorFile:
        padded = (_padded(group, names) for group in groups)
        split = (_split(run(_joined(group, names)), len(group)) for group in padded)
        return TensorFile.write(folder / name, chain.from_iterable(split))

    try:
        if _rows_are_independent(variant, _padded(groups[0][:_QUICK_CHECK_SAMPLES], names), names):
            return BatchResult(rows)
        accuracy = judge(
            answers(original, "expected"), answers(variant, "actual"), samples.criteria
        )
    # An error is not a wrong answer, and the guard will send batches to the fallback.
    except REFUSALS:
        return BatchResult()
    if accuracy.verdict != Verdict.INACCURATE:
        return BatchResult(rows)
    return BatchResult(0, replace(accuracy, reason=f"in batches of {rows}, {accuracy.reason}"))


def _rows_are_independent(variant: Run, group: Sequence[Tensors], names: Sequence[str]) -> bool:
    # Scale one row down, since rows of equal range would get the same scale alone and together.
    floats = [name for name in names if group[0][name].dtype.kind == "f"]
    group = [group[0] | {name: group[0][name] / 3 for name in floats}, *group[1:]]
    together = list(_split(variant(_joined(group, names)), len(group)))
    alone = [variant(feeds) for feeds in group]
    return judge(alone, together, Criteria(synthetic=True)).snr_db >= 2 * ROUNDING_SNR


def _padded(group: Sequence[Tensors], names: Sequence[str]) -> list[Tensors]:
    """Pad the shorter samples with zeros, as apps pad texts and lines."""
    padded = list(group)
    for name in names:
        most = np.max([feeds[name].shape for feeds in padded], axis=0)
        for feeds in padded:
            gaps = [(0, 0), *((0, gap) for gap in (most - feeds[name].shape)[1:])]
            feeds[name] = np.pad(feeds[name], gaps)
    return padded


def _joined(group: Sequence[Tensors], names: Sequence[str]) -> Tensors:
    return group[0] | {name: np.concatenate([feeds[name] for feeds in group]) for name in names}


def _split(answer: Tensors, count: int) -> Iterator[Tensors]:
    """Split a batch's answer into one for each sample, or yield it whole if it does not divide."""
    if not all(values.ndim and len(values) % count == 0 for values in answer.values()):
        return iter([answer])
    parts = [np.split(values, count) for values in answer.values()]
    return (dict(zip(answer, each, strict=True)) for each in zip(*parts, strict=True))
