"""Adapts samples for the arguments of `forward` to the inputs of the model's export."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from host_tools.base.paths import PathLike
from host_tools.models.pytorch.base import ExportReport, SampleReader
from host_tools.samples.arrays import LABELS
from host_tools.samples.loading import Samples, load_samples
from host_tools.samples.options import SampleOptions, has_samples
from sdk.interface import Interface, TensorSpec
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig


def sample_reader(options: SampleOptions, folder: Path) -> SampleReader | None:
    if not (has_samples(options) or options.get("set")):
        return None
    return lambda inputs: _read(options, inputs, folder).feeds


def samples_for(
    export: ExportReport, options: SampleOptions, folder: Path
) -> PathLike | Mapping[str, Any] | None:
    """Drop the numbers that became constants, and add the state from running them in order."""
    if not has_samples(options) or not (export.state or export.fixed):
        return options.get("samples")
    own = [spec for spec in export.inputs if spec.name not in export.state]
    given = _read(options, [*own, *export.fixed], folder)
    rows = [{spec.name: feeds[spec.name] for spec in own} for feeds in given.feeds]
    if export.state:
        kinds, shapes = {x.name: x.dtype for x in export.inputs}, export.checked_shapes[0]
        state = {name: np.zeros(shapes[name], kinds[name]) for name in export.state}
        config = RunnerConfig(
            path=str(export.path), runtime="onnxruntime", provider="cpu", threads=1
        )
        with closing(open_runner(config)) as runner:
            for row in rows:
                row.update(state)
                outputs = runner.run(row)
                state = {name: outputs[f"{name}_out"] for name in state}
    columns = {spec.name: [row[spec.name] for row in rows] for spec in export.inputs}
    return columns if given.labels is None else {**columns, LABELS: list(given.labels)}


def _read(options: SampleOptions, inputs: Sequence[TensorSpec], folder: Path) -> Samples:
    scratch = Path(tempfile.mkdtemp(dir=folder))
    return load_samples(options, Interface(tuple(inputs), ()), scratch)
