"""Runs in a child process: loads one candidate, checks it, and times it when asked."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from sdk.accuracy.golden import judge_golden, read_tensors
from sdk.bench.stopwatch import time_calls, yield_to_apps
from sdk.bundle.manifest import Variant
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes import open_runner
from sdk.runtimes.base import Launch, Runner
from sdk.store import ExampleShapes

_runner: Runner
_feeds: Tensors


def load(launch: Launch, judged: tuple[TensorSpec, ...], inputs: Path) -> ExampleShapes:
    global _runner, _feeds
    yield_to_apps()
    golden = read_tensors(inputs)
    shapes = {name: tuple(dict.fromkeys(row[name].shape for row in golden)) for name in golden[0]}
    outputs = {spec.name: spec for spec in (*judged, *launch.outputs)}
    _runner = open_runner(replace(launch, outputs=tuple(outputs.values()), example_shapes=shapes))
    by_size = sorted(golden, key=lambda row: sum(array.size for array in row.values()))
    _feeds = by_size[len(by_size) // 2]
    return shapes


def check(variant: Variant, inputs: Path, outputs: Path) -> tuple[float, str | None, float | None]:
    """Signal to noise on the golden inputs, why that is too low, and the provider's graph share."""
    answers = [_runner.run(feeds) for feeds in read_tensors(inputs)]
    verdict = judge_golden(read_tensors(outputs), answers, variant)
    return verdict.snr_db, verdict.reason, _runner.graph_share(_feeds)


def time_round(seconds: float) -> tuple[float, float, float]:
    """The median and the quickest call in milliseconds, and the processor seconds spent."""
    cpu_before = time.process_time()
    calls = time_calls(partial(_runner.run, _feeds), seconds)
    _wait_until_quiet()
    return 1000 * median(calls), 1000 * min(calls), time.process_time() - cpu_before


def _wait_until_quiet() -> None:
    """Runtimes keep their threads spinning after a call, which would slow the next candidate."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
