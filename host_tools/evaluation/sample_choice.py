"""Chooses the samples that calibrate and those that are probed, so that no class is left out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from host_tools.evaluation.probing.extents import Extent
from host_tools.evaluation.probing.probes import Run, valid_answer
from host_tools.evaluation.probing.stress import calibration_copies
from sdk.accuracy.check import Criteria
from sdk.accuracy.detection.drops import confident_classes
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Tensors

# Each class calibrates with this many samples, but keeps half of its own for the accuracy check.
_FOR_EACH_CLASS = 4
# Without a limit, a model of a thousand classes would leave no sample for the accuracy check.
_MAX_ADDED, _MAX_ADDED_SHARE = 128, 1 / 8
# As many stressed copies are made as hold this many values, within these bounds on their count.
_VALUES_IN_COPIES, _COPIES = 2**20, (60, 160)


def samples_by_class(criteria: Criteria, expected: Sequence[Tensors]) -> list[list[int]]:
    """Return, for each class that the original predicts, its samples in a shuffled order."""
    readings = [each.classes_of(expected) for each in criteria.decisions]
    if head := criteria.head:
        readings.append(confident_classes(head, answer) for answer in expected)
    members: dict[tuple[int, float], list[int]] = defaultdict(list)
    for reading, classes in enumerate(readings):
        for index, held in enumerate(classes):
            for number in held.tolist():
                members[reading, number].append(index)
    place = np.random.RandomState(1).permutation(len(expected))
    return [sorted(indices, key=place.__getitem__) for indices in members.values()]


def with_every_class(
    chosen: Sequence[int], classes: Sequence[Sequence[int]], count: int
) -> set[int]:
    """Extend `chosen`, out of `count` samples, with more of each class that it has too few of."""
    result = set(chosen)
    most = len(result) + min(_MAX_ADDED, int(count * _MAX_ADDED_SHARE))
    for wanted in range(1, _FOR_EACH_CLASS + 1):
        for members in sorted(classes, key=len, reverse=True):
            held = len(result.intersection(members))
            if held < min(wanted, (len(members) + 1) // 2) and len(result) < most:
                result.add(next(index for index in members if index not in result))
    return result


def across_classes(indices: Sequence[int], classes: Sequence[Sequence[int]]) -> list[int]:
    """Shuffle `indices`, but give every fourth place to each class in turn.

    Rare classes are often near ties, so with more places they would dominate the result.
    """
    among = set(indices)
    members = ([index for index in each if index in among] for each in classes[: 4 * _MAX_ADDED])
    turns = chain.from_iterable(zip_longest(*members))
    shuffled = iter(np.random.RandomState(1).permutation(indices).tolist())
    order = chain.from_iterable(zip_longest(*[shuffled] * 3, (x for x in turns if x is not None)))
    return [index for index in dict.fromkeys(order) if index is not None]


def add_stressed_copies(
    original: Run,
    *,
    samples: TensorFile,
    usual: TensorFile,
    extents: Sequence[Extent],
    folder: Path,
) -> TensorFile:
    """Write the samples, then the stressed copies that the original takes. Runs in the worker."""
    values = sum(array.size for array in samples[0].values())
    count = int(np.clip(_VALUES_IN_COPIES // max(values, 1), *_COPIES))
    count = min(count, max(2 * len(samples), 10))
    picked = (np.arange(count) * len(samples) // count).tolist()

    def copies() -> Iterator[Tensors]:
        made = calibration_copies(samples.select(picked), extents)
        for feeds, answer in zip(made, usual.select(picked), strict=False):
            if valid_answer(original, feeds, answer) is not None:
                yield feeds

    return TensorFile.write(folder / "calibration", chain(samples, copies()))
