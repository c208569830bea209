"""Tells from the samples what each tensor holds. A wrong guess only makes the words less apt."""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.golden.statistics import describe
from sdk.bundle.baseline import Pixels, TensorBaseline, TensorKind
from sdk.bundle.reading import Reading, Rule
from sdk.drift.pictures import SMALLEST_SIDE
from sdk.interface import Array, Interface, Preparation, Tensors

# More would be the pixels of a flattened picture, whose levels would show a fixed camera's scene.
_MOST_COLUMNS = 64
_SHORTEST_WAVE, _FEWEST_TOKENS = 128, 4
# Neighbouring values of a sound correlate by at least this much.
_SMOOTH = 0.3
_IMAGENET = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])
# Black and white under the common kinds of preprocessing, the narrowest first.
_PIXEL_RANGES = (
    ((0,), (1,)),
    ((-0.5,), (0.5,)),
    ((-1,), (1,)),
    tuple(tuple(((end - _IMAGENET[0]) / _IMAGENET[1]).round(6).tolist()) for end in (0, 1)),
    ((0,), (255,)),
    ((-128,), (128,)),
)
# Normalised pixels stay within this, while the decibels of a spectrogram do not.
_LARGEST_NORMALISED = 4


def input_kinds(
    interface: Interface, samples: Sequence[Tensors], lookups: Collection[str]
) -> list[TensorBaseline]:
    """`lookups` are the inputs that only index a table. Masks and settings are left out."""
    found = (
        _input_kind(spec.name, [each[spec.name] for each in samples], interface, lookups)
        for spec in interface.plain_inputs
    )
    return [each for each in found if each]


def output_kinds(
    interface: Interface, readings: Sequence[Reading], answer: Tensors
) -> list[TensorBaseline]:
    """Follow the `readings` of the outputs that apps get. Beside boxes, nothing else counts."""
    names = [
        spec.name for spec in interface.plain_outputs if answer[spec.name].dtype.kind in "fiub"
    ]
    own = {each.output: each for each in readings if each.output in names}
    head = interface.head or next((each.head for each in own.values() if each.head), None)
    if head is not None:
        boxes = Reading(head.boxes.output, Rule.BOXES, head=head)
        return [_output(boxes.output, TensorKind.BOXES, boxes)]
    return [
        _output(name, TensorKind.CLASSES, replace(own[name], limit=None))
        if name in own and own[name].rule != Rule.VALUES
        else _output(name, TensorKind.VALUES)
        for name in names
    ]


def _output(name: str, kind: str, reading: Reading | None = None) -> TensorBaseline:
    return TensorBaseline(name=name, is_output=True, kind=kind, reading=reading)


def _input_kind(
    name: str, arrays: Sequence[Array], interface: Interface, lookups: Collection[str]
) -> TensorBaseline | None:
    arrays, preparation = [each for each in arrays if each.size], interface.preparation
    if not arrays or arrays[0].dtype.kind not in "fiubOU":
        return None
    if arrays[0].dtype.kind in "OU":
        return TensorBaseline(name=name, kind=TensorKind.TEXT)
    if preparation is not None and preparation.input == name:
        return _prepared_picture(preparation)
    if all(np.array_equal(each, arrays[0]) for each in arrays):
        return None
    if len({each.ndim for each in arrays}) > 1 or not arrays[0].ndim:
        return TensorBaseline(name=name, kind=TensorKind.VALUES)
    if picture := _picture(name, arrays):
        return picture
    if _is_audio(arrays):
        return TensorBaseline(name=name, kind=TensorKind.AUDIO)
    # The golden inputs' statistics know masks, and which columns may be told apart in a bundle.
    statistics = describe(arrays)
    if statistics.kind != "noise":
        return None
    if name in lookups and max(each.shape[-1] for each in arrays) >= _FEWEST_TOKENS:
        return TensorBaseline(name=name, kind=TensorKind.TOKENS)
    if statistics.channel_axis is not None and len(statistics.channels) <= _MOST_COLUMNS:
        axis = statistics.channel_axis - arrays[0].ndim
        return TensorBaseline(name=name, kind=TensorKind.COLUMNS, axis=axis)
    return TensorBaseline(name=name, kind=TensorKind.VALUES)


def _prepared_picture(preparation: Preparation) -> TensorBaseline:
    mean, std = np.array(preparation.mean), np.array(preparation.std)
    black, white = (tuple(((x * preparation.scale - mean) / std).tolist()) for x in (0, 255))
    padding = preparation.pad_value / 255 if preparation.fit == "letterbox" else None
    return TensorBaseline(
        name=preparation.input,
        kind=TensorKind.PICTURE,
        axis=-3 if preparation.layout == "nchw" else -1,
        pixels=Pixels(black, white, preparation.channels, padding),
    )


def _picture(name: str, arrays: Sequence[Array]) -> TensorBaseline | None:
    """Recognise a picture whose preprocessing is not recorded."""
    shape = arrays[0].shape
    if len(shape) < 3:
        return None
    axis = next((each for each in (-1, -3) if shape[each] in (1, 3, 4)), None)
    if axis is None and (len(shape) > 3 or shape[1] != shape[2]):
        return None
    batches = [x[..., None, :, :] if axis is None else np.moveaxis(x, axis, -3) for x in arrays]
    depth, *sides = batches[0].shape[-3:]
    if min(sides) < SMALLEST_SIDE or {each.shape[-3] for each in batches} != {depth}:
        return None
    channels = [np.moveaxis(each, -3, 0).reshape(depth, -1)[:3] for each in batches]
    low = np.min([each.min(axis=1) for each in channels], axis=0).astype(np.float64)
    high = np.max([each.max(axis=1) for each in channels], axis=0).astype(np.float64)
    is_normalised = max(-low.min(), high.max()) <= _LARGEST_NORMALISED
    # One channel may be a spectrogram or a series, which is seldom square or free of negatives.
    is_square = sides[0] == sides[1]
    is_framed = is_square or len(shape) > 3
    if depth == 1 and not ((is_square and is_normalised) or (low.min() >= 0 and is_framed)):
        return None
    if (pixels := _pixel_range(low, high, is_normalised)) is None:
        return None
    return TensorBaseline(name=name, kind=TensorKind.PICTURE, axis=axis, pixels=pixels)


def _pixel_range(low: Array, high: Array, is_normalised: bool) -> Pixels | None:
    for black, white in _PIXEL_RANGES:
        span = np.subtract(white, black)
        if len(black) not in (1, len(low)) or (is_normalised and span.min() >= 255):
            continue
        if (low >= black - 0.01 * span).all() and (high <= white + 0.01 * span).all():
            return Pixels(tuple(map(float, black)), tuple(map(float, white)))
    if not 0 < high.max() - low.min() < np.inf:
        return None
    # The ends are rounded outwards, since each may belong to one sample.
    step = 2 ** np.floor(np.log2((high.max() - low.min()) / 8))
    ends = np.floor(low.min() / step) * step, np.ceil(high.max() / step) * step
    return Pixels((float(ends[0]),), (float(ends[1]),))


def _is_audio(arrays: Sequence[Array]) -> bool:
    """Whether the rows are long waves around zero, in one or two channels."""
    first = arrays[0]
    is_wave = first.dtype.kind == "f" or first.dtype == np.int16
    if not is_wave or first.shape[-1] < _SHORTEST_WAVE or max(first.shape[1:-1], default=1) > 2:
        return False
    waves = [each.reshape(-1, each.shape[-1])[0].astype(np.float64) for each in arrays]
    waves = [wave for wave in waves if np.isfinite(wave).all() and wave.std()]
    offsets = [abs(wave.mean()) / wave.std() for wave in waves]
    smoothness = [1 - np.diff(wave).var() / wave.var() / 2 for wave in waves]
    return bool(waves and np.median(offsets) < 0.2 and np.median(smoothness) >= _SMOOTH)
