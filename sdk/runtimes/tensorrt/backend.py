"""TensorRT 8.5 to 11, on cuda-python or pycuda. Takes an ONNX file or a serialized engine."""

from __future__ import annotations

import platform
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from sdk.base.files import replacing
from sdk.base.process import report_progress
from sdk.base.text import suggest
from sdk.errors import EdgeError, InferenceError
from sdk.hardware import fixes
from sdk.hardware.capability import Capability
from sdk.interface import Tensors
from sdk.runtimes.compile_cache import prepare_folder
from sdk.runtimes.forking import leak
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.runtimes.tensorrt import cuda, tf32
from sdk.runtimes.tensorrt.build import build
from sdk.runtimes.tensorrt.cache import EngineCache, not_built
from sdk.runtimes.tensorrt.cuda_drivers import Driver
from sdk.runtimes.tensorrt.engine import Engine
from sdk.runtimes.tensorrt.library import Library, load_library
from sdk.runtimes.tensorrt.profiles import Examples, describe


class TensorRtRunner(Runner):
    def __init__(self, config: RunnerConfig) -> None:
        library = load_library()
        self._gpu = cuda.start()
        self._lock = threading.Lock()
        with cuda.current(self._gpu), tf32.users_setting():
            try:
                self._engine = _open_engine(library, self._gpu, config)
            except OSError as cause:
                raise InferenceError(f"TensorRT cannot load the model: {cause}.") from cause
        self._release = weakref.finalize(self, _release, self._engine, self._gpu, self._lock)
        self.inputs = config.inputs or self._engine.inputs
        self.outputs = config.outputs or self._engine.outputs
        for kind, needed, held in (
            ("output", self.outputs, self._engine.outputs),
            ("input", self._engine.inputs, self.inputs),
        ):
            names = [spec.name for spec in held]
            for name in (spec.name for spec in needed if spec.name not in names):
                self.close()
                raise InferenceError(f"The model has no {kind} {name!r}. {suggest(name, names)}")

    def run(self, feeds: Tensors) -> Tensors:
        cuda.claim.make()  # Before the lock, which a fork may have copied while it was held.
        with self._lock, cuda.current(self._gpu):
            return self._engine.run(feeds, self.outputs)

    def close(self) -> None:
        self._release()


def open_runner(config: RunnerConfig) -> Runner:
    return TensorRtRunner(config)


def probe(provider: str) -> Capability:
    """Starts CUDA and TensorRT and copies through the GPU; a build would take too long here."""
    version = None
    try:
        library = load_library()
        version = library.version
        gpu = cuda.start()
        with cuda.current(gpu):
            library.runtime()
            _copy_through(gpu)
    except EdgeError as error:
        return fixes.unavailable("tensorrt", provider, error, version)
    # Later parsers have no one ceiling: they take any opset, operator by operator.
    max_opset = 17 if version.startswith("8.") else None
    return Capability("tensorrt", provider, True, version, gpu.name, max_opset=max_opset)


def build_file(path: str, output: str, precision: str, examples: Examples) -> str:
    """Write the engine of an ONNX file, once it loads. Returns the input shapes that it takes."""
    library, gpu = load_library(), cuda.start()
    with cuda.current(gpu):
        built = build(library, gpu, path, precision, examples, report_progress)
        engine = Engine(library, gpu, built.engine)
        engine.release()
    with replacing(Path(output)) as file:
        file.write(built.engine)
    return describe(engine.profile)


def _copy_through(gpu: Driver) -> None:
    stream, memory = gpu.new_stream(), gpu.allocate(4)
    try:
        for fill, copy in ((7, gpu.upload), (0, gpu.download)):
            memory.host[:] = fill
            copy(memory, 4, stream)
            gpu.synchronize(stream)
        if (memory.host != 7).any():
            raise InferenceError("The GPU's memory does not return what was written to it.")
    finally:
        gpu.free(memory)
        gpu.free_stream(stream)
        del stream


def _open_engine(library: Library, gpu: Driver, config: RunnerConfig) -> Engine:
    serialized = _read_engine(Path(config.path))
    if serialized is not None:
        return Engine(library, gpu, serialized)
    what = f"TensorRT {library.version} on {gpu.name}"
    cache = None
    if config.cache is not None:
        identity = f"{what} {gpu.compute_capability} {platform.machine()}"
        cache = EngineCache(Path(config.cache), config, identity)
        for serialized in cache.engines():
            with suppress(InferenceError):  # Stale after all, as when only CUDA was upgraded.
                return Engine(library, gpu, serialized)
    if not config.may_compile:
        raise not_built(what)
    if config.cache is not None:
        prepare_folder(Path(config.cache))
    timings = cache.timings() if cache else b""
    built = build(
        library, gpu, config.path, config.precision, config.example_shapes, report_progress, timings
    )
    if cache:
        cache.save(*built)
    return Engine(library, gpu, built.engine)


def _read_engine(path: Path) -> memoryview | None:
    """The engine in the file, or None if it is an ONNX model."""
    with path.open("rb") as file:
        head = file.read(6)
        # Ultralytics puts its metadata first: a length, then JSON.
        skip = 4 + int.from_bytes(head[:4], "little") if head[3:] == b'\0{"' else 0
        if head[:1] == b"\x08" and not skip:  # An ONNX file opens with its IR version.
            return None
        file.seek(skip)
        data = file.read()
    if not data:
        raise InferenceError(f"{path} is empty, or cut short. Copy it again.")
    return memoryview(data)


def _release(engine: Engine, gpu: Driver, lock: threading.Lock) -> None:
    # At exit a daemon thread may still be running the model, and a fork must not touch CUDA.
    if cuda.claim.inherited or not lock.acquire(timeout=5):
        leak(engine)
        return
    try:
        with suppress(EdgeError), cuda.current(gpu):  # After a GPU fault, nothing can be freed.
            engine.release()
    finally:
        lock.release()
