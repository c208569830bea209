"""Adapts samples for the arguments of `forward` to the inputs of the model's export."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from host_tools.base.paths import PathLike
from host_tools.models.pytorch.base import ExportReport, SampleReader
from host_tools.samples.arrays import LABELS
from host_tools.samples.loading import Samples, load_samples
from host_tools.samples.options import SampleOptions, has_samples
from sdk.interface import Interface, TensorSpec


def sample_reader(options: SampleOptions, folder: Path) -> SampleReader | None:
    if not (has_samples(options) or options.get("set")):
        return None
    return lambda inputs: _read(options, inputs, folder).feeds


def samples_for(
    export: ExportReport, options: SampleOptions, folder: Path
) -> PathLike | Mapping[str, Any] | None:
    """Drop the numbers that became constants."""
    if not (has_samples(options) and export.fixed):
        return options.get("samples")
    own = [spec for spec in export.inputs if spec.name not in export.state]
    given = _read(options, [*own, *export.fixed], folder)
    columns = {spec.name: [feeds[spec.name] for feeds in given.feeds] for spec in own}
    return columns if given.labels is None else {**columns, LABELS: list(given.labels)}


def _read(options: SampleOptions, inputs: Sequence[TensorSpec], folder: Path) -> Samples:
    scratch = Path(tempfile.mkdtemp(dir=folder))
    return load_samples(options, Interface(tuple(inputs), ()), scratch)
