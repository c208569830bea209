"""Reads golden inputs, and judges a candidate where there are only a few whole answers.

The first release's bundles have no more than those. Today's are judged by `verdict.py`.
"""

from __future__ import annotations

from itertools import islice
from pathlib import Path
from typing import Iterable, NamedTuple, Sequence

from sdk.accuracy.noise import EXACT_DB, Mismatch, measure_noise
from sdk.accuracy.replay.generated import RECIPE_FORMAT, Generated, InputRecipe
from sdk.base.formats import decode_versioned
from sdk.bundle.manifest import Variant
from sdk.bundle.tensor_file import TensorFile, read_samples
from sdk.errors import BundleError
from sdk.interface import Tensors
from sdk.limits import MAX_GOLDEN_SAMPLES

# A device may have twice the error that the host measured.
MARGIN_DB = 6.0
# It may also have this much, however exact the host was: accelerators round differently, and
# recent GPUs multiply "fp32" with the 10-bit mantissa of fp16.
FLOOR_DB = {"fp32": 40.0, "fp16": 30.0, "bf16": 25.0, "int8": 20.0}
# What a device may lose to rounding where the host itself is near the user's limit, or under it.
SLACK_DB = 3.0


class GoldenVerdict(NamedTuple):
    # The signal to noise of the worst output or group of channels. It is always finite.
    snr_db: float
    # None when the candidate passes.
    reason: str | None


def write_tensors(path: Path, samples: Iterable[Tensors]) -> None:
    TensorFile.write(path, samples)


def read_tensors(path: Path) -> list[Tensors]:
    """Read a bundle's golden inputs or outputs. Raises `BundleError`."""
    with path.open("rb") as file:
        samples = list(islice(read_samples(file, path.stat().st_size), MAX_GOLDEN_SAMPLES + 1))
    if not (1 <= len(samples) <= MAX_GOLDEN_SAMPLES):
        raise BundleError(f"A bundle needs from 1 to {MAX_GOLDEN_SAMPLES} golden samples.")
    return samples


def read_inputs(path: Path) -> Sequence[Tensors]:
    """Golden inputs, from a recipe or a file of tensors. Raises `BundleError`."""
    with path.open("rb") as file:
        if file.read(1) != b"{":
            return read_tensors(path)
    subject = "The recipe for the golden inputs"
    return Generated(
        decode_versioned(path.read_bytes(), InputRecipe, RECIPE_FORMAT, subject, BundleError)
    )


def input_shapes(inputs: Sequence[Tensors]) -> list[dict[str, tuple[int, ...]]]:
    """Return the shapes of each golden input, without generating any."""
    if isinstance(inputs, Generated):
        layouts = map(inputs.recipe.layout_of, inputs.recipe.seeds)
        return [{name: slot.shape for name, slot in layout.items()} for layout in layouts]
    return [{name: array.shape for name, array in feeds.items()} for feeds in inputs]


def worst_snr(expected: Sequence[Tensors], actual: Sequence[Tensors]) -> tuple[float, str]:
    """The lowest signal to noise, in dB, and where it is. Raises `Mismatch`."""
    noises = measure_noise(expected, actual)
    if not noises:
        raise Mismatch("there are no answers to compare")
    return min((round(noise.snr_db, 2), noise.where) for noise in noises)


def judge_golden(
    expected: Sequence[Tensors], actual: Sequence[Tensors], variant: Variant
) -> GoldenVerdict:
    try:
        snr_db, where = worst_snr(expected, actual)
    except Mismatch as mismatch:
        return GoldenVerdict(-EXACT_DB, str(mismatch))
    floor = FLOOR_DB.get(variant.precision, max(FLOOR_DB.values()))
    needed = min(variant.golden_snr_db - MARGIN_DB, floor)
    if variant.accuracy.measure == "snr":
        # The floor never excuses what the user's own limit forbids.
        needed = max(needed, min(variant.accuracy.limit, variant.golden_snr_db - SLACK_DB))
    if snr_db >= needed:
        return GoldenVerdict(snr_db, None)
    return GoldenVerdict(
        snr_db,
        f"signal to noise on the golden inputs is {snr_db:.1f} dB in {where}, under the "
        f"{needed:.1f} dB needed (the host measured {variant.golden_snr_db:.1f} dB)",
    )
