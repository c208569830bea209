"""Checks the accuracy of what an app gets from a final ArgMax, TopK or NMS.

One near tie reorders such a result, so it cannot be compared value by value with the original's.
"""

import contextlib
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.probing.probes import ProbeSamples, Run
from sdk.accuracy.check import Criteria, judge
from sdk.accuracy.detection.drops import count_confident
from sdk.bundle.manifest import Accuracy, Verdict
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Array, Tensors
from sdk.processing.layouts.statement import UnknownLayout
from sdk.processing.layouts.survey import find_head

# Far more than float32 rounds by, and far less than a step of int8.
_NUDGE = 1e-4


def check_selection(
    original: Run, variant: Run, tail: Run, *, samples: ProbeSamples, folder: Path
) -> Accuracy | None:
    """Return the failure, if any. `tail` is the original's steps after the judged tensors."""
    limit = samples.criteria.max_drop
    expected = TensorFile.write(folder / "expected", map(original, samples.feeds))
    actual = TensorFile.write(folder / "actual", map(variant, samples.feeds))
    with contextlib.suppress(UnknownLayout):
        # Boxes are matched by overlap, so their order does not matter.
        if count_confident(head := find_head(expected), expected):
            accuracy = judge(expected, actual, Criteria(limit, head=head, channels=False))
            reason = f"after the final selection, {accuracy.reason}"
            has_failed = accuracy.verdict == Verdict.INACCURATE
            return replace(accuracy, reason=reason) if has_failed else None
    random, judged, shares = np.random.RandomState(0), samples.usual[0], []
    for feeds, answer in zip(samples.feeds, actual, strict=True):
        # int8 scores often tie, and runtimes break ties differently. So they are broken both ways.
        floats = (name for name in judged if answer[name].dtype.kind == "f")
        nudges = {name: random.uniform(-_NUDGE, _NUDGE, answer[name].shape) for name in floats}
        up, down = (tail(feeds | answer | _nudged(answer, nudges, sign)) for sign in (1, -1))
        shares.append(max(_share_changed(up[name], down[name], answer.get(name)) for name in up))
    drop = 100 * float(np.mean(shares))
    if drop <= limit:
        return None
    reason = (
        f"the final selection makes {drop:.0f}% of its results differently from the original's "
        "steps, given the same scores"
    )
    measured = (round(drop, 3), None, limit, len(shares), 0.0)
    return Accuracy(Verdict.INACCURATE, "selection_drop", *measured, reason=reason)


def _nudged(answer: Tensors, nudges: Tensors, sign: int) -> Tensors:
    def nudged(values: Array, by: Array) -> Array:
        return np.asarray(values + by * np.maximum(np.abs(values), 1e-6), values.dtype)

    return {name: nudged(answer[name], sign * by) for name, by in nudges.items()}


def _share_changed(wanted: Array, otherwise: Array, found: Array | None) -> float:
    """Return the share of the results that differ, leaving out those that a tie decides."""
    if found is not None and wanted.shape != otherwise.shape:
        return 0.0
    if found is None or found.shape != wanted.shape:
        return 1.0
    is_certain = _alike(wanted, otherwise)
    return float((is_certain & ~_alike(wanted, found)).sum() / max(is_certain.sum(), 1))


def _alike(first: Array, second: Array) -> Array:
    if first.dtype.kind != "f":
        return np.asarray(first == second)
    # A row of floats is one result, such as a box.
    is_close = np.isclose(first, second, rtol=20 * _NUDGE, atol=20 * _NUDGE, equal_nan=True)
    return np.asarray(np.atleast_1d(is_close).all(axis=-1))
