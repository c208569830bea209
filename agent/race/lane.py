"""Runs in a child process: loads one candidate, checks it, and times it when asked."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace

from sdk.accuracy.golden import GoldenVerdict, judge_golden, read_tensors
from sdk.bench.stopwatch import time_calls, yield_to_apps
from sdk.bundle.manifest import Variant
from sdk.errors import EdgeError
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes import find_backend, import_runtime, kept, open_runner
from sdk.runtimes.base import Launch, Runner
from sdk.store import ExampleShapes

# A load that takes less processor time is not worth a second copy on the disk.
_QUICK_LOAD_SECONDS = 0.03

_launch: Launch
_runner: Runner
_feeds: Tensors
_load_seconds: float


def load(launch: Launch, judged: tuple[TensorSpec, ...], inputs: Path) -> ExampleShapes:
    global _launch, _runner, _feeds, _load_seconds
    yield_to_apps()
    golden = read_tensors(inputs)
    shapes = {name: tuple(dict.fromkeys(row[name].shape for row in golden)) for name in golden[0]}
    outputs = {spec.name: spec for spec in (*judged, *launch.outputs)}
    _launch = replace(
        launch, outputs=tuple(outputs.values()), example_shapes=shapes, kept_graph="ignore"
    )
    if (backend := find_backend(launch.runtime, launch.provider)).keeps:
        import_runtime(backend)
    _runner, _load_seconds = _open_timed(_launch)
    by_size = sorted(golden, key=lambda row: sum(array.size for array in row.values()))
    _feeds = by_size[len(by_size) // 2]
    return shapes


def check(variant: Variant, inputs: Path, outputs: Path) -> tuple[float, str | None, float | None]:
    """Signal to noise on the golden inputs, why that is too low, and the provider's graph share."""
    verdict = _judge(_runner, variant, inputs, outputs)
    return verdict.snr_db, verdict.reason, _runner.graph_share(_feeds)


def time_round(seconds: float) -> tuple[float, float, float, float]:
    """In ms, the median call, the quickest, and a call's processor time; then all, in seconds."""
    cpu_before, before = time.process_time(), time.perf_counter()
    calls = time_calls(partial(_runner.run, _feeds), seconds)
    cores_used = (time.process_time() - cpu_before) / (time.perf_counter() - before)
    _wait_until_quiet()
    cost_ms = 1000 * cores_used * fmean(calls)
    return 1000 * median(calls), 1000 * min(calls), cost_ms, time.process_time() - cpu_before


def settle(variant: Variant, inputs: Path, outputs: Path, has_room: bool) -> str | None:
    """Make the winner ready for apps, or say why it is wrong after all. It ends the timing."""
    global _runner
    assert _launch.cache is not None
    cache = Path(_launch.cache)
    general = [replace(_launch, example_shapes={})] if _runner.is_specialised else []
    _runner.close()
    del _runner
    kept.discard(cache, _launch.runtime)
    if has_room and _load_seconds > _QUICK_LOAD_SECONDS:
        with suppress(EdgeError):
            if all(_keep(form, variant, inputs, outputs) for form in (_launch, *general)):
                return None
        kept.discard(cache, _launch.runtime)
    # Apps get this form when their sizes differ from the samples'.
    return _judge(open_runner(general[0]), variant, inputs, outputs).reason if general else None


def _keep(launch: Launch, variant: Variant, inputs: Path, outputs: Path) -> bool:
    """Keep the optimised graph. Whether it loads, answers rightly, and saves time."""
    open_runner(replace(launch, kept_graph="write")).close()
    runner, seconds = _open_timed(replace(launch, kept_graph="read"))
    with closing(runner):
        pays = runner.slow_start is None and seconds < _load_seconds
        return pays and _judge(runner, variant, inputs, outputs).reason is None


def _open_timed(launch: Launch) -> tuple[Runner, float]:
    before = time.process_time()
    return open_runner(launch), time.process_time() - before


def _judge(runner: Runner, variant: Variant, inputs: Path, outputs: Path) -> GoldenVerdict:
    answers = [runner.run(feeds) for feeds in read_tensors(inputs)]
    return judge_golden(read_tensors(outputs), answers, variant)


def _wait_until_quiet() -> None:
    """Runtimes keep their threads spinning after a call, which would slow the next candidate."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
