"""Seeded inputs for a model that came without samples.

Only names, types and shapes are known, so values are chosen to be valid for most models.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from sdk.errors import InputError
from sdk.interface import Array, Dimension, Tensors, TensorSpec, format_shape
from sdk.limits import MAX_SYNTHETIC_ELEMENTS

# Detectors halve an image five times or so, and need each half to be whole.
_IMAGE_SIDE = 64
_SEQUENCE_LENGTH = 16
# One window of speech models at 16 kHz, and long enough for their first convolution.
_AUDIO_LENGTH = 512
_SAMPLE_RATE = 16000
# Below the size of any real vocabulary.
_TOKEN_IDS = 100
_SAMPLE_RATE_NAME = re.compile(r"^sr$|sampl(e|ing)_?rate")


def synthetic_inputs(specs: Sequence[TensorSpec], count: int, seed: int = 0) -> list[Tensors]:
    """`count` sets of inputs, all of one shape. Dimensions that share a name share a size."""
    shapes = example_shapes(specs)
    random = np.random.default_rng(seed)
    return [
        {spec.name: _values(spec, shapes[spec.name], random) for spec in specs}
        for _ in range(count)
    ]


def example_shapes(specs: Sequence[TensorSpec]) -> dict[str, tuple[int, ...]]:
    """A likely size for each dimension that may vary; the batch is 1."""
    audio = any(_SAMPLE_RATE_NAME.search(spec.name.lower()) for spec in specs)
    named: dict[str, int] = {}
    shapes = {}
    for spec in specs:
        if spec.shape is None:
            raise InputError(
                f"Input {spec.name!r} has no shape. Give one, such as --shape {spec.name}=1x3x64x64"
            )
        sizes = []
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                guess = _likely_size(spec, spec.shape, axis, audio)
                size = guess if size == "?" else named.setdefault(size, guess)
            sizes.append(size)
        if math.prod(sizes) > MAX_SYNTHETIC_ELEMENTS:
            raise InputError(
                f"Input {spec.name!r} of shape {format_shape(tuple(sizes))} is too large to try "
                "the model on. Give a smaller shape."
            )
        shapes[spec.name] = tuple(sizes)
    return shapes


def _likely_size(spec: TensorSpec, shape: tuple[Dimension, ...], axis: int, audio: bool) -> int:
    label, name = str(shape[axis]).lower(), spec.name.lower()
    if axis == 0 or "batch" in label or label in ("n", "b") or "state" in name.split("_")[:1]:
        return 1
    if "channel" in label:
        return 3
    if len(shape) >= 4 and "past" not in name:
        channels_last = shape[-1] in (1, 3, 4)
        return 3 if axis == 1 and not channels_last else _IMAGE_SIDE
    if len(shape) == 2 and spec.dtype.startswith("float") and audio:
        return _AUDIO_LENGTH
    return _SEQUENCE_LENGTH


def _values(spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    name = spec.name.lower()
    if spec.dtype == "str":
        return np.asarray(random.choice(["a", "the", "edge"], shape), dtype=object)
    dtype = np.dtype(spec.dtype)
    values: object
    if _SAMPLE_RATE_NAME.search(name):
        values = _SAMPLE_RATE
    elif "mask" in name and (dtype.kind != "f" or len(shape) <= 2):
        values = 1
    elif dtype.kind == "b":
        values = random.integers(0, 2, shape)
    elif dtype.kind in "iu":
        values = _integers(name, dtype, shape, random)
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
    if "position" in name and shape:
        return np.arange(shape[-1])
    if math.prod(shape) == 1 or "len" in name:  # A count, a length or a step.
        return 1
    if "size" in name or "shape" in name:
        return _IMAGE_SIDE
    wordy = any(word in name for word in ("ids", "token", "input", "text", "byte"))
    return random.integers(0, _TOKEN_IDS if wordy else 2, shape)
