"""Executes one loaded TensorRT engine. The caller makes the GPU current and takes turns."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from sdk.errors import EdgeError, InferenceError
from sdk.interface import Array, Tensors, TensorSpec
from sdk.runtimes.runner import check_32_bits
from sdk.runtimes.tensorrt import cuda
from sdk.runtimes.tensorrt.cuda_drivers import Driver, Memory, Stream
from sdk.runtimes.tensorrt.library import Library
from sdk.runtimes.tensorrt.profiles import Shape, ShapeRange

# TensorRT 8.5's own `nptype` fails with numpy 1.24 and later.
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


class _Tensor:
    """An input or output of the engine, with what the execution context was last told of it."""

    def __init__(self, trt: Any, engine: Any, name: str, gpu: Driver) -> None:
        kind = engine.get_tensor_dtype(name).name
        layout = engine.get_tensor_format(name).name
        if kind not in _DTYPES or layout != "LINEAR":
            raise InferenceError(
                f"Tensor {name!r} of the engine is {kind} in {layout} layout, which numpy cannot "
                "hold. Build the engine with float inputs and outputs in linear layout."
            )
        declared = tuple(engine.get_tensor_shape(name))
        self.name, self.dtype = name, _DTYPES[kind]
        self.spec = TensorSpec(name, self.dtype, tuple("?" if n < 0 else n for n in declared))
        self.is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        # A tensor whose values are a shape stays in the host's memory.
        self.on_gpu = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
        self.span = ShapeRange(declared, declared, declared)
        if self.is_input and -1 in declared:
            self.span = ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, 0)))
        self.shape: Shape | None = None if -1 in declared else declared
        self.buffer = cuda.Buffer(gpu)
        self.address = 0
        self.allocator: Any = None
        self.itemsize = np.dtype(self.dtype).itemsize

    def memory(self) -> Memory:
        return self.buffer.reserve(self.size)

    @property
    def size(self) -> int:
        return math.prod(self.shape or ()) * self.itemsize

    def pinned(self) -> Array:
        return cuda.view(self.memory(), self.shape or (), self.dtype)


class Engine:
    def __init__(self, library: Library, gpu: Driver, serialized: memoryview) -> None:
        self._library, self._gpu = library, gpu
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        self._stream: Stream | None = None
        self._tensors: dict[str, _Tensor] = {}
        self._allocation_errors: list[EdgeError] = []
        try:
            self._load(serialized)
        except BaseException:
            self.release()
            raise

    def _load(self, serialized: memoryview) -> None:
        library = self._library
        self._runtime = runtime = library.runtime()
        self._engine = engine = runtime.deserialize_cuda_engine(serialized)
        if engine is None:
            raise library.failure(
                f"TensorRT {library.version} cannot load the engine, which works only with the "
                "version and the kind of GPU that built it"
            )
        self._context = engine.create_execution_context()
        if self._context is None:
            raise library.failure("TensorRT cannot prepare the engine")
        self._stream = self._gpu.new_stream()
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            self._tensors[name] = tensor = _Tensor(library.api, engine, name, self._gpu)
            if tensor.shape is not None:
                self._bind(tensor)
        self._inputs = [tensor for tensor in self._tensors.values() if tensor.is_input]
        outputs = [tensor for tensor in self._tensors.values() if not tensor.is_input]
        self._varying_outputs = [tensor for tensor in outputs if tensor.shape is None]
        self.profile = {tensor.name: tensor.span for tensor in self._inputs}
        self.inputs = tuple(tensor.spec for tensor in self._inputs)
        self.outputs = tuple(tensor.spec for tensor in outputs)

    def run(self, feeds: Tensors, outputs: Sequence[TensorSpec]) -> Tensors:
        gpu, stream = self._gpu, self._stream
        if stream is None:
            raise InferenceError("The model is closed. Load it again.")
        wanted = [self._tensors[spec.name] for spec in outputs]
        for tensor in self._inputs:
            self._stage(tensor, feeds[tensor.name])
        for tensor in self._varying_outputs:
            self._plan(tensor)
        try:
            for tensor in self._inputs:
                if tensor.on_gpu and tensor.size:
                    gpu.upload(tensor.memory(), tensor.size, stream)
            self._execute(stream)
            for tensor in wanted:
                if tensor.on_gpu and tensor.size:
                    gpu.download(tensor.memory(), tensor.size, stream)
        finally:
            gpu.synchronize(stream)
        # `astype` copies out of the pinned memory, and widens what TensorRT 8 made int32.
        return {
            spec.name: tensor.pinned().astype(spec.dtype) for spec, tensor in zip(outputs, wanted)
        }

    def release(self) -> None:
        # TensorRT wants each object destroyed before the one that made it.
        self._context = None
        self._engine = None
        self._runtime = None
        stream, self._stream = self._stream, None
        if stream is not None:
            self._gpu.free_stream(stream)
        for tensor in self._tensors.values():
            tensor.buffer.free()

    def _stage(self, tensor: _Tensor, array: Array) -> None:
        if array.shape != tensor.shape:
            tensor.span.check(tensor.name, array.shape)
            self._check(self._context.set_input_shape(tensor.name, array.shape), "take the input")
            tensor.shape = array.shape
        self._bind(tensor)
        if tensor.dtype == "int32":
            check_32_bits(tensor.name, array, f"TensorRT {self._library.version}")
        np.copyto(tensor.pinned(), array, casting="same_kind")

    def _plan(self, tensor: _Tensor) -> None:
        if tensor.allocator is not None:
            tensor.shape = None
            return
        try:
            shape = tuple(self._context.get_tensor_shape(tensor.name))
        except ValueError:  # Dims of rank -1, when the inputs' shapes do not go together.
            shape = None
        if shape is None or len(shape) != len(tensor.span.most):
            raise self._library.failure("TensorRT cannot take inputs of these shapes")
        if -1 in shape:  # It depends on the data, as after NMS, and is told during the run.
            tensor.shape = None
            tensor.allocator = _allocator(self._library.api, tensor, self._allocation_errors)
            self._check(self._context.set_output_allocator(tensor.name, tensor.allocator), "plan")
        else:
            tensor.shape = shape
            self._bind(tensor)

    def _bind(self, tensor: _Tensor) -> None:
        memory = tensor.memory()
        address = memory.address if tensor.on_gpu else memory.host.ctypes.data
        if address != tensor.address:
            self._check(self._context.set_tensor_address(tensor.name, address), "take a buffer")
            tensor.address = address

    def _execute(self, stream: Stream) -> None:
        self._allocation_errors.clear()
        started = self._context.execute_async_v3(stream.handle)
        if self._allocation_errors:
            raise self._allocation_errors.pop()
        self._check(started, "run the model")
        for tensor in self._varying_outputs:
            if tensor.shape is None:  # TensorRT may tell it from the stream.
                self._gpu.synchronize(stream)
                self._check(tensor.shape is not None, f"tell the shape of {tensor.name!r}")

    def _check(self, worked: bool, action: str) -> None:
        if not worked:
            raise self._library.failure(f"TensorRT failed to {action}")


def _allocator(trt: Any, tensor: _Tensor, errors: list[EdgeError]) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)

        def reallocate_output(
            self, tensor_name: str, memory: int, size: int, alignment: int
        ) -> int:
            try:
                return tensor.buffer.reserve(size).address
            except EdgeError as error:  # TensorRT would only print it.
                errors.append(error)
                return 0

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            tensor.shape = tuple(shape)

    return Allocator()
