"""Decides the replay, by comparing a candidate's error with the error that the host measured.

Two right int8 runtimes differ as much as either does from the original, so their errors are
compared, and never their answers.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Dict, Iterable, NamedTuple, Optional, Sequence, Tuple

import msgspec
import numpy as np
from msgspec import Struct

from sdk.accuracy.noise import EXACT_DB, Mismatch, measure_noise
from sdk.accuracy.replay import hash_stream
from sdk.accuracy.replay.golden import FLOOR_DB, GoldenVerdict, read_tensors, write_tensors
from sdk.base.formats import decode_versioned
from sdk.bundle.manifest import Variant
from sdk.errors import BundleError
from sdk.interface import Array, Tensors

ANSWERS_FORMAT = 1
# A device may have twice the energy of the host's error.
MARGIN_DB = 3.0
# No candidate needs more than this, however exact the host was. TF32 stays under 75 dB.
CEILING_DB = {"fp32": 80.0, "fp16": 60.0, "bf16": 40.0, "int8": 45.0}
# Eight bits never give this much, unless the original has the very same eight bits.
_SAME_INTEGERS_DB = 60.0


class OutputPart(Struct, frozen=True, omit_defaults=True):
    """An output, or a group of its channels, that is judged by itself."""

    output: str
    where: str
    # The most values that are kept of each answer.
    kept: int
    # The energy of the signal: the mean square by which a value varies from input to input.
    variation: float
    # The signal to noise that is enough in any precision, since rounding alone may cost the rest.
    rounding_db: float = EXACT_DB
    axis: Optional[int] = None
    channels: Tuple[int, ...] = ()

    def of(self, answer: Array) -> Array:
        return answer if self.axis is None else answer.take(self.channels, self.axis)

    def pick(self, number: int, answer: Array) -> Array:
        """The subsample of the answer to input `number`: a value from each of `kept` stretches."""
        values = self.of(answer).ravel()
        if values.size <= self.kept:
            return values
        within = hash_stream.integers(f"{number}/{self.where}", self.kept, values.size)
        return np.asarray(values[(np.arange(self.kept) * values.size + within) // self.kept])


class Outline(Struct, frozen=True, kw_only=True):
    format: int = ANSWERS_FORMAT
    parts: Tuple[OutputPart, ...]
    # The shape of each output, for each input.
    shapes: Dict[str, Tuple[Tuple[int, ...], ...]]
    # The outputs that have no NaN in any answer, and no infinity.
    finite: Tuple[str, ...]


class Answers(NamedTuple):
    """What a bundle keeps of the original's answers."""

    outline: Outline
    # For each part, its subsample of each answer. A NaN is not compared.
    values: Sequence[Sequence[Array]]

    def write(self, path: Path) -> None:
        tensors = {"outline": np.array(msgspec.json.encode(self.outline).decode(), object)}
        tensors.update({str(n): np.concatenate(picks) for n, picks in enumerate(self.values)})
        write_tensors(path, [tensors])

    @classmethod
    def read(cls, path: Path) -> Answers:
        tensors = read_tensors(path)[0]
        try:
            text = str(tensors["outline"].item()).encode()
            outline = decode_versioned(text, Outline, ANSWERS_FORMAT, "The replay", BundleError)
            values = []
            for number, part in enumerate(outline.parts):
                sizes = [min(part.kept, _size(part, each)) for each in outline.shapes[part.output]]
                values.append(np.split(tensors[str(number)], np.cumsum(sizes)[:-1]))
        except (LookupError, ValueError) as cause:
            raise BundleError("The golden answers are damaged. Build the model again.") from cause
        return cls(outline, values)

    def errors(self, actual: Iterable[Tensors]) -> Array:
        """The mean square error of each part in each answer, by its variation. Raises `Mismatch`.

        `actual` answers the inputs in order, and may stop early.
        """
        parts = self.outline.parts
        picks = []
        for number, answer in enumerate(actual):
            self._check_whole(number, answer)
            picks.append([part.pick(number, answer[part.output]).copy() for part in parts])
        if not (picks and parts):
            raise Mismatch("there are no answers to compare")
        rows = []
        for part, wanted, got in zip(parts, self.values, zip(*picks)):
            sides = ([{part.output: each} for each in side] for side in (wanted[: len(got)], got))
            energy = measure_noise(*sides)[0].error
            with np.errstate(over="ignore"):
                rows.append(energy / [max(len(each), 1) for each in got] / part.variation)
        return np.array(rows)

    def _check_whole(self, number: int, answer: Tensors) -> None:
        for name, shapes in self.outline.shapes.items():
            got = answer.get(name)
            if got is None:
                raise Mismatch(f"it has no output '{name}'")
            if got.shape != shapes[number]:
                raise Mismatch(
                    f"'{name}' has shape {got.shape} where the original gives {shapes[number]}"
                )
            if name in self.outline.finite and not np.isfinite(got).all():
                raise Mismatch(f"'{name}' has NaN or infinity where the original has none")

    def judge(self, actual: Iterable[Tensors], variant: Variant) -> GoldenVerdict:
        parts = self.outline.parts
        if not len(parts) == len(variant.replay_snr_db) == len(variant.replay_chance_db):
            raise BundleError(
                f"{variant.name} has no replay results from the host. Build it again."
            )
        try:
            errors = self.errors(actual)
        except Mismatch as mismatch:
            return GoldenVerdict(-EXACT_DB, str(mismatch))
        found = snr_db(errors)
        needed = self._needed_db(variant, errors.shape[1])
        worst = int(np.argmin(found - needed))
        if found[worst] >= needed[worst]:
            return GoldenVerdict(float(found.min()), None)
        return GoldenVerdict(
            float(found[worst]),
            f"signal to noise on the golden inputs is {found[worst]:.1f} dB in "
            f"{parts[worst].where}, under the {needed[worst]:.1f} dB needed (the host measured "
            f"{variant.replay_snr_db[worst]:.1f} dB)",
        )

    def _needed_db(self, variant: Variant, replayed: int) -> Array:
        host = np.array(variant.replay_snr_db)
        chance = np.array(variant.replay_chance_db) * math.sqrt(len(self.values[0]) / replayed)
        ceiling = CEILING_DB.get(variant.precision, max(CEILING_DB.values()))
        if variant.precision == "int8" and host.min() >= _SAME_INTEGERS_DB:
            # The host has no error to go by, and other kernels round other ways.
            asked = variant.accuracy.limit if variant.accuracy.measure == "snr" else 0
            ceiling = max(FLOOR_DB["int8"], asked)
        enough = [min(ceiling, part.rounding_db) for part in self.outline.parts]
        return np.asarray(np.minimum(host - np.hypot(MARGIN_DB, chance), enough))


def snr_db(errors: Array) -> Array:
    """Return each part's signal to noise from `Answers.errors`. It is always finite."""
    with np.errstate(divide="ignore", over="ignore"):
        decibels = -10 * np.log10(errors.mean(axis=1))
    return np.asarray(np.nan_to_num(decibels, nan=-EXACT_DB).clip(-EXACT_DB, EXACT_DB).round(2))


def _size(part: OutputPart, shape: tuple[int, ...]) -> int:
    return math.prod(len(part.channels) if axis == part.axis else n for axis, n in enumerate(shape))
