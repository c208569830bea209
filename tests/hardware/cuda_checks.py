"""Runs the TensorRT runner on a real NVIDIA GPU that has no TensorRT, under the TensorRT double.

    python -m tests.hardware.cuda_checks cuda-python pycuda

Streams, pinned memory, copies, contexts and their errors are real; the arithmetic is not. One check
fills the GPU's memory for a moment, so use a GPU that nothing else needs, and not a Jetson's.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from sdk.base.process import call_in_child
from sdk.checks import runner_checks
from sdk.checks.runner_checks import expect, feeds
from sdk.errors import BusyError, UnavailableError
from sdk.interface import TensorSpec
from sdk.runtimes.backends import find_backend, open_runner, probe
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.tensorrt import cuda
from tests.doubles.jetson import environment
from tests.tools import ROOT

BACKEND = find_backend("tensorrt", "tensorrt")
# The example is right on 89.75% of all test images, and on about as many of these.
EXAMPLE_ACCURACY = 0.88


def run_example(runtime, provider):
    """The accuracy of examples/fashion.onnx, and the median milliseconds for one image."""
    samples = np.load(ROOT / "examples/fashion.npz")
    images, labels = samples["image"], samples["labels"]
    config = RunnerConfig(
        path=str(ROOT / "examples/fashion.onnx"),
        runtime=runtime,
        provider=provider,
        threads=1,
        inputs=(TensorSpec("image", "float32", ("N", 1, 28, 28)),),
    )
    right, seconds = 0, []
    with closing(open_runner(config)) as runner:
        for image, label in zip(images, labels):
            started = time.perf_counter()
            scores = runner.run({"image": image[None]})["scores"]
            seconds.append(time.perf_counter() - started)
            right += int(scores.argmax() == label)
    accuracy = right / len(labels)
    assert accuracy >= EXAMPLE_ACCURACY, f"only {accuracy:.1%} of the images are right"
    return {"accuracy": accuracy, "p50_ms": round(1000 * statistics.median(seconds), 3)}


def driver_says(function, *arguments):
    value = ctypes.c_size_t()
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(value), *arguments) == 0
    return value.value


def free_bytes():
    with cuda.current(cuda.start()):
        return driver_says("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))


def buffers_are_pinned_and_given_back(config):
    gpu, before = cuda.start(), free_bytes()
    with cuda.current(gpu):
        memory = gpu.allocate(1 << 28)
        driver_says("cuMemHostGetFlags", ctypes.c_void_p(memory.host.ctypes.data))
        assert free_bytes() < before
        gpu.free(memory)
    for _ in range(200):
        open_runner(config).run(feeds(0, 8))
    assert free_bytes() == before
    assert driver_says("cuCtxGetCurrent") == 0, "a context was left on the thread"


def a_full_gpu_is_busy_until_it_has_room(config):
    import real_gpu

    with closing(open_runner(config)) as runner:
        hogs = []
        with cuda.current(cuda.start()):
            for power in (30, 25, 20, 15, 9):
                with suppress(real_gpu.Refused):
                    while len(hogs) < 100_000:
                        hogs.append(real_gpu.allocate(1 << power))
        for attempt in (lambda: runner.run(feeds(0, 8)), lambda: open_runner(config)):
            with pytest.raises(BusyError):
                attempt()
        assert call_in_child(probe, "tensorrt", "tensorrt", timeout=60).busy
        with cuda.current(cuda.start()):
            for address in hogs:
                real_gpu.free(address)
        expect(config, runner.run(feeds(0, 8)), 0, 8)


def refused_in_a_fork(*attempts):
    if os.fork() == 0:
        for attempt in attempts:
            with pytest.raises(UnavailableError, match="spawn"):
                attempt()
        sys.exit()
    assert os.wait()[1] == 0


def main(binding, folder):
    if binding == "pycuda":
        sys.modules["cuda"] = None
    configs = {
        variant: runner_checks.pair_config(BACKEND, variant, folder / variant)
        for variant in BACKEND.variants
    }
    config = configs["onnx-fp32"]
    ctypes.CDLL("libcuda.so.1").cuInit(0)  # As another library would have.
    refused_in_a_fork(lambda: open_runner(config))
    print(probe("tensorrt", "tensorrt"), type(cuda.start()).__name__)
    work = [
        (check, configs[name]) for name in configs for check in runner_checks.checks(BACKEND, name)
    ]
    work += [(buffers_are_pinned_and_given_back, config)]
    work += [(a_full_gpu_is_busy_until_it_has_room, config)]
    for check, given in work:
        check(given)
    print(f"{len(work)} checks passed;", run_example("tensorrt", "tensorrt"), flush=True)
    runner = open_runner(config)
    refused_in_a_fork(lambda: runner.run(feeds(0, 1)), lambda: open_runner(config))
    expect(config, runner.run(feeds(0, 1)), 0, 1)
    return runner  # Left open: the exit must be clean all the same.


if __name__ == "__main__" and "DOUBLE_TENSORRT" in os.environ:
    left_open = main(sys.argv[1], Path(sys.argv[2]))
elif __name__ == "__main__":
    env = {**os.environ, **environment(cuda="real", favour_fp16=False)}
    for name in sys.argv[1:] or ["cuda-python"]:
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "tests.hardware.cuda_checks", name, scratch]
            subprocess.run(command, env=env, check=True, timeout=300)
        print(f"{name}: all passed", flush=True)
