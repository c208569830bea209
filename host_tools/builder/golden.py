"""Picks the few samples that a bundle carries for the device's own check."""

from collections.abc import Sequence

from sdk.errors import InputError
from sdk.interface import Tensors
from sdk.limits import KIB, MAX_GOLDEN_BYTES
from sdk.text import format_limit, format_size

_MOST_SAMPLES = 8
# They cross a poor link. Only the smallest and the largest sample may go beyond this.
_BUDGET_BYTES = 256 * KIB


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
