"""Chooses which values of the original's answers a bundle carries for the replay."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from statistics import mode

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.golden.statistics import as_numbers, pick_rows
from sdk.accuracy.noise import find_groups, find_masks
from sdk.accuracy.replay import hash_stream
from sdk.accuracy.replay.golden import FLOOR_DB
from sdk.accuracy.replay.verdict import Answers, Outline, OutputPart, snr_db
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Array, Tensors

_MAX_STUDIED, _MAX_VALUES = 32, 2**16
# In a row of up to this many channels, each may be a quantity of its own, as in a regression.
_FEW_CHANNELS = 16
# The jitter is a few of a float's last bits, or half an 8-bit step as a share of the range.
_JITTER, _QUANTIZED_JITTER = 2.0**-22, 0.5 / 255
# In dB: how much worse than jitter a runtime may be, and the least that any model must reach.
_ROUNDING_DB, _QUANTIZED_ROUNDING_DB = (20.0, FLOOR_DB["fp32"]), (6.0, 6.0)
# Sums in another order differ in their last bits, even where they do not depend on the input.
_LAST_BITS = 2.0**-21


def subsample(expected: TensorFile, usual: TensorFile, budget: int) -> Answers:
    """Pick about `budget` bytes of the `expected` answers. `usual` answers the real samples."""
    usual = usual[:: -(-len(usual) // _MAX_STUDIED)]
    shapes: dict[str, list[tuple[int, ...]]] = {name: [] for name in expected[0]}
    finite = {name for name, values in expected[0].items() if values.dtype.kind == "f"}
    for answer in expected:
        finite = {name for name in finite if np.isfinite(answer[name]).all()}
        for name, output in answer.items():
            shapes[name].append(output.shape)
    found = {part.where: (part, skips) for part, skips in _find_parts(expected, shapes)}
    first = expected[0]
    widths = sum(first[part.output].itemsize for part, _ in found.values())
    kept = max(1, budget // max(widths * len(expected), 1))
    parts, values = [], []
    for whole, skips_masks in found.values():
        part = replace(whole, kept=kept)
        ours, theirs = (partial(_outputs, each, part, skips_masks) for each in (expected, usual))
        values.append([part.pick(number, each).copy() for number, each in enumerate(ours())])
        # Noise may hardly move an output that real inputs do, such as a detector's scores.
        shape = mode(shapes[part.output])
        energies = [_energies(part, each(), shape) for each in (ours, theirs)]
        parts.append(_with_variation(part, first[part.output], *np.max(energies, axis=0)))
    outline = Outline(
        parts=tuple(parts),
        shapes={name: tuple(each) for name, each in shapes.items()},
        finite=tuple(sorted(finite)),
    )
    return Answers(outline, values)


def jittered(feeds: Tensors, is_quantized: bool) -> Tensors:
    """Change the last bits of the inputs, so that every later rounding falls differently."""

    def jitter(values: Array) -> Array:
        noise = hash_stream.noise("jitter", values.shape)
        if is_quantized and values.size and values.dtype.name in ("float32", "int8", "uint8"):
            low, high = float(values.min()), float(values.max())
            moved = (values + noise * (high - low) * _QUANTIZED_JITTER).clip(low, high)
            return np.asarray(moved if values.dtype.kind == "f" else np.rint(moved), values.dtype)
        if values.dtype.name not in ("float32", "float64"):
            return values
        # Whole numbers may be indices or flags, and no runtime rounds them.
        moved = np.where(values == np.rint(values), values, values * (1 + _JITTER * noise))
        return np.asarray(moved, values.dtype)

    return {name: jitter(values) for name, values in feeds.items()}


def allow_for_rounding(
    answers: Answers, to_jittered: Sequence[Tensors], is_quantized: bool
) -> Answers:
    """Lower the required signal to noise for a model that magnifies jitter, and so rounding."""
    margin, least = _QUANTIZED_ROUNDING_DB if is_quantized else _ROUNDING_DB
    reached = (snr_db(answers.errors(to_jittered)) - margin).clip(least).round(1)
    parts = (
        replace(part, rounding_db=min(part.rounding_db, db))
        for part, db in zip(answers.outline.parts, reached.tolist(), strict=True)
    )
    return answers._replace(outline=replace(answers.outline, parts=tuple(parts)))


def _find_parts(
    expected: Sequence[Tensors], shapes: dict[str, list[tuple[int, ...]]]
) -> Iterator[tuple[OutputPart, bool]]:
    """Yield each part of the outputs, and whether it leaves out masked scores."""
    groups = find_groups(expected)
    for name, sizes in shapes.items():
        is_row = all(len(s) in (1, 2) and 1 < s[-1] == sizes[0][-1] <= _FEW_CHANNELS for s in sizes)
        if is_row and all(sizes[0]) and expected[0][name].dtype.kind == "f":
            rows = np.concatenate([np.atleast_2d(answer[name]) for answer in expected])
            if np.isfinite(rows).all() and not 0 <= rows.min() <= rows.max() <= 1:
                # Channels of one size may still vary by very different amounts.
                shape = (1, -1)[-len(sizes[0]) :]
                groups += find_groups({name: row.reshape(shape)} for row in rows - rows.mean(0))
    for group in groups:
        part = OutputPart(group.output, str(group), kept=0, variation=1)
        if group.channels is not None and group.axis is not None:
            part = replace(part, axis=group.axis - 1, channels=tuple(group.channels.tolist()))
        yield part, group.skips_masks


def _outputs(answers: TensorFile, part: OutputPart, skips_masks: bool) -> Iterator[Array]:
    for answer in answers:
        values = answer[part.output]
        yield np.where(find_masks(values[None])[0], np.nan, values) if skips_masks else values


def _energies(
    part: OutputPart, outputs: Iterable[Array], shape: tuple[int, ...]
) -> tuple[float, float]:
    """Return the mean variance of a value across inputs, and the mean square of the values."""
    # Outputs of two shapes have no value in the same place.
    alike = (each for each in outputs if each.shape == shape and each.dtype.kind not in "OU")
    rows = [as_numbers(pick_rows(part.of(each).ravel(), _MAX_VALUES)) for each in alike]
    known = np.ma.masked_invalid(np.array(rows, ndmin=2))
    if not known.count():
        return 0, 0
    return known.var(axis=0).mean(), np.square(known).mean()


def _with_variation(part: OutputPart, like: Array, variation: float, power: float) -> OutputPart:
    # A constant output varies only by rounding, so errors are measured against its size.
    variation = float(f"{variation if variation > 1e-12 * power else power or 1:.2g}")
    rounding_db = FLOOR_DB["fp32"]  # A decision may flip where it is a tie.
    if like.dtype.kind == "f":
        rounding_db = -20 * math.log10(_LAST_BITS) - 10 * math.log10(max(power / variation, 1))
    return replace(part, variation=variation, rounding_db=round(rounding_db, 1))
