"""Reduces one call to a few figures, the same way for samples and for live calls."""

from __future__ import annotations

import zlib
from typing import Callable, NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from sdk.accuracy.agreement import decision_of
from sdk.bundle.baseline import TensorBaseline, TensorKind
from sdk.bundle.reading import Rule
from sdk.drift.figures import CallSummary, TensorSummary
from sdk.drift.pictures import summarise_picture
from sdk.interface import Array, Tensors
from sdk.processing.boxes import CONFIDENT, find_boxes

_MOST_CLASSES = 16
_MOST_VALUES = 2**14
# A figure beyond this, or a NaN, comes from a mask or a missing value, and is left out.
_HUGE = 1e30


class _Call(NamedTuple):
    inputs: Tensors
    outputs: Tensors
    fingerprint: int = 0

    def side(self, tensor: TensorBaseline) -> Tensors:
        return self.outputs if tensor.is_output else self.inputs

    def values(self, tensor: TensorBaseline) -> Array:
        return self.side(tensor)[tensor.name]

    def one_of(self, batch: Array) -> Array:
        """One item stands for a batch, since a mean would vary less than single samples do."""
        return np.asarray(batch[self.fingerprint % len(batch)])


def summarise(tensors: Sequence[TensorBaseline], inputs: Tensors, outputs: Tensors) -> CallSummary:
    """Summarise each of `tensors`. One that the call lacks, or that is empty, has no figures."""
    call, fingerprint = _Call(inputs, outputs), 0
    for tensor in [each for each in tensors if not each.is_output] or tensors:
        values = call.side(tensor).get(tensor.name, np.zeros(0))
        is_text = values.dtype.kind in "OU"
        data = repr(values.tolist()).encode() if is_text else np.ascontiguousarray(values).data
        fingerprint = zlib.crc32(data, fingerprint)
    call = call._replace(fingerprint=fingerprint)
    with np.errstate(all="ignore"):
        return CallSummary(fingerprint, tuple(_summarise(call, each) for each in tensors))


def _summarise(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    read, values = _READERS.get(tensor.kind), call.side(tensor).get(tensor.name)
    # An empty list of boxes is an answer like any other.
    if read is None or values is None or not (values.size or tensor.kind == TensorKind.BOXES):
        return TensorSummary()
    # Where a model leaves the rank open, a call may lack an axis that the samples had.
    if values.ndim < -(tensor.axis or 0):
        return TensorSummary()
    summary = read(call, tensor)
    figures = {name: float(x) for name, x in summary.figures.items() if abs(x) < _HUGE}
    is_void = summary.figures and not figures
    return replace(summary, figures=figures, blank="nan" if is_void else summary.blank)


def _picture(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    values = call.values(tensor)
    if tensor.pixels is None or values.ndim < 3:
        return TensorSummary()
    planes = (
        values[..., None, :, :] if tensor.axis is None else np.moveaxis(values, tensor.axis, -3)
    )
    planes = call.one_of(planes.reshape(-1, *planes.shape[-3:]))
    fits = len(tensor.pixels.black) in (1, len(planes))
    return summarise_picture(planes, tensor.pixels) if fits else TensorSummary()


def _row(call: _Call, tensor: TensorBaseline) -> Array:
    values = np.atleast_1d(call.values(tensor))
    return call.one_of(values.reshape(-1, values.shape[-1]))


def _audio(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    wave = _row(call, tensor).astype(np.float64)
    loudness = float(wave.std())
    if not loudness:
        return TensorSummary({"loudness": 0}, blank="silent")
    steps = np.diff(wave, prepend=wave[0]).std()
    return TensorSummary({"loudness": loudness, "pitch": steps / loudness})


def _tokens(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    ids = _row(call, tensor)
    # Padding is a run of one token, at either end.
    for _ in range(2):
        if len(ids) > 1 and ids[0] == ids[1]:
            ids = ids[np.argmax([*(ids != ids[0]), True]) :]
        ids = ids[::-1]
    if not len(ids):
        return TensorSummary({"length": 0})
    # A vocabulary numbers its tokens roughly by script and by frequency.
    vocabulary = np.expm1(np.log1p(np.abs(ids.astype(np.float64))).mean())
    variety = len(np.unique(ids)) / len(ids)
    return TensorSummary({"length": len(ids), "variety": variety, "vocabulary": vocabulary})


def _text(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    return TensorSummary({"length": len(str(call.one_of(call.values(tensor).ravel())))})


def _columns(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    table = np.moveaxis(call.values(tensor), tensor.axis or -1, -1).astype(np.float64)
    item = call.one_of(table) if table.ndim > 1 else table
    means = item.reshape(-1, item.shape[-1]).mean(axis=0)
    figures = {f"column {number}": mean for number, mean in enumerate(means.tolist())}
    figures["missing"] = np.isnan(item).mean()
    if item.ndim > 1:  # In a series, such as a vibration, the mean may say nothing.
        spreads = item.reshape(-1, item.shape[-1]).std(axis=0).tolist()
        figures.update((f"spread {number}", spread) for number, spread in enumerate(spreads))
    return TensorSummary(figures)


def _values(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    values = call.values(tensor)
    values = (call.one_of(values) if values.ndim > 1 else values).ravel()
    # An odd step follows no power-of-two period of the layout.
    values = values[:: len(values) // _MOST_VALUES | 1].astype(np.float64)
    spread = {"spread": values.std()} if len(values) > 1 else {}
    return TensorSummary({"level": values.mean(), **spread})


def _classes(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    reading = tensor.reading
    assert reading is not None
    if reading.rule == Rule.RANKED:
        return TensorSummary(classes=_shares(_row(call, tensor)[:1]))
    decision = decision_of(reading)
    table = call.one_of(next(decision.tables([call.outputs])))
    table = table[:: len(table) // _MOST_VALUES | 1]
    if reading.rule == Rule.LABELS:
        chances = decision.probabilities(table)
        doubt, chosen = np.minimum(chances, 1 - chances).mean(), np.nonzero(chances > 0.5)[1]
        if not reading.positions:
            return TensorSummary({"doubt": doubt}, _shares(chosen, len(table)))
        figures = {"doubt": doubt, "coverage": len(chosen) / len(table)}
        return TensorSummary(figures, _shares(chosen) or None)
    if reading.rule == Rule.DECIDED:
        figures, chosen = {}, table[:, 0]
    else:
        figures = {"doubt": 1 - decision.probabilities(table).max(axis=1).mean()}
        chosen = table.argmax(axis=1)
    if reading.background is not None:
        chosen = chosen[chosen != reading.background]
        figures["coverage"] = len(chosen) / len(table)
    return TensorSummary(figures, _shares(chosen) or None)


def _boxes(call: _Call, tensor: TensorBaseline) -> TensorSummary:
    assert tensor.reading is not None and tensor.reading.head is not None
    images = list(find_boxes(tensor.reading.head, call.outputs, CONFIDENT, every_class=False))
    found = images[call.fingerprint % len(images)] if images else None
    if found is None or not len(objects := found.objects):
        return TensorSummary({"boxes": 0})
    figures = {"boxes": len(objects), "doubt": 1 - found.scores[objects].mean()}
    return TensorSummary(figures, _shares(found.classes[objects]))


def _shares(classes: Array, decisions: int = 0) -> dict[int, float]:
    """The commonest classes' shares of the `decisions`, which default to one for each entry."""
    numbers, counts = np.unique(classes, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
    return {int(numbers[i]): float(counts[i] / (decisions or len(classes))) for i in commonest}


_READERS: dict[str, Callable[[_Call, TensorBaseline], TensorSummary]] = {
    TensorKind.PICTURE: _picture,
    TensorKind.AUDIO: _audio,
    TensorKind.TOKENS: _tokens,
    TensorKind.TEXT: _text,
    TensorKind.COLUMNS: _columns,
    TensorKind.VALUES: _values,
    TensorKind.CLASSES: _classes,
    TensorKind.BOXES: _boxes,
}
