"""Makes the recipe for a bundle's golden inputs, from the samples and never from the weights."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.golden.statistics import MIN_DISTINCT, describe
from host_tools.graph.checking.synthetic import synthetic_inputs
from sdk.accuracy.replay.generated import ChannelStatistics, Distribution, InputRecipe, Slot
from sdk.base.text import format_limit, format_size
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import InputError
from sdk.interface import Array, Interface, Tensors, TensorSpec
from sdk.limits import KIB, MAX_GOLDEN_BYTES, MAX_GOLDEN_SAMPLES, MIB

# Small inputs have small answers, so more of them are needed to measure an error.
_INPUTS, _SMALL_BYTES = 32, 64 * KIB
# Quantiles of the samples' sizes. A slow device replays only the first few.
_QUANTILES = (0, 1, 0.5, 0.25, 0.75, 0.375, 0.625, 0.5)
_MAX_STUDIED, _STUDIED_BYTES = 256, 64 * MIB
# An integer input with no more values than this may hold sizes, lengths or settings.
_FEW_INTEGERS = 64


def spread_by_size(feeds: Sequence[Tensors]) -> list[int]:
    """Return the indices of the smallest sample, the largest, and some in between."""
    sizes = [sum(values.size for values in feed.values()) for feed in feeds]
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    return [order[round(share * (len(order) - 1))] for share in _QUANTILES]


def recipes(feeds: TensorFile, interface: Interface) -> Iterator[InputRecipe]:
    """Yield the recipe that is most like the samples, then plainer ones to fall back on."""
    templates = [feeds[index] for index in spread_by_size(feeds)]
    largest = max(sum(values.nbytes for values in feed.values()) for feed in templates)
    if 2 * largest > MAX_GOLDEN_BYTES:
        raise InputError(
            f"The largest sample takes {format_size(largest)}, and a bundle's golden inputs may "
            f"take {format_limit(MAX_GOLDEN_BYTES // 2)} each. Give smaller samples."
        )
    wanted = min(len(feeds), _MAX_STUDIED, max(2 * MIN_DISTINCT, _STUDIED_BYTES // max(largest, 1)))
    studied = [*feeds.select(np.linspace(0, len(feeds) - 1, wanted).astype(int)), *templates]
    # Copies of one sample count once.
    studied = list({_digest(feed): feed for feed in studied}.values())
    inputs = {
        name: describe([feed[name] for feed in studied], _colour_axis(name, interface))
        for name in templates[0]
    }
    layouts = [{name: _slot(name, feed, studied) for name in inputs} for feed in templates]
    count = MAX_GOLDEN_SAMPLES if largest <= _SMALL_BYTES else _INPUTS
    recipe = InputRecipe(
        inputs=inputs,
        layouts=tuple(layouts[:1] if layouts.count(layouts[0]) == len(layouts) else layouts),
        seeds=tuple(range(min(count, MAX_GOLDEN_BYTES // max(largest, 1)))),
    )
    yield recipe
    yield _calmer(recipe)
    yield _with_plain_integers(recipe)


def _digest(feed: Tensors) -> bytes:
    digest = hashlib.sha256()
    for values in feed.values():
        digest.update(repr(values.shape).encode())
        digest.update(
            repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
        )
    return digest.digest()


def _colour_axis(name: str, interface: Interface) -> int | None:
    preparation = interface.preparation
    if preparation is None or preparation.input != name:
        return None
    rank = next(len(spec.shape or ()) for spec in interface.inputs if spec.name == name)
    return {"nchw": 1, "nhwc": 3}[preparation.layout] if rank == 4 else None


def _slot(name: str, feed: Tensors, studied: Sequence[Tensors]) -> Slot:
    """Describe one input's layout, keeping integers that give or index other inputs' sizes."""
    array = feed[name]
    if array.dtype.kind not in "iu" or all(each[name].max(initial=0) < 2 for each in studied):
        return Slot(array.shape)
    axes = [
        (other, axis)
        for other in feed
        if other != name and all(each[other].ndim == feed[other].ndim for each in studied)
        for axis in range(feed[other].ndim)
    ]
    sizes = np.array([[each[other].shape[axis] for other, axis in axes] for each in studied])
    own = np.array([feed[other].shape[axis] for other, axis in axes])
    if all(0 < each[name].size <= _FEW_INTEGERS for each in studied):
        usual = _usual_values(name, array)
        if all(np.array_equal(each[name], usual) for each in studied):
            return Slot(array.shape, values=tuple(usual.ravel().tolist()))
        ties = [_tie(name, place, studied, sizes) for place in range(array.size)]
        if None not in ties:
            return Slot(array.shape, values=tuple(int(own[tie]) for tie in ties))
    tops = np.array([int(each[name].max(initial=0)) for each in studied], np.float64)
    # A bound that holds by chance only narrows the draw, and the tightest is the likeliest.
    slack = (sizes - tops[:, None]).min(axis=0)
    bounds = own[slack >= 0] - (slack[slack >= 0] > 0)
    varies = np.ptp(sizes, axis=0)[slack >= 0] > 0
    return Slot(array.shape, int(bounds[varies].min()) if varies.any() else None)


def _tie(name: str, place: int, studied: Sequence[Tensors], sizes: Array) -> int | None:
    """Return the column of `sizes` that the value at `place` equals in every sample."""
    values = np.array([each[name].flat[place % each[name].size] for each in studied])
    return next(iter(np.flatnonzero((sizes == values[:, None]).all(axis=0)).tolist()), None)


def _usual_values(name: str, like: Array) -> Array:
    """Return the values that a build without samples would use, such as 16000 for a rate."""
    return synthetic_inputs([TensorSpec(name, like.dtype.name, like.shape)], 1)[0][name]


def _calmer(recipe: InputRecipe) -> InputRecipe:
    """Keep values near their means, so that one column stays above another, or above zero."""

    def calm(source: Distribution) -> Distribution:
        channels = (replace(each, deviation=each.deviation / 8) for each in source.channels)
        return replace(source, channels=tuple(channels))

    return replace(recipe, inputs={name: calm(each) for name, each in recipe.inputs.items()})


def _with_plain_integers(recipe: InputRecipe) -> InputRecipe:
    """Limit integers to 0 and 1, which any table has, and give scalars their usual value."""
    inputs = dict(recipe.inputs)
    layouts = [dict(layout) for layout in recipe.layouts]
    for name, source in recipe.inputs.items():
        if source.kind == "noise" and source.dtype in ("int32", "int64"):
            inputs[name] = Distribution(
                source.dtype, channels=(ChannelStatistics(0.5, 1, 0, 1, True),)
            )
            for layout in layouts:
                slot = layout[name]
                if math.prod(slot.shape) == 1 and not slot.values:
                    usual = _usual_values(name, np.zeros(slot.shape, source.dtype))
                    layout[name] = replace(slot, values=(usual.item(),))
    return replace(recipe, inputs=inputs, layouts=tuple(layouts))
