"""Runs a float TFLite file on samples, and records what each of its tensors holds."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from host_tools.converters.int8.calibration.ranges import Range, least_squares
from host_tools.converters.tflite.graph import Graph
from sdk.errors import ConversionError
from sdk.interface import Array

# One sample in the file's own layout, by the names of its input tensors.
Feed = Mapping[str, Array]

_BINS = 1024
_SHARES_KEPT = np.linspace(1, 0.5, 33)


@dataclass(frozen=True)
class Channels:
    """A value for each position along a tensor's last axis."""

    low: Array
    high: Array
    mean: Array


def measure(graph: Graph, path: Path, feeds: Sequence[Feed]) -> dict[int, Channels]:
    seen: dict[int, Channels] = {}
    for index, values in _activations(graph, path, feeds):
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        low, high, share = rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0) / len(feeds)
        if not np.isfinite(high - low).all():
            raise ConversionError(
                f"The tensor '{graph.name(index)}' holds NaN or infinity on the samples, which "
                "int8 cannot represent. Check the samples, or use a float variant."
            )
        if known := seen.get(index):
            low, high = np.minimum(low, known.low), np.maximum(high, known.high)
            share = share + known.mean
        seen[index] = Channels(low, high, share)
    return seen


def spans(graph: Graph, path: Path, feeds: Sequence[Feed]) -> dict[int, float]:
    """Return the width that int8 would have to cover for each tensor, including zero."""
    ranges: dict[int, tuple[float, float]] = {}
    for index, values in _activations(graph, path, feeds):
        low, high = ranges.get(index, (0, 0))
        ranges[index] = min(low, float(values.min())), max(high, float(values.max()))
    return {index: high - low for index, (low, high) in ranges.items()}


def trim_outliers(
    graph: Graph, path: Path, feeds: Sequence[Feed], ranges: Mapping[int, Range]
) -> dict[int, Range]:
    """Narrow each range as far as finer steps gain more, in squared error, than clipping loses."""
    counts = {index: np.zeros(_BINS) for index in ranges}
    for index, values in _activations(graph, path, feeds):
        if index in ranges:
            low, high = ranges[index]
            bins = ((values.ravel() - low) * (_BINS / (high - low))).clip(0, _BINS - 1)
            counts[index] += np.bincount(bins.astype(np.intp), minlength=_BINS)
    return {
        index: least_squares(full, counts[index], _SHARES_KEPT, skip_zeros=False)
        for index, full in ranges.items()
    }


def _activations(graph: Graph, path: Path, feeds: Sequence[Feed]) -> Iterator[tuple[int, Array]]:
    from ai_edge_litert.interpreter import Interpreter

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that keeping every tensor takes memory.
        # Pass the content, since Windows cannot overwrite a file that is mapped.
        interpreter = Interpreter(
            model_content=path.read_bytes(), num_threads=1, experimental_preserve_all_tensors=True
        )
    interpreter.allocate_tensors()
    computed = [*graph.inputs, *(index for found in graph.operators for index in found.outputs)]
    floats = [index for index in computed if graph.dtype(index) == "float32"]
    for feed in feeds:
        interpreter.reset_all_variables()  # A fused LSTM keeps its state in them.
        for index in graph.inputs:
            array = np.asarray(feed[graph.name(index)], graph.dtype(index))
            interpreter.set_tensor(index, array.reshape(graph.shape(index)))
        interpreter.invoke()
        for index in floats:
            if (values := interpreter.get_tensor(index)).size:
                yield index, values
