"""Picks the few samples that a bundle carries for the device's own check."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from host_tools.builder.judge import Judge
from host_tools.builder.shelf import shelve
from sdk.accuracy.golden import worst_snr, write_tensors
from sdk.accuracy.tensor_file import TensorFile
from sdk.bundle.blob import Blob
from sdk.bundle.golden import Golden
from sdk.bundle.manifest import Variant
from sdk.errors import InputError
from sdk.interface import Interface, Tensors, TensorSpec
from sdk.limits import KIB, MAX_GOLDEN_BYTES
from sdk.runtimes.base import Launch
from sdk.text import format_limit, format_size

_MOST_SAMPLES = 8
# They cross a poor link. Only the smallest and the largest sample may go beyond this.
_BUDGET_BYTES = 256 * KIB


class GoldenSet:
    """The golden inputs of one build, and the original's answers to them."""

    def __init__(
        self,
        judge: Judge,
        interface: Interface,
        judged: tuple[TensorSpec, ...],
        kind: str,
        folder: Path,
    ) -> None:
        self._judge, self._judged = judge, judged
        self._feeds = judge.samples.feeds.select(pick_golden(judge.samples.feeds, judge.expected))
        self._expected = judge.answers(judge.reference, self._feeds)

    def measured(self, variant: Variant, launches: Sequence[Launch]) -> Variant:
        """With its error on each runtime, its own first. Raises `Mismatch` or `EdgeError`."""
        snr_db, _ = worst_snr(self._expected, self._judge.answers(launches[0], self._feeds))
        return msgspec.structs.replace(variant, golden_snr_db=snr_db)

    def shelve(self, shelf: Path) -> Golden:
        files = (_shelve_tensors(tensors, shelf) for tensors in (self._feeds, self._expected))
        return Golden(next(files), next(files), self._judged)


def _shelve_tensors(tensors: TensorFile, shelf: Path) -> Blob:
    write_tensors(shelf / "tensors", tensors)
    return shelve(shelf / "tensors", shelf)


def pick_golden(feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> list[int]:
    """Indices of the samples. They depend on sizes alone, so a fine-tune gets the same ones."""
    sizes = [_size(feed) for feed in feeds]
    chosen = {sizes.index(min(sizes)), sizes.index(max(sizes))}

    def cost(indices: set[int]) -> int:
        return sum(sizes[index] + _size(expected[index]) for index in indices)

    if cost(chosen) > MAX_GOLDEN_BYTES:
        raise InputError(
            f"The smallest and largest sample take {format_size(cost(chosen))} with their answers, "
            f"and a bundle holds {format_limit(MAX_GOLDEN_BYTES)} of them. Give smaller samples."
        )
    for step in range(1, _MOST_SAMPLES):
        more = chosen | {step * len(feeds) // _MOST_SAMPLES}
        if len(more) <= _MOST_SAMPLES and cost(more) <= _BUDGET_BYTES:
            chosen = more
    return sorted(chosen, key=lambda index: (sizes[index], index))


def _size(tensors: Tensors) -> int:
    return sum(values.nbytes for values in tensors.values())
