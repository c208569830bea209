"""Pairs the inner tensors of two models, and finds where they diverge. Runs in the worker.

Converters rename tensors, move channels last, and give a fused layer the name of any of its parts.
So a name only says where to look, and the values decide.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from host_tools.base.memory import collecting_rarely
from host_tools.converters.tflite.layouts import layouts, moved_back
from host_tools.models.opening import OpenedModel
from host_tools.toolbox.comparing.alignment import Alignment, restored
from host_tools.toolbox.comparing.taps import TappedNode, tap
from sdk.accuracy.check import DEFAULT_MIN_SNR, ROUNDING_SNR
from sdk.accuracy.noise import EXACT_DB, Mismatch
from sdk.accuracy.replay.golden import worst_snr
from sdk.bundle.manifest import Binding
from sdk.interface import Array, Tensors
from sdk.limits import MIB

_MAX_SAMPLES = 8
_MAX_BYTES = 256 * MIB
# A tensor is recognised by this many of its values, among this many neighbours on either side.
_SKETCH = 512
_WINDOW = 64
# Two tensors of different names are unrelated if their error over their spread exceeds this.
_UNRELATED = 0.6
# Below this signal to noise, an error is more than that precision's rounding.
_ROUNDING_DB = {"fp32": 80.0, "fp16": 40.0}
# An error that later layers shrink by this much has gone away.
_FADED_DB = 10


@dataclass(frozen=True)
class Layer:
    """One of the reference's tensors, and its counterpart in the candidate."""

    node: str
    operator: str
    tensor: str
    counterpart: str
    # The counterpart is `tensor.transpose(axes)`.
    axes: tuple[int, ...] | None
    snr_db: float


@dataclass(frozen=True)
class LayerReport:
    # The tensors that have a counterpart, in the order that the reference computes them.
    matched: tuple[Layer, ...]
    # How many of the reference's float tensors have no counterpart, as when they were fused away.
    unmatched: int
    # The first layer under `threshold_db` whose error reaches an output.
    first_error: Layer | None
    threshold_db: float
    # Nodes without a counterpart that lead straight to `first_error`, and may be its true source.
    suspects: tuple[str, ...]
    samples: int


@collecting_rarely()
def compare_layers(
    first: OpenedModel,
    second: OpenedModel,
    alignment: Alignment,
    samples: Sequence[Tensors],
    min_snr: float | None,
    folder: Path,
) -> LayerReport:
    ours, theirs = tap(first, folder / "first.tflite"), tap(second, folder / "second.tflite")
    expected = ours.run(samples[:1])
    affordable = _MAX_BYTES // max(1, sum(array.nbytes for array in expected[0].values()))
    feeds = samples[: max(1, min(affordable, _MAX_SAMPLES))]
    expected += ours.run(feeds[1:]) if feeds[1:] else []
    found = theirs.run([alignment.feed(row, second.runner_config.inputs) for row in feeds])

    outputs = {b.name: b for b in alignment.outputs if b.name in expected[0]}
    tensors = _float_tensors(ours.steps, expected[0])
    pairs = _pair(tensors, _float_tensors(theirs.steps, found[0]), expected[0], found[0]) | outputs
    layers = {
        name: Layer(
            *step[:2],
            name,
            pairs[name].tensor,
            pairs[name].axes,
            _snr(pairs[name], expected, found),
        )
        for step in ours.steps
        for name in step.writes
        if name in pairs
    }
    precision = max(str(first.precision), str(second.precision), key=("fp32", "fp16", "int8").index)
    # In int8 every layer has some error, so one that alone breaks the limit is looked for first.
    thresholds = (min_snr or DEFAULT_MIN_SNR, ROUNDING_SNR)
    for threshold in (_ROUNDING_DB[precision],) if precision in _ROUNDING_DB else thresholds:
        if culprit := _first_error(ours.steps, layers, set(outputs), threshold):
            break
    return LayerReport(
        matched=tuple(layers.values()),
        unmatched=sum(name not in layers for name in tensors),
        first_error=culprit,
        threshold_db=threshold,
        suspects=_suspects(ours.steps, layers, culprit) if culprit else (),
        samples=len(feeds),
    )


def _float_tensors(steps: Sequence[TappedNode], values: Tensors) -> list[str]:
    names = (name for step in steps for name in step.writes if name in values)
    return [name for name in names if values[name].dtype.kind == "f" and values[name].size]


class _ShapeGroup(NamedTuple):
    """The reference's tensors of one shape: their places in running order, and their sketches."""

    places: list[int]
    sketches: Array


def _pair(
    ours: Sequence[str], theirs: Sequence[str], expected: Tensors, found: Tensors
) -> dict[str, Binding]:
    by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for place, name in enumerate(ours):
        by_shape[expected[name].squeeze().shape].append(place)
    picks = {shape: _pick(math.prod(shape)) for shape in by_shape}
    same_shape = {
        shape: _ShapeGroup(
            places, np.array([_sketch(expected[ours[i]], picks[shape]) for i in places])
        )
        for shape, places in by_shape.items()
    }
    place_of = {name: place for place, name in enumerate(ours)}
    best: dict[str, tuple[float, Binding]] = {}
    near = 0
    for name in theirs:
        near = place_of.get(name, near)
        pairings = []
        for axes in layouts(found[name].ndim):
            array = moved_back(found[name], axes)
            if (shape := array.squeeze().shape) not in same_shape:
                continue
            errors = _errors(same_shape[shape], near, _sketch(array, picks[shape]))
            pairings += [(error, place, axes) for place, error in errors.items()]
        named = min((t for t in pairings if ours[t[1]] == name), key=lambda t: t[0], default=None)
        # A layer that wrongly does nothing equals the one before it, which is paired already.
        free = (t for t in pairings if t[0] < best.get(ours[t[1]], (_UNRELATED,))[0])
        alike = min(free, key=lambda pairing: pairing[:2], default=None)
        match = alike if named is None or (alike and alike[0] < named[0] / 2) else named
        if match and match[0] <= best.get(ours[match[1]], (math.inf,))[0]:
            error, near, axes = match
            best[ours[near]] = error, Binding(ours[near], name, axes)
    return {name: binding for name, (_, binding) in best.items()}


def _pick(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _SKETCH), replace=False)


def _sketch(array: Array, picks: Array) -> Array:
    return np.nan_to_num(array.flat[picks].astype(np.float64), posinf=0, neginf=0)


def _errors(same_shape: _ShapeGroup, near: int, sketch: Array) -> dict[int, float]:
    """Return error over spread for the closest few tensors around `near`, and for `near`."""
    middle = bisect.bisect_left(same_shape.places, near)
    start = max(0, middle - _WINDOW)
    rows = same_shape.sketches[start : middle + _WINDOW]
    spread = np.maximum(rows.std(axis=1), 1e-3 * np.abs(rows).max(axis=1)) + 1e-30
    errors = np.sqrt(np.square(rows - sketch).mean(axis=1)) / spread
    closest = {*np.argsort(errors, kind="stable")[:4].tolist(), min(middle - start, len(rows) - 1)}
    return {same_shape.places[start + row]: float(errors[row]) for row in sorted(closest)}


def _snr(binding: Binding, expected: Sequence[Tensors], found: Sequence[Tensors]) -> float:
    wanted = [sample[binding.name] for sample in expected]
    got = [
        restored(x[binding.tensor], binding, like) for x, like in zip(found, wanted, strict=True)
    ]
    try:
        return worst_snr(*([{"": array.squeeze()} for array in side] for side in (wanted, got)))[0]
    except Mismatch:
        return -EXACT_DB


def _first_error(
    steps: Sequence[TappedNode], layers: dict[str, Layer], outputs: set[str], threshold: float
) -> Layer | None:
    """Return the first layer under `threshold` whose error reaches an output.

    An error that is gone a layer later is harmless, or comes from pairing the wrong tensors.
    """
    reaching, first = set(outputs), None
    for step in reversed(steps):
        for name in reaching.intersection(step.writes):
            snr_db = layers[name].snr_db if name in layers else None
            if snr_db is None or snr_db < threshold + _FADED_DB:
                reaching.update(step.reads)
            if snr_db is not None and snr_db < threshold:
                first = layers[name]
    return first


def _suspects(
    steps: Sequence[TappedNode], layers: dict[str, Layer], culprit: Layer
) -> tuple[str, ...]:
    unseen, nodes = {culprit.tensor}, []
    for step in reversed(steps):
        if unseen.intersection(step.writes):
            unseen.update(name for name in step.reads if name not in layers)
            nodes.append(step.node)
    return tuple(reversed(nodes[1:]))
