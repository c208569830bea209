"""Writes benchmarks as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import astuple

from host_tools.base.outputs import Kind, check_output, csv_cell, starts_with
from host_tools.benchmark.results import BenchRun
from sdk.base.files import write_atomically
from sdk.bench.results import Timing, TimingState
from sdk.errors import InputError
from sdk.runtimes.model_formats import MODEL_SUFFIXES

_RUN_COLUMNS = ("model", "version", "device", "time", "inputs", "shapes")
_HEADER = ",".join(_RUN_COLUMNS).encode()
_TABLE = Kind("table from `edge bench`", lambda path: starts_with(path, _HEADER))


def check_csv_path(path: Path, inputs: Iterable[object] = ()) -> None:
    if path.suffix.lower() in MODEL_SUFFIXES:
        raise InputError(f"{path} is a name for a model. Name a .csv file.")
    check_output(path, _TABLE, inputs, "--csv")


def write_csv(runs: Sequence[BenchRun], path: Path) -> None:
    check_csv_path(path)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_RUN_COLUMNS, *Timing.__struct_fields__])
    for run in runs:
        shapes = " ".join(_as_option(name, shape) for name, shape in run.shapes.items())
        about = (run.model, run.version, run.device, run.time.isoformat(), run.inputs, shapes)
        stopped = (
            [Timing(variant="", state=TimingState.FAILED, reason=run.error)] if run.error else []
        )
        for timing in (*run.timings, *stopped):
            writer.writerow(map(csv_cell, (*about, *astuple(timing))))
    write_atomically(path, text.getvalue().encode(errors="replace"))


def _as_option(name: str, shape: Sequence[int]) -> str:
    sizes = "x".join(map(str, shape))
    return f"{name}={sizes}" if name else sizes
