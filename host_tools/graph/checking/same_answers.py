"""Defines "the same answers" for each step that must change nothing but rounding.

Variants that lose precision on purpose go through the accuracy check instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdk.accuracy.check import ROUNDING_SNR
from sdk.accuracy.noise import Mismatch
from sdk.accuracy.replay.golden import worst_snr
from sdk.interface import Array, Tensors, format_shape

# The least signal to noise, in dB, for `require_same_answers`.
BUILD_STEP_DB = ROUNDING_SNR
# Another runtime also approximates Exp and Sigmoid in its own way. The accuracy check follows.
OTHER_KERNELS_DB = 40.0
EXPORT_DB = 60.0
FP16_EXPORT_DB = 30.0


class ElementTolerance(NamedTuple):
    """An element may be off by a share of itself, plus a share of the output's largest.

    The second is small, so that box coordinates cannot hide ruined scores in the same tensor.
    """

    of_itself: float
    of_largest: float


# The tolerances of `require_same_elements`.
_GRAPH_EDIT = ElementTolerance(1e-3, 5e-5)
_FP16_GRAPH_EDIT = ElementTolerance(2e-2, 1e-2)
# Rounding alone gives this much after a Sigmoid or a Softmax.
_ROUNDING = 1e-6


def require_same_answers(
    expected: Sequence[Tensors], actual: Sequence[Tensors], min_snr_db: float
) -> float:
    """Return the lowest signal to noise of any output. Raises `Mismatch` if it is too low."""
    snr_db, where = worst_snr(expected, actual)
    if snr_db < min_snr_db:
        raise Mismatch(f"{where} differs (signal to noise of {snr_db:.0f} dB)")
    return snr_db


def require_same_elements(name: str, old: Array, new: Array) -> float:
    """Return the largest error of any element. Raises `Mismatch` if one is beyond its tolerance.

    Graph edits are checked on few inputs, where an average could hide one wrong element.
    """
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise Mismatch(
            f"{name!r} would be {new.dtype} {format_shape(new.shape)} "
            f"instead of {old.dtype} {format_shape(old.shape)}"
        )
    if old.dtype.kind != "f":
        if not np.array_equal(old, new):
            raise Mismatch(f"{np.sum(old != new)} values of {name!r} would change")
        return 0.0
    finite = np.isfinite(old)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        raise Mismatch(f"NaN or infinity in {name!r} would change")
    of_itself, of_largest = _FP16_GRAPH_EDIT if old.dtype == np.float16 else _GRAPH_EDIT
    size = np.abs(old[finite], dtype=np.float64)
    error = np.abs(new[finite].astype(np.float64) - old[finite])
    worst = float(error.max(initial=0))
    if not np.all(error <= of_itself * size + of_largest * size.max(initial=0) + _ROUNDING):
        raise Mismatch(f"{name!r} would change by up to {worst:.3g}")
    return worst
