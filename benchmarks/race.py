"""Whether the short race picks what long timing would, and what its settings save."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

import host_tools
from agent.job import Job
from agent.race.probe import probe_all
from agent.race.racer import Racer
from benchmarks.models import MODELS, Workload
from benchmarks.report import Row, print_report, time_interleaved
from sdk.accuracy.replay.golden import read_inputs
from sdk.base.paths import local_store
from sdk.bench.candidates import list_candidates
from sdk.bench.feeds import typical
from sdk.hardware.cpus import allowed_cpus
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.ort.session import import_runtime
from sdk.runtimes.runner import RunnerConfig
from sdk.store.race_results import Candidate
from sdk.store.reader import Store

# Small, so that twenty races take two minutes. Compiling the classifier's int8 would double that.
RACED = {"fashion": [], "ppocr-cls": ["onnx-fp32"]}
LOADED = ("ppocr-cls", "resnet18", "minilm")
WITHIN, SHARE_OF_RUNS = 0.05, 0.95
FRAME_SECONDS = 1 / 30

CandidateKey = tuple[str, str, str, int]


def key_of(candidate: Candidate) -> CandidateKey:
    assert candidate.runtime and candidate.provider and candidate.threads
    return candidate.variant, candidate.runtime, candidate.provider, candidate.threads


def losses(name: str, runs: int) -> tuple[list[float], Row]:
    """How much slower each race's choice is than the best candidate, both by long timing."""
    workload, store = MODELS[name](), Store(local_store())
    host_tools.deploy(workload.path, name=name, samples=workload.samples, variants=RACED[name])
    pointer = store.pointer(name)
    assert pointer is not None
    release, manifest = pointer.active, store.manifest(pointer.active.version)
    specs = list_candidates(manifest, probe_all(Job()), None, allowed_cpus()).specs
    began = time.perf_counter()
    chosen = [Racer(Job(), store, manifest, 60).race(specs).candidates[0] for _ in range(runs)]
    seconds = (time.perf_counter() - began) / runs

    feeds = typical(read_inputs(store.blobs.path(manifest.golden.replayed_inputs)))[0]
    keys = {" ".join(map(str, key)): key for key in map(key_of, release.race.passing)}
    runners = {
        title: open_runner(store.runner_config(manifest, *key, release.example_shapes))
        for title, key in keys.items()
    }
    calls = {title: partial(runner.run, feeds) for title, runner in runners.items()}
    timings = time_interleaved(calls, rounds=12, turn_seconds=0.15)
    best = max(timings, key=lambda title: timings[title].speedup)
    speedups = {keys[title]: timing.speedup for title, timing in timings.items()}
    lost = [timings[best].speedup / speedups[key_of(each)] - 1 for each in chosen]
    measured = f"{seconds:.1f} s a race; the best is {best}; the worst choice lost {max(lost):.1%}"
    return lost, Row(f"{name}, {len(specs)} candidates", "", measured)


def choices(runs: int) -> Iterator[Row]:
    lost = []
    for name in RACED:
        each, row = losses(name, runs // len(RACED))
        lost += each
        yield row
    close = sum(loss <= WITHIN for loss in lost)
    what = f"The race's choice is within {WITHIN:.0%} of the best (a tie may give away 2% to 4%)"
    yield Row(what, "19 of 20 runs", f"{close} of {len(lost)}", close >= SHARE_OF_RUNS * len(lost))


def runner_config_of(workload: Workload, runtime: str) -> RunnerConfig:
    feeds = workload.feeds
    return RunnerConfig(
        path=str(workload.path),
        runtime=runtime,
        provider="cpu",
        threads=allowed_cpus(),
        inputs=tuple(TensorSpec(name, array.dtype.name, None) for name, array in feeds.items()),
        example_shapes={name: (array.shape,) for name, array in feeds.items()},
    )


def load_times(folder: Path) -> Iterator[Row]:
    runtimes = [each for each in ("onnxruntime", "openvino") if probe(each, "cpu").available]
    for name in LOADED:
        for runtime in runtimes:
            config = replace(runner_config_of(MODELS[name](), runtime), cache=str(folder / name))
            open_runner(replace(config, cached_graph="write")).close()
            if problem := open_runner(config).slow_start:
                raise SystemExit(problem)
            loads = {
                use: partial(open_runner, replace(config, cached_graph=use))
                for use in ("ignore", "read")
            }
            plain, kept = time_interleaved(loads, rounds=3, turn_seconds=0, warm_up=False).values()
            measured = f"{plain.seconds * 1e3:.0f} ms plain, {kept.seconds * 1e3:.0f} ms kept"
            yield Row(f"Loading {name} on {runtime}, with the kept graph's hash", "", measured)


def per_frame(call: Callable[[], object]) -> str:
    before, times = time.process_time(), []
    for _ in range(45):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
        time.sleep(max(0, FRAME_SECONDS - times[-1]))
    cost = (time.process_time() - before) / len(times)
    return f"{statistics.median(times) * 1e3:.2f} ms, for {cost * 1e3:.1f} ms of processor time"


def spinning() -> Iterator[Row]:
    workload = MODELS["ppocr-cls"]()
    calls = {
        "a default session": partial(
            import_runtime().InferenceSession(workload.path).run, None, workload.feeds
        ),
        "our session": partial(
            open_runner(runner_config_of(workload, "onnxruntime")).run, workload.feeds
        ),
    }
    _, ours = time_interleaved(calls, rounds=8).values()
    yield Row("ppocr-cls without a pause, our session over a default", "", f"{ours.speedup:.2f}x")
    for title, call in calls.items():
        yield Row(f"ppocr-cls at 30 frames a second, {title}", "", per_frame(call))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="races in all")
    runs = max(parser.parse_args().runs, len(RACED))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EDGE_HOME"] = folder
        rows = [*choices(runs), *load_times(Path(folder)), *spinning()]
    return 0 if print_report("The race", rows) else 1


if __name__ == "__main__":
    sys.exit(main())
