"""Runs in a child process of its own: loads one candidate, and times it."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sdk.accuracy.replay.golden import input_shapes, read_inputs
from sdk.bench import feeds
from sdk.bench.results import BenchSweep, Timing
from sdk.bench.stopwatch import rounded, time_row, yield_to_apps
from sdk.errors import InputError
from sdk.hardware.sysfs import read_text
from sdk.interface import Tensors, describe_sizes
from sdk.limits import KIB
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import Runner, RunnerConfig

# A float, and its places in the list of durations and in the sorted copy.
_BYTES_PER_CALL = 48
_runner: Runner
_feeds: list[Tensors]


def load(config: RunnerConfig, inputs: Path, sweep: BenchSweep, timing: Timing) -> Timing:
    """Load a candidate. Raises `InputError` if the model cannot take `timing.batch`."""
    global _runner, _feeds
    yield_to_apps()
    with suppress(OSError):  # If memory runs out, the kernel kills this process, not an app.
        Path("/proc/self/oom_score_adj").write_text("1000")
    samples = read_inputs(inputs)
    seen = input_shapes(samples)
    samples = feeds.typical(samples)
    base = feeds.shapes_of(samples[0], sweep.shapes)
    shapes = feeds.with_batch(config.inputs, base, timing.batch)
    _feeds = feeds.fitted(samples, shapes)
    # The deployed engine serves the shapes that it was built for; one more serves all the others.
    if shapes not in seen:
        seen = [base]
        for batch in sweep.batches:
            with suppress(InputError):
                seen.append(feeds.with_batch(config.inputs, base, batch))
    examples = feeds.distinct_shapes(seen)
    del samples
    began = time.perf_counter()
    _runner = open_runner(replace(config, example_shapes=examples, may_compile=True))
    load_ms = rounded(1000 * (time.perf_counter() - began))
    _runner.run(_feeds[0])
    batch = feeds.batch_of(config.inputs, shapes)
    return replace(timing, batch=batch, timed_on=describe_sizes(_feeds[0]), load_ms=load_ms)


def measure(timing: Timing, seconds: float) -> tuple[Timing, float]:
    """Time the loaded candidate, and return its row and the processor seconds used."""
    peak = _peak_memory()
    timing, cpu_seconds = time_row(timing, [partial(_runner.run, each) for each in _feeds], seconds)
    if (after := _peak_memory()) is not None and peak is not None:
        # What the timing itself took is not the model's.
        peak = max(peak, after - _BYTES_PER_CALL * (timing.calls or 0))
    return replace(timing, peak_memory_bytes=peak), cpu_seconds


def graph_share() -> float | None:
    return _runner.graph_share(_feeds[0])


def _peak_memory() -> int | None:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `getrusage` would count what the parent held when it started this process.
    for line in read_text(Path("/proc/self/status"), 8 * KIB).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * KIB
    return None
