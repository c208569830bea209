"""Makes seeded inputs for a model that came without samples.

Only names, types and shapes are known, so values are chosen to be valid for most models.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from host_tools.graph.checking.synthetic_shapes import (
    IMAGE_SIDE,
    SAMPLE_RATE,
    SAMPLE_RATE_NAME,
    Shapes,
    cached_steps,
    example_shapes,
    varying_axes,
)
from sdk.interface import Array, Tensors, TensorSpec

# Below the size of any real vocabulary.
_TOKEN_IDS = 100
_LENGTHS_NAME = re.compile(r"(?!.*(past|cache|max|min)).*len(gth)?s?$")


def synthetic_inputs(
    specs: Sequence[TensorSpec], count: int, seed: int = 0, shapes: Shapes | None = None
) -> list[Tensors]:
    """Return `count` sets of inputs, of the given `shapes` or else of the likeliest ones."""
    shapes = shapes or example_shapes(specs)
    random = np.random.default_rng(seed)
    past = cached_steps(specs, shapes)
    length = next((shapes[spec.name][axis] for spec in specs for axis in varying_axes(spec)), 1)
    return [
        {spec.name: _values(spec, shapes[spec.name], random, past, length) for spec in specs}
        for _ in range(count)
    ]


def _values(
    spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator, past: int, length: int
) -> Array:
    """Make one input. A cache holds `past` steps, and the first sequence has `length` steps."""
    name = spec.name.lower()
    if spec.dtype == "str":
        return np.asarray(random.choice(["a", "the", "edge"], shape), dtype=object)
    dtype = np.dtype(spec.dtype)
    values: object
    if SAMPLE_RATE_NAME.search(name):
        values = SAMPLE_RATE
    elif "mask" in name and (dtype.kind != "f" or len(shape) <= 2):
        values = 1
    elif dtype.kind == "b":
        values = past > 0 if "use_cache" in name else random.integers(0, 2, shape)
    elif dtype.kind in "iu" and "position" in name and shape:
        values = past + np.arange(shape[-1])
    elif dtype.kind in "iu" and len(shape) == 1 and _LENGTHS_NAME.match(name) and not past:
        values = length
    elif dtype.kind in "iu":
        values = _integers(name, dtype, shape, random)
    elif len(shape) <= 1 and re.search("scale|speed|temperature", name):
        values = random.uniform(0.5, 1, shape)
    else:
        # A lone number is usually a scale or a threshold.
        values = random.uniform(-1 if shape else 0, 1, shape)
    return np.array(np.broadcast_to(np.asarray(values), shape), dtype=dtype, order="C")


def _integers(
    name: str, dtype: np.dtype[np.generic], shape: tuple[int, ...], random: np.random.Generator
) -> object:
    if dtype.itemsize == 1:  # Pixels, or quantized values.
        limits = np.iinfo(dtype.name)
        return random.integers(limits.min, limits.max, shape, endpoint=True)
    if "type" in name or "segment" in name:
        return 0
    is_a_token = len(shape) == 2 and ("ids" in name or "token" in name)
    if (math.prod(shape) == 1 and not is_a_token) or "len" in name:  # A count or a step.
        return 1
    if "size" in name or "shape" in name:
        return IMAGE_SIDE
    wordy = any(word in name for word in ("ids", "token", "input", "text", "byte"))
    return random.integers(0, _TOKEN_IDS if wordy else 2, shape)
