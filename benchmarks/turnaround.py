"""How long the host makes people wait: `edge --help`, deploying again, and many samples."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.models import MODELS
from benchmarks.report import Row, at_most, print_report
from benchmarks.scratch import scratch_home
from sdk.base.process import python_command
from sdk.limits import MIB

_FEW_SAMPLES = 60


class Cost(NamedTuple):
    seconds: float
    # The most that the command and its children held at once.
    mebibytes: float


def edge(*arguments: object) -> Cost:
    command = python_command("host_tools.cli.main", *map(str, arguments))
    with tempfile.TemporaryFile("w+") as said:
        began, peak = time.monotonic(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=said)
        for turn in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
            with contextlib.suppress(psutil.Error):  # One of them has just ended.
                if turn % 20 == 0:  # Listing them is slow, and would take time from the command.
                    family = (process, *process.children(recursive=True))
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.025)
        if process.returncode:
            said.seek(0)
            raise SystemExit(said.read())
    return Cost(time.monotonic() - began, peak / MIB)


def help_seconds() -> Row:
    command, seconds = python_command("host_tools.cli.main", "--help"), []
    for _ in range(9):
        began = time.monotonic()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.monotonic() - began)
    return at_most("`edge --help`, median of 9", statistics.median(seconds), 0.3, "{:.2f} s")


def deploying_again() -> Iterator[Row]:
    workload = MODELS["resnet18"]()
    changes = {
        "unchanged": (),
        "with another `--max-drop`": ("--max-drop", 2),
        "with another `--meta`": ("--meta", "site=north"),
    }
    with scratch_home() as folder:
        os.environ["EDGE_CACHE"] = str(folder / "cache")
        deploy = ("deploy", workload.path, "--samples", workload.samples)
        yield Row("ResNet-18, first deployment", "", f"{edge(*deploy).seconds:.1f} s")
        for what, change in changes.items():
            seconds = edge(*deploy, *change).seconds
            yield at_most(f"ResNet-18 again, {what}", seconds, 10, "{:.1f} s")


def ten_times_the_samples() -> Iterator[Row]:
    workload = MODELS["resnet18"]()
    [name] = workload.feeds
    with scratch_home() as folder, np.load(workload.samples) as archive:
        rows = archive[name]

        def build(count: int) -> Cost:
            samples = Path(folder, "samples.npz")
            np.savez(samples, **{name: rows[np.arange(count) % len(rows)]})
            # Named, so that both builds make the same variants whatever their verdicts.
            variants = ("--variant", "onnx-fp32", "--variant", "onnx-int8")
            options = ("--samples", samples, *variants, "--no-cache")
            return edge("build", workload.path, *options, "-o", folder / "model.edge")

        few, many = build(_FEW_SAMPLES), build(10 * _FEW_SAMPLES)
    what = f"ResNet-18, {10 * _FEW_SAMPLES} samples against {_FEW_SAMPLES}"
    times = f"{many.seconds:.0f} s and {few.seconds:.0f} s"
    yield at_most(f"{what}: build time ({times})", many.seconds / few.seconds, 10)
    sizes = f"{many.mebibytes:.0f} and {few.mebibytes:.0f} MiB"
    yield at_most(f"{what}: peak memory ({sizes})", many.mebibytes / few.mebibytes, 1.1)


def rows() -> Iterator[Row]:
    yield help_seconds()
    yield from deploying_again()
    yield from ten_times_the_samples()


if __name__ == "__main__":
    sys.exit(0 if print_report("Turnaround", rows()) else 1)
