"""ncnn's pairs of a .param and a .bin file, on the CPU."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from sdk.base.text import suggest
from sdk.bundle.manifest import Binding
from sdk.errors import EdgeError, InferenceError, InputError, UnavailableError
from sdk.hardware import fixes
from sdk.hardware.capability import Capability
from sdk.interface import Array, Tensors, TensorSpec
from sdk.runtimes.forking import ProcessClaim
from sdk.runtimes.ncnn.library import holds_interpreter_lock, import_runtime, is_installed
from sdk.runtimes.ncnn.sizes import free_sizes, require_one_size
from sdk.runtimes.ncnn.weights import load_weights
from sdk.runtimes.paired_files import find_weights
from sdk.runtimes.rows import batched_inputs, run_by_rows
from sdk.runtimes.runner import Runner, RunnerConfig

MAX_RANK = 4
# With this `type`, `extract` leaves a blob in the packing and precision that its layer gave it.
_AS_COMPUTED = 1
# A model that computes y = 2 * x, and an x that fp16 rounds to 1.
_DOUBLING_MODEL = "7767517\n2 2\nInput x 0 1 x\nBinaryOp y 1 1 x y 0=2 1=1 2=2.0\n"
_FINER_THAN_FP16 = 1 + 2**-13

# In a forked child, OpenMP waits for ever for the parent's threads.
_claim = ProcessClaim("ncnn")


class _Port(NamedTuple):
    """One input or output. The converter drops the batch axis from most blobs."""

    spec: TensorSpec
    blob: str
    batch_axis: int | None

    @property
    def has_fixed_rows(self) -> bool:
        rows = self.spec.shape[0] if self.spec.shape and self.batch_axis == 0 else 1
        return isinstance(rows, int) and rows > 1


class NcnnRunner(Runner):
    def __init__(self, ncnn: Any, config: RunnerConfig) -> None:
        self._ncnn = ncnn
        # One call at a time: each takes all of the model's threads.
        self._lock = threading.Lock()
        self._net = net = _load(ncnn, config)
        # From the net's own pool, `extract` would copy every blob that it is asked for.
        self._pool = ncnn.PoolAllocator()
        layers = net.layers() if holds_interpreter_lock(ncnn) else ()
        self._steps = [layer.tops[0] for layer in layers if layer.tops]
        self._inputs = _ports(net.input_names(), config.inputs, config.input_bindings)
        self._outputs = _ports(net.output_names(), config.outputs, config.output_bindings)
        if unfed := set(net.input_names()) - {port.blob for port in self._inputs}:
            raise InferenceError(f"The ncnn file also needs the input '{min(unfed)}'.")
        self.inputs = tuple(port.spec for port in self._inputs)
        self.outputs = tuple(port.spec for port in self._outputs)
        # The converter has checked that the rows of a batch are independent.
        self._batched = batched_inputs(self.inputs) if config.input_bindings else []
        self._batched += [port.spec.name for port in self._inputs if port.has_fixed_rows]
        named = free_sizes(self.inputs).items()
        self._shared_sizes = {name: axes for name, axes in named if len(axes) > 1}

    def run(self, feeds: Tensors) -> Tensors:
        _claim.make()
        for name, axes in self._shared_sizes.items():
            require_one_size(name, axes, feeds)
        return run_by_rows(self._run_once, self._batched, feeds)

    def close(self) -> None:
        if not _claim.inherited:
            self._net = self._pool = None

    def _run_once(self, feeds: Tensors) -> Tensors:
        with self._lock:
            if self._net is None:
                raise InferenceError("The model is closed. Load it again.")
            with self._net.create_extractor() as extractor:
                extractor.set_blob_allocator(self._pool)
                for port in self._inputs:
                    _check(extractor.input(port.blob, self._encode(port, feeds[port.spec.name])))
                self._run_layer_by_layer(extractor)
                return {port.spec.name: self._read(extractor, port) for port in self._outputs}

    def _run_layer_by_layer(self, extractor: Any) -> None:
        """Between two layers, Python can pass the interpreter lock to another thread."""
        blob = self._ncnn.Mat()
        for index in self._steps:
            status = extractor.extract(index, blob, _AS_COMPUTED)
            blob.release()  # Otherwise the next layer could not work in place.
            _check(status)

    def _encode(self, port: _Port, array: Array) -> Any:
        axis, shape = port.batch_axis, array.shape
        if axis is not None and shape[axis] != 1:
            raise InputError(
                f"Input '{port.spec.name}' has the shape {shape}, and ncnn needs a size of 1 on "
                f"axis {axis}."
            )
        row = array if axis is None else array.squeeze(axis)
        if row.size == 0 or not 1 <= row.ndim <= MAX_RANK:
            raise InputError(
                f"Input '{port.spec.name}' has the shape {shape}. ncnn takes 1 to {MAX_RANK} "
                "dimensions besides the batch, and none of them may be 0."
            )
        # The clone aligns each channel as the kernels expect, and layers may overwrite it.
        return self._ncnn.Mat(row).clone()

    def _read(self, extractor: Any, port: _Port) -> Array:
        status, blob = extractor.extract(port.blob)
        _check(status)
        if blob.empty():
            raise InferenceError(f"ncnn gave no values for '{port.spec.name}'.")
        array = np.array(blob.numpy(), order="C")
        if port.batch_axis is not None and port.batch_axis <= array.ndim:
            array = np.expand_dims(array, port.batch_axis)
        return array.reshape(()) if port.spec.shape == () and array.size == 1 else array


def open_runner(config: RunnerConfig) -> Runner:
    ncnn = import_runtime()
    _claim.make()
    _require_precision(ncnn, config.precision)
    return NcnnRunner(ncnn, config)


def probe(provider: str) -> Capability:
    version = "unknown" if is_installed() else None
    try:
        ncnn = import_runtime()
        version = ncnn.__version__
        _claim.make()
        _require_precision(ncnn, "fp32")
    except EdgeError as error:
        return fixes.unavailable("ncnn", provider, error, version)
    return Capability("ncnn", provider, True, version)


def _new_net(ncnn: Any, precision: str, threads: int) -> Any:
    net = ncnn.Net()
    options = net.opt
    options.num_threads = threads
    options.use_vulkan_compute = options.use_bf16_storage = False
    # These start as true, and take effect on every Arm core.
    is_half = precision == "fp16"
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = is_half
    # In fp16, Winograd's largest tile errs about 10 dB more than the next, and fails the replay.
    options.use_winograd63_convolution = not is_half
    return net


def _require_precision(ncnn: Any, precision: str) -> None:
    """Raise unless a tiny model shows that ncnn really computes in `precision`."""
    if precision == "fp16" and not ncnn.cpu_support_arm_asimdhp():
        raise UnavailableError("This processor has no fp16 instructions that ncnn can use.")
    net = _new_net(ncnn, precision, 1)
    net.load_param_mem(_DOUBLING_MODEL)
    net.load_model(ncnn.DataReaderFromEmpty())
    given = np.full(8, _FINER_THAN_FP16, np.float32)
    with net.create_extractor() as extractor:
        extractor.input("x", ncnn.Mat(given).clone())
        status, blob = extractor.extract("y")
    expected = 2 * given.astype(np.float16 if precision == "fp16" else np.float32)
    if status != 0 or not np.array_equal(blob.numpy(), expected):
        raise UnavailableError(f"This build of ncnn does not compute in {precision} when asked to.")


def _load(ncnn: Any, config: RunnerConfig) -> Any:
    net = _new_net(ncnn, config.precision, config.threads)
    if net.load_param(config.path) != 0:
        raise InferenceError(
            "ncnn cannot load the model: the .param file is damaged, or has an unknown layer."
        )
    load_weights(ncnn, net, find_weights(Path(config.path), ".bin"))
    return net


def _ports(
    blobs: Sequence[str], specs: Sequence[TensorSpec], bindings: Sequence[Binding]
) -> list[_Port]:
    bound = {binding.name: binding for binding in bindings}
    ports = []
    # An ncnn file does not record its shapes.
    for spec in specs or [TensorSpec(blob, "float32", None) for blob in blobs]:
        binding = bound.get(spec.name, Binding(spec.name, spec.name))
        if binding.tensor not in blobs:
            hint = suggest(binding.tensor, blobs)
            raise InferenceError(f"The ncnn file has no tensor '{binding.tensor}'. {hint}")
        ports.append(_Port(spec, binding.tensor, binding.batch_axis))
    return ports


def _check(status: int) -> None:
    if status != 0:
        raise InferenceError(f"ncnn failed to run the model, with status {status}.")
