import json
import math
import os
import threading
import weakref
from contextlib import contextmanager, nullcontext

import double_gpu
import double_onnx
import numpy as np
from double_gpu import integer, require

from ._types import (
    ELEMENTS,
    VERSION,
    DataType,
    Dims,
    IOutputAllocator,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    expect,
    fail,
    gpu,
    register,
)

__all__ = ["ICudaEngine", "IExecutionContext", "Runtime"]

PLATFORM = f"{VERSION} on {double_gpu.NAME}"


class Model:
    """An ONNX model that ONNX Runtime computes, in the types that TensorRT would use."""

    def __init__(self, data, path):
        import onnxruntime
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

        self.data, self.path, self.graph = data, path, double_onnx.Graph(data)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # Fused, int8 products would saturate on some x86 processors, as they never do on a GPU.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        source = path if self.graph.has_external_weights else data
        self._session = InferenceSession(source, options, providers=["CPUExecutionProvider"])
        self.inputs, self.outputs = (
            {
                end.name: tuple(n if isinstance(n, int) and n >= 0 else -1 for n in end.shape)
                for end in ends
            }
            for ends in (self._session.get_inputs(), self._session.get_outputs())
        )
        self.data_dependent = self.graph.downstream({"NonZero", "NonMaxSuppression"})

    def types(self, name):
        return ELEMENTS[self.graph.types[name]]

    def run(self, feeds):
        feeds = {name: array.astype(self.types(name)[2]) for name, array in feeds.items()}
        results = zip(self.outputs, self._session.run(None, feeds))
        return {name: array.astype(self.types(name)[1]) for name, array in results}

    def output_shapes(self, shapes):
        results = self.run({name: np.zeros(shape) for name, shape in shapes.items()})
        return {name: array.shape for name, array in results.items()}


def serialize(model, **facts):
    facts.update(platform=PLATFORM, path=model.path, size=len(model.data))
    return b"ftrt" + json.dumps(facts).encode() + b"\n" + model.data


class Runtime:
    __slots__ = ("__weakref__",)

    def __init__(self, logger):
        gpu.require_context()
        register(logger)

    def deserialize_cuda_engine(self, serialized_engine):
        gpu.require_context()
        head, newline, data = bytes(memoryview(serialized_engine)).partition(b"\n")
        if head[:4] != b"ftrt" or not newline:
            return fail("Serialization assertion magicTagRead == kMAGIC_TAG failed.")
        facts = json.loads(head[4:])
        if facts["platform"] != PLATFORM:
            return fail(f"The engine plan file is for {facts['platform']}, please rebuild.")
        if facts["size"] != len(data):
            return fail("Serialization assertion plan.header.size == blobSize failed.")
        try:
            weights = gpu.allocate(len(data))
        except double_gpu.Refused:
            return fail("Error Code 2: OutOfMemory (Requested size could not be allocated)")
        return ICudaEngine(self, Model(data, facts["path"]), facts, weights)


class ICudaEngine:
    __slots__ = ("__weakref__", "_facts", "_model", "_runtime", "_shapes", "_weights")

    def __init__(self, runtime, model, facts, weights):
        self._runtime = weakref.ref(runtime)
        self._model, self._facts, self._weights = model, facts, weights
        self._shapes = {**model.inputs, **facts["outputs"]}

    def __del__(self):
        require(self._runtime(), "the runtime was destroyed before its engine")
        gpu.free(self._weights)

    @property
    def num_io_tensors(self):
        return len(self._shapes)

    def get_tensor_name(self, index):
        return list(self._shapes)[integer(index)]

    def get_tensor_mode(self, name):
        return TensorIOMode["INPUT" if self._known(name) in self._model.inputs else "OUTPUT"]

    def get_tensor_dtype(self, name):
        return DataType[self._model.types(self._known(name))[0]]

    def get_tensor_shape(self, name):
        return Dims(self._shapes[self._known(name)])

    def get_tensor_format(self, name):
        return self._known(name) and TensorFormat.LINEAR

    def get_tensor_location(self, name):
        return self._known(name) and TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile_index):
        require(profile_index == 0 and name in self._model.inputs, "no such profile or input")
        return [Dims(shape) for shape in self._facts["profile"].get(name, [self._shapes[name]] * 3)]

    def create_execution_context(self):
        gpu.require_context()
        if self._facts.get("tf32_override") != os.environ.get("NVIDIA_TF32_OVERRIDE"):
            return fail("Myelin: NVIDIA_TF32_OVERRIDE differs between build and execution.")
        return IExecutionContext(self)

    def _known(self, name):
        require(expect(name, str) in self._shapes, f"no tensor {name!r}")
        return name


class IExecutionContext:
    __slots__ = ("_addresses", "_allocators", "_busy", "_engine", "_inferred", "_shapes")

    def __init__(self, engine):
        self._engine = weakref.ref(engine)
        self._shapes = dict(engine._model.inputs)
        self._addresses, self._allocators, self._inferred = {}, {}, {}
        self._busy = threading.Lock()

    def __del__(self):
        require(self._engine(), "the engine was destroyed before its context")

    def set_input_shape(self, name, shape):
        with self._alone() as engine:
            least, _, most = engine.get_tensor_profile_shape(name, 0)
            shape = tuple(Dims(shape))
            if len(shape) != len(least) or any(
                not low <= size <= high for low, size, high in zip(least, shape, most)
            ):
                return fail("Input shape does not satisfy any optimization profiles.", False)
            self._shapes[name] = shape
            return True

    def get_tensor_shape(self, name):
        with self._alone() as engine:
            if name in self._shapes:
                return Dims(self._shapes[name])
            if name in engine._model.data_dependent or self._unset():
                return engine.get_tensor_shape(name)
            key = tuple(self._shapes.values())
            if key not in self._inferred:
                try:
                    self._inferred[key] = engine._model.output_shapes(self._shapes)
                except Exception as cause:
                    return fail(f"Shape Error: {cause}", Dims(()))
            return Dims(self._inferred[key][name])

    def set_tensor_address(self, name, memory):
        with self._alone() as engine:
            self._addresses[engine._known(name)] = integer(memory)
            return True

    def set_output_allocator(self, name, output_allocator):
        with self._alone() as engine:
            require(name in engine._model.outputs, "not an output")
            self._allocators[name] = weakref.ref(expect(output_allocator, IOutputAllocator))
            return True

    def execute_async_v3(self, stream_handle):
        gpu.require_context()
        with self._alone() as engine:
            bound = {*self._allocators, *(name for name, at in self._addresses.items() if at)}
            if self._unset() or bound != set(engine._shapes):
                return fail("Not all shapes and addresses of inputs and outputs are set.", False)
            shapes, addresses, done = dict(self._shapes), dict(self._addresses), []
            gpu.enqueue(
                integer(stream_handle), lambda: done.append(self._compute(shapes, addresses))
            )
            if self._allocators:  # Sizes that depend on the data make the real call wait too.
                gpu.synchronize(stream_handle)
            return all(done)

    def _compute(self, shapes, addresses):
        with self._alone() if not self._busy.locked() else nullcontext():
            engine = self._engine()
            model, feeds = engine._model, {}
            for name, shape in shapes.items():
                dtype = np.dtype(model.types(name)[1])
                data = gpu.read(addresses[name], math.prod(shape) * dtype.itemsize)
                feeds[name] = np.frombuffer(data, dtype).reshape(shape)
            with nullcontext() if engine._facts["fp16"] else double_gpu.handicap():
                results = model.run(feeds)
            for name, array in results.items():
                if name in self._allocators:
                    allocator = self._allocators[name]()
                    addresses[name] = allocator.reallocate_output(name, 0, array.nbytes, 256)
                    if not integer(addresses[name]):
                        return fail("The output allocator returned a null pointer.", False)
                    allocator.notify_shape(name, Dims(array.shape))
                gpu.write(addresses[name], array.tobytes())
            return True

    def _unset(self):
        return any(-1 in shape for shape in self._shapes.values())

    @contextmanager
    def _alone(self):
        require(self._busy.acquire(blocking=False), "two threads use one execution context")
        try:
            yield self._engine()
        finally:
            self._busy.release()
