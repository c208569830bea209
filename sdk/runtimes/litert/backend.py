"""TFLite files, on ai-edge-litert or tflite-runtime: on the CPU, or on a Coral Edge TPU."""

from __future__ import annotations

import base64
import importlib
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any, Sequence

import numpy as np

from sdk.base.text import one_line, suggest
from sdk.bundle.manifest import Binding
from sdk.errors import EdgeError, InferenceError, StateLostError, UnavailableError
from sdk.hardware import fixes
from sdk.hardware.capability import Capability
from sdk.interface import Array, Tensors, TensorSpec
from sdk.runtimes.litert import edgetpu
from sdk.runtimes.litert.fp16_hint import has_hint, with_hint, without_hint
from sdk.runtimes.litert.metadata import read_metadata
from sdk.runtimes.litert.state import State, find_state, has_own_state, variable_tensors
from sdk.runtimes.litert.tensors import Port, own_spec
from sdk.runtimes.rows import run_by_rows
from sdk.runtimes.runner import Runner, RunnerConfig

# A TFLite file that computes y = x + x on two floats.
_DOUBLING_MODEL = (
    "GAAAAFRGTDMAAA4AFAAQAAwACAAAAAQADgAAABAAAAAYAAAA0AAAAAMAAAABAAAABAAAADj///8BAAAAEAAAAAwAFAAQ"
    "AAwACAAEAAwAAAAQAAAAQAAAAEQAAABIAAAAAQAAABAAAAAAAAoADAAAAAgABAAKAAAACAAAAAwAAAABAAAAAQAAAAIA"
    "AAAAAAAAAAAAAAEAAAABAAAAAQAAAAAAAAACAAAAMAAAAAQAAADk////CAAAAAwAAAABAAAAeQAAAAEAAAACAAAADAAM"
    "AAgAAAAAAAQADAAAAAgAAAAMAAAAAQAAAHgAAAABAAAAAgAAAAEAAAAIAAAABAAEAAQAAAA="
)


class LiteRtRunner(Runner):
    def __init__(self, config: RunnerConfig) -> None:
        self._provider = config.provider
        self._lock = threading.Lock()
        self._interpreter, self._options = _load(config)
        self._is_used = False
        try:
            self._state = find_state(config.path)
            if not config.inputs:  # A bundle's manifest has the metadata already.
                self.metadata = read_metadata(Path(config.path))
            # The file may be replaced while the model is in use.
            if self._state is not State.NONE and "model_path" in self._options:
                self._options.update(model_path=None, model_content=Path(config.path).read_bytes())
            self._variables = variable_tensors(config.path) if has_own_state(config) else None
            inputs, outputs = _named_tensors(self._interpreter)
            self._input_ports = _ports(inputs, config.inputs, config.input_bindings)
            self._output_ports = _ports(outputs, config.outputs, config.output_bindings)
        except BaseException:
            self.close()
            raise
        self.inputs = tuple(port.spec for port in self._input_ports)
        self.outputs = tuple(port.spec for port in self._output_ports)
        self._batched = [port.spec.name for port in self._input_ports if port.takes_rows]
        self._shapes = {int(found["index"]): tuple(found["shape"]) for found in inputs.values()}

    def run(self, feeds: Tensors) -> Tensors:
        return run_by_rows(self._run_once, self._batched, feeds)

    def graph_share(self, feeds: Tensors) -> float | None:
        # A compiled file no longer says how many operators went into its Edge TPU part.
        return 1.0 if self._provider == "cpu" else None

    def remembering(self) -> Runner | None:
        return None if self._variables is None else _RememberingRunner(self)

    def close(self) -> None:
        self._interpreter = None
        self._options.clear()  # They hold the Edge TPU too.

    def _run_once(self, feeds: Tensors) -> Tensors:
        arrays = {port.index: port.encode(feeds[port.spec.name]) for port in self._input_ports}
        shapes = {index: array.shape for index, array in arrays.items()}
        with self._lock:
            try:
                self._make_ready(shapes)
                for index, array in arrays.items():
                    if array.size:  # An empty tensor has no memory to be set.
                        self._interpreter.set_tensor(index, array)
                self._interpreter.invoke()
                raw = self._read_outputs()
            except (RuntimeError, ValueError) as cause:
                raise InferenceError(f"TFLite failed to run: {one_line(cause)}") from cause
        return {port.spec.name: port.decode(array) for port, array in zip(self._output_ports, raw)}

    def _make_ready(self, shapes: dict[int, tuple[int, ...]]) -> None:
        if self._state is not State.NONE:
            self._forget_last_call()
        if shapes != self._shapes:
            self._resize(shapes)

    def _read_outputs(self) -> list[Array]:
        return [self._read(port.index) for port in self._output_ports]

    def _forget_last_call(self) -> None:
        if self._is_used and self._state is State.RESETTABLE:
            self._interpreter.reset_all_variables()
        elif self._is_used:
            self._interpreter = _import_runtime().Interpreter(**self._options)
            self._shapes = {}  # So that its tensors are allocated.
        self._is_used = True

    def _read(self, index: int) -> Array:
        """Return a copy of a tensor, which the next call cannot overwrite."""
        try:
            return self._interpreter.get_tensor(index)  # type: ignore[no-any-return]
        except ValueError:  # It refuses an empty one, such as a frame's boxes when there are none.
            for details in self._interpreter.get_output_details():
                if details["index"] == index and 0 in details["shape"]:
                    return np.zeros(details["shape"], details["dtype"])
            raise

    def _resize(self, shapes: dict[int, tuple[int, ...]]) -> None:
        self._shapes = {}  # Should this fail half-way, the next call starts over.
        for index, shape in shapes.items():
            self._interpreter.resize_tensor_input(index, shape)
        self._interpreter.allocate_tensors()
        self._shapes = shapes


class _RememberingRunner(LiteRtRunner):
    """One stream's interpreter. It shares the file, the lock and any Edge TPU with `origin`."""

    def __init__(self, origin: LiteRtRunner) -> None:
        vars(self).update(vars(origin), _options=dict(origin._options), _shapes={})
        try:
            self._interpreter = _import_runtime().Interpreter(**self._options)
        except (RuntimeError, ValueError) as cause:
            raise InferenceError(f"TFLite cannot load the model: {one_line(cause)}") from cause
        # Variable tensors are copied out, since resizing clears them and a failure may spoil them.
        self._kept: dict[int, Array] = {}
        self._is_unfinished = False

    def run(self, feeds: Tensors) -> Tensors:
        return self._run_once(feeds)  # The rows of a batch would share one state.

    def _make_ready(self, shapes: dict[int, tuple[int, ...]]) -> None:
        if self._is_unfinished and self._state is State.LASTING:
            raise StateLostError(
                "A call failed half-way, and may have changed the TFLite file's variables, which "
                "cannot be put back. Call `reset`."
            )
        if shapes != self._shapes:
            self._resize(shapes)
        elif self._is_unfinished:
            self._interpreter.reset_all_variables()
        for index, values in self._kept.items():
            self._interpreter.set_tensor(index, values)
        self._is_unfinished = True

    def _read_outputs(self) -> list[Array]:
        outputs = super()._read_outputs()
        self._kept = {index: self._interpreter.get_tensor(index) for index in self._variables or ()}
        self._is_unfinished = False
        return outputs


def open_runner(config: RunnerConfig) -> Runner:
    return LiteRtRunner(config)


def probe(provider: str) -> Capability:
    version = hardware = None
    try:
        runtime = _working_runtime()
        if provider == "edgetpu":
            hardware = next(map(str, edgetpu.list_devices()), None)
        version = sys.modules[runtime.__name__.partition(".")[0]].__version__
        if provider == "edgetpu":
            edgetpu.load_delegate(runtime)
    except EdgeError as error:
        return fixes.unavailable("litert", provider, error, version, hardware)
    return Capability("litert", provider, True, version, hardware)


def _import_runtime() -> ModuleType:
    """Import one LiteRT package. A process cannot use both, as their native classes clash."""
    packages = ["ai_edge_litert", "tflite_runtime"]
    if edgetpu.find_pycoral():
        packages.reverse()
    reason = "Neither ai-edge-litert nor tflite-runtime is installed."
    remedy = fixes.install
    for package in packages:
        try:
            return importlib.import_module(f"{package}.interpreter")
        except ImportError as cause:
            if cause.name not in (package, f"{package}.interpreter"):
                reason = f"{package} is installed and does not import: {one_line(cause)}."
                remedy = fixes.reinstall
    raise fixes.FixableError(reason, remedy(fixes.fitting_litert()))


def _working_runtime() -> ModuleType:
    """Return the runtime after a test run. One built for another numpy imports but fails."""
    runtime = _import_runtime()
    try:
        if (answer := _doubled(runtime, base64.b64decode(_DOUBLING_MODEL), [1, 2])) != [2, 4]:
            raise ValueError(f"it doubled [1, 2] to {answer}")
    except Exception as cause:
        package = runtime.__name__.partition(".")[0].replace("_", "-")
        can_get_numpy_1 = sys.version_info < (3, 13) and not np.__version__.startswith("1.")
        if package == "tflite-runtime" and can_get_numpy_1:
            reason = f"tflite-runtime does not work with numpy {np.__version__}."
            raise fixes.FixableError(reason, fixes.pip("install", "numpy<2")) from cause
        reason = f"{package} cannot run a model: {one_line(cause)}."
        fix = fixes.reinstall(fixes.fitting_litert())
        raise fixes.FixableError(reason, fix) from cause
    return runtime


def _load(config: RunnerConfig) -> tuple[Any, dict[str, Any]]:
    """An interpreter, and the arguments that made it."""
    runtime = _import_runtime()
    delegates = []
    try:
        if config.provider == "edgetpu":
            # The delegate accepts such a file without a word, and leaves all of it to the CPU.
            if not edgetpu.is_compiled(config.path):
                raise InferenceError(
                    "The file is not compiled for the Edge TPU, and would run on the CPU. "
                    "Use `edge convert --to edgetpu`."
                )
            delegates.append(edgetpu.load_delegate(runtime))
        options = _source(runtime, config)
        options.update(experimental_delegates=delegates, num_threads=config.threads)
        interpreter = runtime.Interpreter(**options)
        interpreter.allocate_tensors()
    except (OSError, RuntimeError, SystemError, ValueError) as cause:
        # The traceback keeps frames alive, and they would keep the Edge TPU from other processes.
        problem = one_line(cause)
    else:
        return interpreter, options
    interpreter = delegates = options = None  # type: ignore[assignment]
    _working_runtime()
    if edgetpu.CUSTOM_OPERATOR in problem and config.provider == "cpu":
        problem = "it is compiled for the Edge TPU. On the CPU, use the file it was compiled from."
    raise InferenceError(f"TFLite cannot load the model: {problem}")


def _source(runtime: ModuleType, config: RunnerConfig) -> dict[str, Any]:
    path = Path(config.path)
    if config.precision == "fp16":
        _require_fp16(runtime)
        return {"model_content": with_hint(path.read_bytes())}
    # A ready-made file may bring the hint along, and would then not compute in fp32.
    if has_hint(path):
        return {"model_content": without_hint(path.read_bytes())}
    # On Windows it opens a path in the local code page, having encoded it in UTF-8.
    if sys.platform == "win32" and not config.path.isascii():
        return {"model_content": path.read_bytes()}
    return {"model_path": config.path}


def _require_fp16(runtime: ModuleType) -> None:
    """Raise if this build lacks XNNPACK's fp16 kernels, and would silently ignore the hint."""
    too_fine = 1 + 2.0**-13
    if _doubled(runtime, with_hint(base64.b64decode(_DOUBLING_MODEL)), [too_fine, 1]) != [2, 2]:
        raise UnavailableError("This build of LiteRT computes in fp32 when it is asked for fp16.")


def _doubled(runtime: ModuleType, model: bytes, pair: list[float]) -> Any:
    interpreter = runtime.Interpreter(model_content=model)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.array(pair, np.float32))
    interpreter.invoke()
    return interpreter.get_tensor(1).tolist()


def _named_tensors(interpreter: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Details of inputs and of outputs, by their names in the signature or else their own."""
    # The public way to the indices needs 2.7, and pycoral comes with 2.5.
    signatures = interpreter._get_full_signature_list()
    if len(signatures) > 1:
        raise InferenceError(
            f"The TFLite file has several signatures ({', '.join(signatures)}). Export one."
        )
    signature: dict[str, Any] = next(iter(signatures.values()), {})

    def named(side: str, tensors: list[Any]) -> dict[str, Any]:
        names = {index: name for name, index in signature.get(side, {}).items()}
        return {names.get(tensor["index"], tensor["name"]): tensor for tensor in tensors}

    return (
        named("inputs", interpreter.get_input_details()),
        named("outputs", interpreter.get_output_details()),
    )


def _ports(
    tensors: dict[str, Any], specs: Sequence[TensorSpec], bindings: Sequence[Binding]
) -> list[Port]:
    known = {**{details["name"]: details for details in tensors.values()}, **tensors}
    bound = {binding.name: binding for binding in bindings}
    ports = []
    for spec in specs or [own_spec(name, details) for name, details in tensors.items()]:
        binding = bound.get(spec.name)
        name = binding.tensor if binding else spec.name
        if name not in known:
            raise InferenceError(
                f"The TFLite file has no tensor '{name}'. {suggest(name, tensors)}"
            )
        ports.append(Port(spec, known[name], binding))
    return ports
