"""Chooses the range of input shapes that an engine is built for.

An engine holds memory for the largest shape, and a model may not accept shapes that it was never
shown. So there are several profiles, roomiest first, and the first that builds is taken.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Dict, Mapping, NamedTuple, Sequence, Tuple

from sdk.errors import InputError
from sdk.interface import format_shape

Shape = Tuple[int, ...]
Examples = Mapping[str, Sequence[Shape]]

BATCH_ROOM = 8
SEQUENCE_ROOM = 256
# Large inputs get less room for a batch: a Jetson's GPU shares its memory with everything else.
MAX_BATCH_ELEMENTS = 16_000_000


class ShapeRange(NamedTuple):
    least: Shape
    usual: Shape
    most: Shape

    def check(self, name: str, shape: Shape) -> None:
        if len(shape) == len(self.least) and all(
            low <= size <= high for low, size, high in zip(self.least, shape, self.most)
        ):
            return
        raise InputError(
            f"Input {name!r} has shape {format_shape(shape)}, and the TensorRT engine was built "
            f"for {self}. Split the batch, or build again with samples or a --shape of that size."
        )

    def __str__(self) -> str:
        sizes = zip(self.least, self.most)
        return format_shape(
            tuple(low if low == high else f"{low} to {high}" for low, high in sizes)
        )


Profile = Dict[str, ShapeRange]


def plan_profiles(inputs: Mapping[str, Shape], examples: Examples) -> list[Profile]:
    """Profiles for the inputs that vary, where a size of -1 in `inputs` is one that may."""
    varying = {name: shape for name, shape in inputs.items() if -1 in shape}
    seen = {name: _seen(name, shape, examples.get(name, ())) for name, shape in varying.items()}
    wide = {name: _widen(span, varying[name]) for name, span in seen.items()}
    profiles = [_with_batch(wide, varying), _with_batch(seen, varying), seen]
    return [profile for index, profile in enumerate(profiles) if profile not in profiles[:index]]


def describe(profile: Profile) -> str:
    return ", ".join(f"{name} {span}" for name, span in profile.items())


def _seen(name: str, declared: Shape, examples: Sequence[Shape]) -> ShapeRange:
    shown = format_shape(tuple("?" if size < 0 else size for size in declared))
    if not examples and -1 in declared[1:]:
        raise InputError(
            f"TensorRT must know the sizes of input {name!r} {shown} in advance. "
            "Give samples, or a --shape for it."
        )
    shapes = [tuple(shape) for shape in examples] or [(1, *declared[1:])]
    for shape in shapes:
        if len(shape) != len(declared) or any(d not in (-1, s) for d, s in zip(declared, shape)):
            raise InputError(f"Input {name!r} takes {shown}, not {format_shape(shape)}.")
    usual = Counter(shapes).most_common(1)[0][0]
    return ShapeRange(tuple(map(min, zip(*shapes))), usual, tuple(map(max, zip(*shapes))))


def _widen(span: ShapeRange, declared: Shape) -> ShapeRange:
    least, most = list(span.least), list(span.most)
    for axis in range(1, len(declared)):
        if declared[axis] >= 0:
            continue
        if len(declared) == 2:  # Tokens or audio. Position tables end at a power of two.
            least[axis] = min(least[axis], 1)
            most[axis] = max(SEQUENCE_ROOM, 1 << (most[axis] - 1).bit_length())
        else:
            least[axis] = (least[axis] + 1) // 2
            most[axis] *= 2
    return ShapeRange(tuple(least), span.usual, tuple(most))


def _with_batch(profile: Profile, declared: Mapping[str, Shape]) -> Profile:
    # One size for all inputs, since they usually share the batch.
    elements = sum(math.prod(span.most[1:]) for span in profile.values())
    room = min(BATCH_ROOM, MAX_BATCH_ELEMENTS // max(elements, 1))
    return {
        name: ShapeRange((min(least[0], 1), *least[1:]), usual, (max(most[0], room), *most[1:]))
        if declared[name][0] < 0
        else ShapeRange(least, usual, most)
        for name, (least, usual, most) in profile.items()
    }
