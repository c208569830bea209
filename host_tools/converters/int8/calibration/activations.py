"""Reads a float model's inner tensors, one sample at a time, so that memory stays flat."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from host_tools.graph.files.saving import save_model
from sdk.interface import Array, Tensors
from sdk.runtimes.backends import open_runner
from sdk.runtimes.ort.runner import OrtRunner
from sdk.runtimes.ort.session import open_session, session_options
from sdk.runtimes.runner import Runner, RunnerConfig


def open_model(
    model: ir.Model, folder: Path, settings: Mapping[str, str] | None = None, *, fused: bool = True
) -> Runner:
    """Open the model on one thread, so that the thread count cannot change a bundle's hash."""
    path = folder / "probed.onnx"
    save_model(model, path)
    config = RunnerConfig(
        path=str(path),
        runtime="onnxruntime",
        provider="cpu",
        threads=1,
        settings={**(settings or {})},
    )
    if fused:
        return open_runner(config)
    options = session_options(onnxruntime, config.threads, config.settings)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return OrtRunner(config, open_session(onnxruntime, config.path, options, [("cpu", {})]))


def watch(
    model: ir.Model,
    values: Iterable[ir.Value],
    samples: Sequence[Tensors],
    folder: Path,
    *,
    fused: bool = True,
) -> Iterator[dict[ir.Value, Array]]:
    """Yield, for each sample, what each of `values` holds. Unless `fused`, each node runs alone."""
    watched = list(dict.fromkeys(values))
    added = [value for value in watched if not (value.is_graph_output() or value.is_graph_input())]
    model.graph.outputs.extend(added)
    try:
        runner = open_model(model, folder, fused=fused)
    finally:
        for _ in added:
            model.graph.outputs.pop()
    for feeds in samples:
        tensors = {**feeds, **runner.run(feeds)}
        yield {value: tensors[value.name or ""] for value in watched}


def channel_peaks(
    model: ir.Model, values: Iterable[ir.Value], samples: Sequence[Tensors], folder: Path, axis: int
) -> dict[ir.Value, Array]:
    """Return the largest magnitude that each channel of `values` reaches."""
    peaks: dict[ir.Value, Array] = {}
    for tensors in watch(model, values, samples, folder):
        for value, array in tensors.items():
            others = tuple(other for other in range(array.ndim) if other != axis % array.ndim)
            peaks[value] = np.maximum(peaks.get(value, 0), np.abs(array).max(others, initial=0))
    return peaks


def spread(samples: Sequence[Tensors], most: int) -> Sequence[Tensors]:
    """Pick up to `most` samples at even steps, since they often come sorted by class."""
    return samples[:: -(-len(samples) // most) or 1]
