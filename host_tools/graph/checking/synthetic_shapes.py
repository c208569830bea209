"""Guesses the sizes that a model leaves free, from its names and its metadata.

Names do not always tell, so there are several guesses. The first that the model takes is used.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sdk.errors import InputError
from sdk.interface import TensorSpec, format_shape
from sdk.limits import MAX_SYNTHETIC_ELEMENTS

Shapes = dict[str, tuple[int, ...]]

SAMPLE_RATE = 16000
SAMPLE_RATE_NAME = re.compile(r"^sr$|sampl(e|ing)_?rate")
# Detectors halve an image five times or so, and need each half to be whole.
IMAGE_SIDE = 64
_LENGTH = 16
# One window of a streaming speech model.
_WINDOW = 512
_SOUND = re.compile(r"audio|wav|pcm|speech|signal|samples|input_values")
_CACHE = re.compile(r"past|cache|(^|[^a-z])kv")
# Ultralytics writes the first.
_SIZE_KEYS = ("imgsz", "img_size", "image_size", "input_size")
_LONGEST_STATED_SIDE = 4096


class _Guess(NamedTuple):
    # The lengths of a sequence of tokens or frames, of raw sound, and of what a cache holds.
    length: int
    signal: int
    past: int
    image: tuple[int, int]


def example_shapes(
    specs: Sequence[TensorSpec], metadata: Mapping[str, str] | None = None
) -> Shapes:
    """Return the likeliest shape of each input, with a batch of 1."""
    return shape_guesses(specs, metadata)[0]


def shape_guesses(
    specs: Sequence[TensorSpec], metadata: Mapping[str, str] | None = None
) -> list[Shapes]:
    """Return guesses, the likeliest first. Dimensions that share a name share a size."""
    for spec in specs:
        if spec.shape is None:
            raise InputError(
                f"Input {spec.name!r} has no shape. Give one, such as --shape {spec.name}=1x3x64x64"
            )
    # A decoder with a cache gets one token at a time.
    length = 1 if any(map(_is_cache, specs)) else _LENGTH
    image = stated_size(metadata or {}) or (IMAGE_SIDE, IMAGE_SIDE)
    likely = _Guess(length, _signal_length(specs) or length, _LENGTH, image)
    first = _shapes(specs, likely)
    for name, shape in first.items():
        if math.prod(shape) > MAX_SYNTHETIC_ELEMENTS:
            raise InputError(
                f"Input {name!r} of shape {format_shape(shape)} is too large to try the model on. "
                "Give a smaller --shape."
            )
    others = (
        _Guess(_LENGTH, _LENGTH, _LENGTH, (IMAGE_SIDE, IMAGE_SIDE)),
        _Guess(128, _WINDOW, _LENGTH, (224, 224)),
        _Guess(512, SAMPLE_RATE, _LENGTH, (512, 512)),
        likely._replace(length=1, signal=1, past=1),
        likely._replace(past=0),
    )
    guesses = [first]
    for shapes in (_shapes(specs, each) for each in others):
        fits = all(math.prod(shape) <= MAX_SYNTHETIC_ELEMENTS for shape in shapes.values())
        if fits and shapes not in guesses:
            guesses.append(shapes)
    return guesses


def cached_steps(specs: Sequence[TensorSpec], shapes: Shapes) -> int:
    """Return how many steps of a sequence the model's cache holds, or 0 if it has none."""
    sizes = (shapes[spec.name][axis] for spec in specs for axis in _cache_axes(spec))
    return next(sizes, 0)


def varying_axes(spec: TensorSpec) -> list[int]:
    """Return the free axes other than the batch."""
    return [axis for axis, size in _free(spec) if axis and not _is_batch(size)]


def _shapes(specs: Sequence[TensorSpec], guess: _Guess) -> Shapes:
    has_cache = any(map(_is_cache, specs))
    named: dict[str, int] = {}
    shapes = {spec.name: list(spec.shape or ()) for spec in specs}
    # A mask's length follows from the others.
    for spec in sorted(specs, key=lambda each: (_is_mask(each), not _is_cache(each))):
        for axis, label in _free(spec):
            size = _likely_size(spec, axis, label, guess, has_cache)
            shapes[spec.name][axis] = size if label == "?" else named.setdefault(label, size)
    for spec in specs:
        for axis, label in _free(spec):
            # Optimum calls a mask "past_sequence_length + 1" long, however many tokens are new.
            if not (has_cache and _is_mask(spec)) and (size := _worked_out(label, named) or 0) > 0:
                shapes[spec.name][axis] = size
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def _likely_size(spec: TensorSpec, axis: int, label: str, guess: _Guess, has_cache: bool) -> int:
    shape, name, label = spec.shape or (), spec.name.lower(), label.lower()
    if _is_batch(label) or name.split("_")[0] == "state":
        return 1
    if _is_signal(spec) and axis == len(shape) - 1 and (axis or _SOUND.search(f"{name} {label}")):
        return guess.signal
    if axis == 0:
        # A lone axis may be a batch or a sound. Only the longer guesses take it for a sound.
        return (
            guess.signal if _is_signal(spec) and len(shape) == 1 and guess.length > _LENGTH else 1
        )
    if "channel" in label:
        return 3
    if has_cache and "encoder" in f"{name} {label}":
        return _LENGTH
    if _is_cache(spec):
        return guess.past
    if has_cache and axis == len(shape) - 1 and (_is_mask(spec) or "total" in label):
        return guess.past + guess.length
    if len(shape) < 4:
        return guess.length
    channels_last = shape[-1] in (1, 3, 4)
    if axis == 1 and not channels_last:
        return 3
    is_width = axis == len(shape) - 1 - channels_last
    return guess.image[is_width]


def _worked_out(label: str, named: Mapping[str, int]) -> int | None:
    """Evaluate a label such as "2*frames + 1", or return None if a name in it is unknown."""
    if not re.search(r"[-+*]", label):
        return None
    total = 0
    for sign, term in re.findall(r"([-+]?)([^-+]+)", label.replace(" ", "")):
        factors = [int(each) if each.isdecimal() else named.get(each) for each in term.split("*")]
        if None in factors:
            return None
        total += math.prod(each or 0 for each in factors) * (-1 if sign == "-" else 1)
    return total


def _signal_length(specs: Sequence[TensorSpec]) -> int | None:
    """Guess a sound's length: one window if the sample rate is an input, or else a second."""
    if any(SAMPLE_RATE_NAME.search(spec.name.lower()) for spec in specs):
        return _WINDOW
    names = (f"{spec.name} {spec.shape[-1]}" for spec in specs if spec.shape and _is_signal(spec))
    return SAMPLE_RATE if any(_SOUND.search(each.lower()) for each in names) else None


def stated_size(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """Return the height and width in metadata such as "[480, 640]" or "320"."""
    for key in _SIZE_KEYS:
        sides = [int(each) for each in re.findall(r"\d{1,9}", metadata.get(key, "")[:100])]
        sides = [side for side in sides if side > 4]  # Neither a batch nor channels.
        if 1 <= len(sides) <= 2 and max(sides) <= _LONGEST_STATED_SIDE:
            return sides[0], sides[-1]
    return None


def _free(spec: TensorSpec) -> list[tuple[int, str]]:
    return [(axis, size) for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]


def _is_batch(label: str) -> bool:
    return "batch" in label.lower() or label.lower() in ("n", "b")


def _is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower()


def _is_signal(spec: TensorSpec) -> bool:
    """Whether it has the shape of raw sound: one free axis, after at most a batch and a channel."""
    shape = spec.shape or ()
    is_sampled = spec.dtype.startswith("float") or spec.dtype == "int16"
    is_row = 1 <= len(shape) <= 2 or (len(shape) == 3 and shape[1] in (1, 2))
    return is_sampled and is_row and isinstance(shape[-1], str) and not _is_mask(spec)


def _is_cache(spec: TensorSpec) -> bool:
    return bool(_cache_axes(spec))


def _cache_axes(spec: TensorSpec) -> list[int]:
    """Return the axes along which a decoder's own keys or values grow."""
    shape, name = spec.shape or (), spec.name.lower()
    if len(shape) < 3 or _is_mask(spec) or "encoder" in name:
        return []
    return [a for a in varying_axes(spec) if _CACHE.search(f"{name} {shape[a]}".lower())]
