"""The accuracy check on batches. Dynamic int8 has one scale for a batch, so its rows meet."""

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

_MOST_SAMPLES, _MOST_VALUES = 64, 2**20
_SAMPLES_FOR_A_GLANCE = 4


class Batches(Struct, frozen=True):
    # The rows in the largest batch that passed. 0 where the model takes none, or on a failure.
    rows: int = 0
    failure: Accuracy | None = None


def check_batches(original: Run, variant: Run, *, trial: ProbeSamples, folder: Path) -> Batches:
    names = [each.input for each in trial.extents if each.batched]
    if not names or len(trial.feeds) < 2:
        return Batches()
    values = trial.input_values
    size = min(len(trial.feeds), int(np.clip(_MOST_VALUES // max(values, 1), 2, _MOST_SAMPLES)))
    starts = range(0, len(trial.feeds) - size + 1, size)
    groups = [trial.feeds[start : start + size] for start in starts]
    rows = sum(len(feeds[names[0]]) for feeds in groups[0])

    def answers(run: Run, name: str) -> TensorFile:
        padded = (_padded(group, names) for group in groups)
        split = (_split(run(_joined(group, names)), len(group)) for group in padded)
        return TensorFile.write(folder / name, chain.from_iterable(split))

    try:
        if _rows_never_meet(variant, _padded(groups[0][:_SAMPLES_FOR_A_GLANCE], names), names):
            return Batches(rows)
        accuracy = judge(answers(original, "expected"), answers(variant, "actual"), trial.criteria)
    except REFUSALS:  # An error is no wrong answer, and the guard will keep batches away.
        return Batches()
    if accuracy.verdict != Verdict.INACCURATE:
        return Batches(rows)
    return Batches(0, replace(accuracy, reason=f"in batches of {rows}, {accuracy.reason}"))


def _rows_never_meet(variant: Run, group: Sequence[Tensors], names: Sequence[str]) -> bool:
    # Rows that all span the same range would each get the scale that they have alone.
    floats = [name for name in names if group[0][name].dtype.kind == "f"]
    group = [group[0] | {name: group[0][name] / 3 for name in floats}, *group[1:]]
    together = list(_split(variant(_joined(group, names)), len(group)))
    alone = [variant(feeds) for feeds in group]
    return judge(alone, together, Criteria(synthetic=True)).snr_db >= 2 * ROUNDING_SNR


def _padded(group: Sequence[Tensors], names: Sequence[str]) -> list[Tensors]:
    """With zeros after the shorter ones, as apps pad texts and lines."""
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
    """One answer for each sample, or else the whole."""
    if not all(values.ndim and len(values) % count == 0 for values in answer.values()):
        return iter([answer])
    parts = [np.split(values, count) for values in answer.values()]
    return (dict(zip(answer, each, strict=True)) for each in zip(*parts, strict=True))
