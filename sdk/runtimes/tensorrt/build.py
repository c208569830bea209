"""Builds a TensorRT engine from an ONNX file, in the precision that the file's own types give."""

from __future__ import annotations

import threading
import time
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple

from sdk.base.progress import Progress
from sdk.base.text import one_line
from sdk.errors import InferenceError
from sdk.limits import GIB
from sdk.runtimes.tensorrt.cuda_drivers import Driver
from sdk.runtimes.tensorrt.library import Library
from sdk.runtimes.tensorrt.precision import is_strongly_typed, keep_float_types
from sdk.runtimes.tensorrt.profiles import Examples, Profile, describe, plan_profiles

PROGRESS_SECONDS = 5.0


class Built(NamedTuple):
    engine: memoryview
    # TensorRT's kernel timings. Given to a later build, they spare it most of its work.
    timings: bytes


def build(
    library: Library,
    gpu: Driver,
    path: str,
    precision: str,
    examples: Examples,
    progress: Progress,
    timings: bytes = b"",
) -> Built:
    """Build an engine, which takes minutes on a board. The GPU's context must be current."""
    trt, builder = library.api, library.builder()
    network = builder.create_network(_network_flags(trt))
    parser = trt.OnnxParser(network, library.logger)  # It owns the weights: keep it to the end.
    if not parser.parse_from_file(path):
        faults = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        subject = f"TensorRT {library.version} cannot read the model"
        raise (
            InferenceError(f"{subject}: {one_line(faults)}") if faults else library.failure(subject)
        )
    if precision == "fp16":
        keep_float_types(trt, network)
    title = f"building the {precision} TensorRT engine"
    profiles = plan_profiles(_input_shapes(network), examples)
    for profile in profiles:
        config = _configure(trt, builder, gpu, precision, profile)
        cache = config.create_timing_cache(timings)
        if cache is None or not config.set_timing_cache(cache, False):
            cache = config.create_timing_cache(b"")
            config.set_timing_cache(cache, False)
        library.forget_errors()
        with _reporting(
            trt, config, f"{title} for {describe(profile)}" if profile else title, progress
        ):
            engine = builder.build_serialized_network(network, config)
        timings = bytes(memoryview(cache.serialize()))
        if engine is not None:
            return Built(memoryview(engine), timings)
    raise library.failure(f"TensorRT {library.version} cannot build the model")


def _network_flags(trt: Any) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    return 1 << int(flags.STRONGLY_TYPED if is_strongly_typed(trt) else flags.EXPLICIT_BATCH)


def _input_shapes(network: Any) -> dict[str, tuple[int, ...]]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in inputs:
        if tensor.is_shape_tensor:
            raise InferenceError(
                f"The values of input {tensor.name!r} decide a shape, which TensorRT must know in "
                "advance. Export the model with that input as a constant."
            )
    return {tensor.name: tuple(tensor.shape) for tensor in inputs}


def _configure(trt: Any, builder: Any, gpu: Driver, precision: str, profile: Profile) -> Any:
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes(gpu.memory_bytes))
    # On by default, and only as exact as fp16. An fp16 or int8 file keeps some layers in fp32 too.
    config.clear_flag(trt.BuilderFlag.TF32)
    if precision != "fp32" and not is_strongly_typed(trt):
        config.set_flag(trt.BuilderFlag.FP16 if precision == "fp16" else trt.BuilderFlag.INT8)
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    if profile:
        shapes = builder.create_optimization_profile()
        for name, span in profile.items():
            shapes.set_shape(name, *span)
        config.add_optimization_profile(shapes)
    return config


def workspace_bytes(memory_bytes: int) -> int:
    """Return the builder's memory limit. The default would take all of a Jetson's memory."""
    return min(memory_bytes // 4, 4 * GIB)


@contextmanager
def _reporting(trt: Any, config: Any, title: str, progress: Progress) -> Iterator[None]:
    phases: dict[str, tuple[int, int]] = {}
    if hasattr(trt, "IProgressMonitor"):
        monitor = config.progress_monitor = _monitor(trt, phases)  # noqa: F841 - must outlive it
    done, started = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            steps = [f"{name} {at}/{total}" for name, (at, total) in phases.copy().items()]
            progress(", ".join([f"{title}: {time.monotonic() - started:.0f} s", *steps[:2]]))

    progress(title)
    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _monitor(trt: Any, phases: dict[str, tuple[int, int]]) -> Any:
    """Keeps in `phases` the steps done and due of each running phase, outermost first."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = (0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            phases[phase_name] = (step + 1, phases.get(phase_name, (0, 0))[1])
            return True

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

    return Monitor()
