"""ONNX files on OpenVINO's CPU plugin, on x86-64 and 64-bit Arm."""

from __future__ import annotations

import io
import threading
from pathlib import Path
from typing import Any, Dict, Tuple

import numpy as np

from sdk.base.files import sha256_of_file
from sdk.base.formats import is_digest
from sdk.base.text import one_line, suggest
from sdk.errors import EdgeError, InferenceError, UnavailableError
from sdk.hardware import fixes
from sdk.hardware.capability import Capability
from sdk.hardware.packages import OPENVINO
from sdk.interface import Array, Tensors, TensorSpec
from sdk.runtimes.compile_cache import CompileCache
from sdk.runtimes.forking import ProcessClaim
from sdk.runtimes.openvino.library import import_runtime, is_installed
from sdk.runtimes.ort.probe import tiny_model
from sdk.runtimes.ort.session import OPENVINO_SETTINGS
from sdk.runtimes.runner import Runner, RunnerConfig, check_32_bits

__all__ = ["import_runtime", "open_runner", "probe"]

Shapes = Dict[str, Tuple[int, ...]]

# OpenVINO's names for the precisions in which it can compute an fp32 file.
_HINTS = {"bf16": "bf16", "fp16": "f16"}

# In a forked child it runs on one thread, and then hangs or aborts when it is unloaded.
_claim = ProcessClaim("OpenVINO")


class OpenVinoRunner(Runner):
    """Compiles for the samples' sizes if they all agree, since fixed sizes are much quicker.

    The first call of any other size compiles the model a second time, for all sizes.
    """

    def __init__(self, ov: Any, config: RunnerConfig) -> None:
        self._ov, self._config = ov, config
        # One call at a time: each takes all of the model's threads.
        self._lock = threading.Lock()
        self._usual = _usual_shapes(config)
        self._first: _Compiled | None = self._load(self._usual)
        self._general = None if self._usual else self._first
        self.inputs, self.outputs = self._first.inputs, self._first.outputs
        self.is_specialised = bool(self._usual)

    def run(self, feeds: Tensors) -> Tensors:
        _claim.make()
        with self._lock:
            if self._first is None:
                raise InferenceError("The model is closed. Load it again.")
            for name, shape in self._usual.items():
                if feeds[name].shape != shape:
                    self._general = self._general or self._load({}, late=True)
                    return self._general.run(feeds)
            return self._first.run(feeds)

    def close(self) -> None:
        if not _claim.inherited:
            self._first = self._general = None

    def _load(self, shapes: Shapes, late: bool = False) -> _Compiled:
        ov, config = self._ov, self._config
        core = ov.Core()
        settings = _settings(core, config)
        cache = CompileCache(config, ov.__version__, for_shapes=bool(shapes))
        compiled = cache.read(
            lambda path: core.import_model(io.BytesIO(path.read_bytes()), "CPU", settings)
        )
        self.slow_start = cache.problem
        try:
            if compiled is None:
                if late:
                    _check_again(Path(config.path))
                model = core.read_model(config.path)
                if shapes:
                    taken = _places(model.inputs)
                    model.reshape({name: list(shapes[name]) for name in shapes if name in taken})
                compiled = core.compile_model(model, "CPU", settings)
            if cache.is_wanted:
                with cache.writing() as path:
                    compiled.export_model(stream := io.BytesIO())
                    path.write_bytes(stream.getbuffer())
            return _Compiled(ov, config, compiled)
        except (RuntimeError, OSError) as cause:
            # Mostly an operator that it lacks, which no second try would change.
            kind = InferenceError if late else UnavailableError
            raise kind(f"OpenVINO cannot load the model: {_why(cause)}") from cause


class _Compiled:
    """One compiled model, with the memory for one call at a time."""

    def __init__(self, ov: Any, config: RunnerConfig, compiled: Any) -> None:
        self._tensor = ov.Tensor
        self._request = compiled.create_infer_request()
        self.inputs = config.inputs or tuple(map(_spec, compiled.inputs))
        self.outputs = config.outputs or tuple(map(_spec, compiled.outputs))
        taken, given = _places(compiled.inputs), _places(compiled.outputs)
        self._inputs = [(spec.name, taken[spec.name]) for spec in self.inputs if spec.name in taken]
        if len(self._inputs) < len(compiled.inputs):
            raise UnavailableError(f"OpenVINO renamed an input, and now has: {', '.join(taken)}.")
        for spec in self.outputs:
            if spec.name not in given:
                hint = suggest(spec.name, given)
                raise InferenceError(f"The model has no output {spec.name!r}. {hint}")
        self._outputs = [(spec.name, given[spec.name], spec.dtype) for spec in self.outputs]

    def run(self, feeds: Tensors) -> Tensors:
        request = self._request
        try:
            for name, place in self._inputs:
                check_32_bits(name, feeds[name], "OpenVINO")
                request.set_input_tensor(place, self._wrap(feeds[name]))
            request.infer(share_outputs=True)
            # `astype` copies, so the next call cannot overwrite these.
            return {
                name: request.get_output_tensor(place).data.astype(dtype)
                for name, place, dtype in self._outputs
            }
        except RuntimeError as cause:
            raise InferenceError(f"OpenVINO failed to run the model: {_why(cause)}") from cause

    def _wrap(self, array: Array) -> Any:
        # numpy has two types that are both int64, and it knows only the usual one.
        if array.dtype.char in "qQ":
            array = array.view(array.dtype.name)
        # It can borrow only memory that it could write to.
        return self._tensor(array, shared_memory=array.flags.writeable and array.size > 0)


def open_runner(config: RunnerConfig) -> Runner:
    ov = import_runtime()
    _claim.make()
    return OpenVinoRunner(ov, config)


def probe(provider: str) -> Capability:
    version = "unknown" if is_installed() else None
    try:
        ov = import_runtime()
        version = ov.__version__.partition("-")[0]
        _check(ov)
    except EdgeError as error:
        return fixes.unavailable("openvino", provider, error, version)
    return Capability("openvino", provider, True, version)


def _check(ov: Any) -> None:
    _claim.make()
    config = RunnerConfig(path="", runtime="openvino", provider="cpu", threads=1)
    try:
        core = ov.Core()
        compiled = core.compile_model(core.read_model(tiny_model()), "CPU", _settings(core, config))
        answer = _Compiled(ov, config, compiled).run({"x": np.array([[-1, 2]], np.float32)})["y"]
        if answer.tolist() != [[0, 2]]:
            raise UnavailableError(f"it says that Relu(-1, 2) is {answer.tolist()}")
    except Exception as cause:
        fix = fixes.reinstall(OPENVINO)
        raise fixes.FixableError(f"OpenVINO does not work: {_why(cause)}.", fix) from cause


def _settings(core: Any, config: RunnerConfig) -> dict[str, str]:
    settings = {
        **OPENVINO_SETTINGS,
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": "1",
        "INFERENCE_NUM_THREADS": str(config.threads),
    }
    if hint := _HINTS.get(config.precision):
        # Asked for what the processor lacks, it would compute in fp32 without a word.
        if config.precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise UnavailableError(f"This processor has no {config.precision} instructions.")
        settings["INFERENCE_PRECISION_HINT"] = hint
    return settings


def _usual_shapes(config: RunnerConfig) -> Shapes:
    """The one shape that each input with a free size had in all samples, or else nothing."""
    seen = {
        spec.name: config.example_shapes.get(spec.name, ())
        for spec in config.inputs
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape)
    }
    if any(len(shapes) != 1 for shapes in seen.values()):
        return {}
    return {name: tuple(shapes[0]) for name, shapes in seen.items()}


def _check_again(path: Path) -> None:
    """Verify a stored file's hash again, as it may have been damaged since the first load."""
    if is_digest(path.name) and sha256_of_file(path) != path.name:
        raise InferenceError("The model's stored file is damaged. Deploy the model again.")


def _places(ports: Any) -> dict[str, int]:
    return {name: place for place, port in enumerate(ports) for name in port.get_names()}


def _spec(port: Any) -> TensorSpec:
    shape = port.get_partial_shape()
    sizes = None
    if shape.rank.is_static:
        sizes = tuple(size.get_length() if size.is_static else "?" for size in shape)
    return TensorSpec(port.get_any_name(), port.get_element_type().to_dtype().name, sizes)


def _why(error: Exception) -> str:
    """Return OpenVINO's error without the lines that only name its source files."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from ")]
    return one_line(" ".join(lines)).rstrip(".")
