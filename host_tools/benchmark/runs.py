"""Saves benchmark results in the host's history, and reads them back."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from host_tools.base.paths import PathLike
from host_tools.benchmark.results import BenchRun
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.formats import is_name
from sdk.errors import EdgeError, InputError
from sdk.runtimes.model_formats import MODEL_SUFFIXES


class Benchmark(Struct, frozen=True):
    runs: tuple[BenchRun, ...]

    @property
    def succeeded(self) -> bool:
        """Whether every run succeeded."""
        return all(run.succeeded for run in self.runs)

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file with one line for each timing."""
        from host_tools.benchmark.table import write_csv

        write_csv(self.runs, Path(path))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot latency against batch size in a .png, .svg or .pdf file."""
        from host_tools.benchmark.chart import draw_chart

        draw_chart(self.runs, Path(path))


def keep_runs(fleet: Fleet, runs: Sequence[BenchRun]) -> None:
    with open_history(fleet) as history:
        for run in runs:
            if run.timings:
                history.keep_benchmark(run.model, run.device, msgspec.json.encode(run).decode())


def bench_history(
    model: str | None = None, *, devices: Sequence[str] = (), last: int = 10
) -> Benchmark:
    """Return the `last` benchmark runs that this computer has kept, oldest first.

    Give `model` or `devices` to see only their runs. The runs of a model file are kept under the
    file's name. A release's name gives the runs of all its models.
    """
    if not 1 <= last < 2**63:
        raise InputError(f"--last is {last}. Give 1 or more.")
    if isinstance(devices, str):
        raise InputError(f"Give the devices as a list, such as [{devices!r}].")
    fleet = Fleet.open()
    with open_history(fleet) as history:
        label = label_of(Path(model)) if model and names_file(model) else model
        saved = history.benchmarks(label, devices, last)
    try:
        return Benchmark(tuple(msgspec.json.decode(run, type=BenchRun) for run in saved))
    except msgspec.DecodeError as cause:
        raise EdgeError(
            f"A run in {fleet.folder / 'history.sqlite'} is damaged: {cause}. "
            "Leave it out with --last or --device."
        ) from cause


def names_file(model: PathLike) -> bool:
    """Whether `model` is a file or folder, and not a name such as "yolo" or "ocr/rec"."""
    if not isinstance(model, str):
        return True
    has_suffix = model.lower().endswith((*MODEL_SUFFIXES, ".toml"))
    return has_suffix or (not is_name(model) and Path(model).exists())


def label_of(path: Path) -> str:
    """A file's name as valid text, whatever bytes the file system holds."""
    return os.fsencode(path.name).decode(errors="replace")
