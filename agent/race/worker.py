"""Runs in a child process: loads a candidate, checks it, and times it when asked.

Each function's first argument is the candidate's number of threads, which tells it from the others
that are loaded here.
"""

from __future__ import annotations

import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Iterator, NamedTuple, Sequence

from msgspec.structs import replace

from sdk.accuracy.replay.golden import (
    GoldenVerdict,
    input_shapes,
    judge_golden,
    read_inputs,
    read_tensors,
)
from sdk.accuracy.replay.verdict import Answers
from sdk.base.process import DiskFullError, is_disk_full
from sdk.bench.feeds import distinct_shapes, typical
from sdk.bench.stopwatch import time_calls, yield_to_apps
from sdk.bundle.golden import Golden
from sdk.bundle.manifest import Variant
from sdk.errors import EdgeError
from sdk.interface import Tensors, describe_sizes
from sdk.runtimes import compile_cache
from sdk.runtimes.backends import find_backend, import_runtime, open_runner
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.store.reader import ExampleShapes

# A load that takes less processor time is not worth a second copy on the disk.
_QUICK_LOAD_SECONDS = 0.03
# The first two golden inputs are the smallest and the largest.
_FEWEST_INPUTS = 2
# The same kernels have passed here already, with another number of threads.
_OTHER_THREADS_SECONDS = 2.0


class _Replay(NamedTuple):
    variant: Variant
    golden: Golden
    inputs: Path
    answers: Path
    seconds: float

    def judge(self, runner: Runner) -> GoldenVerdict:
        inputs = read_inputs(self.inputs)
        if self.golden.replay is None:
            actual = [runner.run(feeds) for feeds in inputs]
            return judge_golden(read_tensors(self.answers), actual, self.variant)
        return Answers.read(self.answers).judge(self._in_time(runner, inputs), self.variant)

    def _in_time(self, runner: Runner, inputs: Sequence[Tensors]) -> Iterator[Tensors]:
        began = time.monotonic()
        for done, feeds in enumerate(inputs, 1):
            yield runner.run(feeds)
            if done >= _FEWEST_INPUTS and time.monotonic() - began > self.seconds:
                return


class _Loaded(NamedTuple):
    runner_config: RunnerConfig
    replay: _Replay
    feeds: Tensors
    runner: Runner
    load_seconds: float


_loaded: dict[int, _Loaded] = {}
_passed: set[int] = set()


def load(
    threads: int,
    config: RunnerConfig,
    variant: Variant,
    golden: Golden,
    inputs: Path,
    answers: Path,
    seconds: float,
) -> tuple[ExampleShapes, str]:
    """Load a candidate. Return the golden inputs' shapes, and a description of the timed one."""
    yield_to_apps()
    feeds = read_inputs(inputs)
    shapes = distinct_shapes(input_shapes(feeds))
    for name, more in config.example_shapes.items():
        shapes[name] = tuple(dict.fromkeys((*shapes[name], *more)))
    specs = tuple({spec.name: spec for spec in (*golden.judged, *config.outputs)}.values())
    config = replace(config, outputs=specs, example_shapes=shapes, cached_graph="ignore")
    if (backend := find_backend(config.runtime, config.provider)).caches_graph:
        import_runtime(backend)
    replay = _Replay(variant, golden, inputs, answers, seconds)
    _loaded[threads] = _Loaded(config, replay, typical(feeds)[0], *_open_timed(config))
    return shapes, describe_sizes(_loaded[threads].feeds)


def unload(threads: int) -> None:
    if threads in _loaded:
        _loaded.pop(threads).runner.close()


def check(threads: int) -> tuple[float, str | None, float | None]:
    """Signal to noise on the golden inputs, why that is too low, and the provider's graph share."""
    loaded = _loaded[threads]
    replay = loaded.replay._replace(seconds=_OTHER_THREADS_SECONDS) if _passed else loaded.replay
    verdict = replay.judge(loaded.runner)
    if verdict.reason is None:
        _passed.add(threads)
    return verdict.snr_db, verdict.reason, loaded.runner.graph_share(loaded.feeds)


def time_round(threads: int, seconds: float) -> tuple[float, float, float, float]:
    """Time one round of calls.

    Return the median call, the quickest call and the processor time of one call, all in ms, and
    then the processor seconds of the whole round.
    """
    loaded = _loaded[threads]
    cpu_before, before = time.process_time(), time.perf_counter()
    calls = time_calls(partial(loaded.runner.run, loaded.feeds), seconds)
    cores_used = (time.process_time() - cpu_before) / (time.perf_counter() - before)
    _wait_until_quiet()
    cost_ms = 1000 * cores_used * fmean(calls)
    return 1000 * median(calls), 1000 * min(calls), cost_ms, time.process_time() - cpu_before


def finalize(threads: int, has_space: bool) -> str | None:
    """Unload the winner and cache its graph. Return why it is wrong after all, or None."""
    config, replay, _, runner, load_seconds = _loaded[threads]
    assert config.cache is not None
    # Apps get this configuration when their sizes differ from the samples'.
    general = [replace(config, example_shapes={})] if runner.is_specialised else []
    del runner
    unload(threads)
    compile_cache.discard(Path(config.cache), config.runtime)
    if has_space and load_seconds > _QUICK_LOAD_SECONDS:
        with suppress(EdgeError):
            if all(_cache_graph(each, replay, load_seconds) for each in (config, *general)):
                return None
        compile_cache.discard(Path(config.cache), config.runtime)
    return replay.judge(open_runner(general[0])).reason if general else None


def _cache_graph(config: RunnerConfig, replay: _Replay, plain_seconds: float) -> bool:
    """Cache the optimised graph. Return whether it loads, saves time and answers correctly."""
    open_runner(replace(config, cached_graph="write")).close()
    runner, seconds = _open_timed(replace(config, cached_graph="read"))
    with closing(runner):
        pays = runner.slow_start is None and seconds < plain_seconds
        return pays and replay.judge(runner).reason is None


def _open_timed(config: RunnerConfig) -> tuple[Runner, float]:
    before = time.process_time()
    try:
        return open_runner(config), time.process_time() - before
    except EdgeError as error:
        if is_disk_full(error.__cause__):  # It had no room for an engine.
            raise DiskFullError(str(error)) from error
        raise


def _wait_until_quiet() -> None:
    """Wait until the runtime's threads stop spinning, which would slow the next candidate."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
