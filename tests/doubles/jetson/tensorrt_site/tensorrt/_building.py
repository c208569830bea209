import json
import os
import weakref
import zlib
from pathlib import Path

import double_onnx
import numpy as np
from double_gpu import integer, require

from ._running import PLATFORM, Model, serialize
from ._types import (
    ELEMENTS,
    HAS_CAST_LAYER,
    MAJOR,
    BuilderFlag,
    DataType,
    Dims,
    IProgressMonitor,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    expect,
    fail,
    gpu,
    register,
)

__all__ = [
    "Builder",
    "IBuilderConfig",
    "IConstantLayer",
    "IHostMemory",
    "ILayer",
    "INetworkDefinition",
    "IOptimizationProfile",
    "ITensor",
    "ITimingCache",
    "OnnxParser",
    "ParserError",
    *(["ICastLayer"] if HAS_CAST_LAYER else []),
]

_REFUSED = {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "Det", "Unique"}


def _readable(name):
    return property(lambda self: getattr(self, f"_{name}"))


def _type_in_file(graph, name):
    return DataType[ELEMENTS[graph.types.get(name, double_onnx.FLOAT)][0]]


class IHostMemory(bytearray): ...


class ITensor:
    __slots__ = ("_dtype", "_is_shape_tensor", "_name", "_shape")
    name, dtype, shape, is_shape_tensor = map(
        _readable, ("name", "dtype", "shape", "is_shape_tensor")
    )

    def __init__(self, graph, name, shape=()):
        self._name, self._shape = name, Dims(shape)
        self._dtype = _type_in_file(graph, name)
        # NVIDIA says that a weakly typed network's types are chosen only by the build. Until then,
        # an fp16 constant reads as FLOAT. Here, so does every fp16 tensor that a layer gives.
        is_inside = name in graph.weights or any(name in node.outputs for node in graph.nodes)
        if MAJOR < 10 and is_inside and self._dtype == DataType.HALF:
            self._dtype = DataType.FLOAT
        self._is_shape_tensor = any(
            node.op in ("Reshape", "Expand") and node.inputs[1] == name for node in graph.nodes
        )


class ILayer:
    __slots__ = ("_graph", "_network", "_node", "_precision")
    num_inputs = property(lambda self: len(self._node.inputs))
    num_outputs = property(lambda self: len(self._node.outputs))

    def __init__(self, network, graph, node):
        self._network, self._graph, self._node = weakref.ref(network), graph, node
        self._precision = None

    def get_input(self, index):
        name = self._node.inputs[integer(index)]
        return ITensor(self._graph, name) if name else None

    def get_output(self, index):
        return ITensor(self._graph, self._node.outputs[integer(index)])

    @property
    def type(self):
        if self._node.op == "Cast":
            return LayerType.CAST if HAS_CAST_LAYER else LayerType.IDENTITY
        return LayerType.CONSTANT if self._node.op == "Constant" else LayerType.CONVOLUTION

    def get_output_type(self, index):
        if self.type == LayerType.IDENTITY:
            return _type_in_file(self._graph, self._node.outputs[integer(index)])
        return DataType.FLOAT

    if MAJOR < 11:
        precision = _readable("precision")

        def output_type_is_set(self, index):
            return self.type == LayerType.IDENTITY

        @precision.setter
        def precision(self, dtype):
            self._retype(0, dtype)
            self._precision = dtype

        def set_output_type(self, index, dtype):
            self._retype(index, dtype)

    def _retype(self, index, dtype):
        require(not self._network()._strongly_typed, "a strongly typed network's types are fixed")
        floats = (DataType.FLOAT, DataType.HALF)
        require(self.get_output(index).dtype in floats, "a float type for a layer of indices")
        expect(dtype, DataType)


class IConstantLayer(ILayer):
    """A network gives only an ILayer. To get one of these, the caller assigns to `__class__`."""

    __slots__ = ()

    @property
    def weights(self):
        require(self.type == LayerType.CONSTANT, "this layer is not a constant")
        return np.zeros(1, ELEMENTS[self._graph.types[self._node.outputs[0]]][1])


class ICastLayer(ILayer):
    __slots__ = ()

    @property
    def to_type(self):
        require(self.type == LayerType.CAST, "this layer is not a cast")
        return _type_in_file(self._graph, self._node.outputs[0])


class INetworkDefinition:
    __slots__ = ("__weakref__", "_layers", "_model", "_parser", "_strongly_typed")
    num_inputs = property(lambda self: len(self._model.inputs))
    num_layers = property(lambda self: len(self._layers))

    def __init__(self, flags):
        known = {flag.name: 1 << int(flag) for flag in NetworkDefinitionCreationFlag}
        require(not flags & ~sum(known.values()), "no such flag")
        require(MAJOR >= 10 or flags, "the ONNX parser needs an explicit batch")
        self._strongly_typed = MAJOR >= 11 or bool(flags & known.get("STRONGLY_TYPED", 0))
        self._model, self._layers = None, []

    def get_input(self, index):
        return ITensor(self._model.graph, *list(self._model.inputs.items())[integer(index)])

    def get_layer(self, index):
        return self._layers[integer(index)]


class ParserError:
    def __init__(self, text):
        self._text = text

    def desc(self):
        return self._text


class OnnxParser:
    __slots__ = ("__weakref__", "_errors", "_network")
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        register(logger)
        self._network, self._errors = expect(network, INetworkDefinition), []

    def parse_from_file(self, model):
        expect(model, str)
        try:
            parsed = Model(Path(model).read_bytes(), model)
        except Exception:
            return fail(f"Failed to parse ONNX model from file: {model}", False)
        self._errors = list(_faults(parsed))
        if not self._errors:
            network, graph = self._network, parsed.graph
            network._model, network._parser = parsed, weakref.ref(self)
            weights = [double_onnx.Node(w, "Constant", [], [w]) for w in sorted(graph.weights)]
            network._layers = [ILayer(network, graph, node) for node in (*weights, *graph.nodes)]
        return not self._errors

    def get_error(self, index):
        return ParserError(self._errors[integer(index)])


def _faults(model):
    graph = model.graph
    for name in (*model.inputs, *model.outputs):
        if graph.types[name] not in ELEMENTS:
            yield f"Unsupported ONNX data type of {name}"
    for node in graph.nodes:
        if node.op in _REFUSED:
            yield f"No importer registered for op: {node.op}"
        elif node.op in ("QuantizeLinear", "DequantizeLinear"):
            if graph.types[node.inputs[2]] != double_onnx.INT8:
                yield f"{node.name}: only activation types allowed as input to this layer."
            elif not graph.is_zero(node.inputs[2]):
                yield f"{node.name}: TensorRT only supports symmetric quantization."
            elif MAJOR < 10 and node.op[0] == "D" and node.inputs[0] in graph.weights:
                yield f"{node.name}: int8 weights need a QuantizeLinear node before them."


class IOptimizationProfile:
    __slots__ = ("_shapes",)

    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        shapes = [tuple(Dims(shape)) for shape in (min, opt, max)]
        if len(set(map(len, shapes))) > 1 or any(not 0 <= a <= b <= c for a, b, c in zip(*shapes)):
            raise RuntimeError("Shape provided for max is inconsistent with other shapes.")
        self._shapes[expect(input, str)] = shapes


class ITimingCache:
    def __init__(self, data):
        self._facts = json.loads(data) if data else {"platform": PLATFORM, "timed": []}

    def serialize(self):
        return IHostMemory(json.dumps(self._facts).encode())


class IBuilderConfig:
    __slots__ = ("_flags", "_monitor", "_profiles", "_timings")

    def __init__(self):
        self._flags, self._profiles = {"TF32"}, []
        self._monitor = self._timings = None

    def set_flag(self, flag):
        self._flags.add(expect(flag, BuilderFlag).name)

    def clear_flag(self, flag):
        self._flags.discard(expect(flag, BuilderFlag).name)

    def set_memory_pool_limit(self, pool, pool_size):
        expect(pool, MemoryPoolType)
        integer(pool_size)

    def add_optimization_profile(self, profile):
        self._profiles.append(dict(expect(profile, IOptimizationProfile)._shapes))
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(bytes(memoryview(serialized_timing_cache)))

    def set_timing_cache(self, cache, ignore_mismatch):
        if expect(cache, ITimingCache)._facts["platform"] != PLATFORM and not ignore_mismatch:
            return fail("Timing cache header mismatch.", False)
        self._timings = weakref.ref(cache)
        return True

    if MAJOR >= 10:
        progress_monitor = _readable("monitor")

        @progress_monitor.setter
        def progress_monitor(self, monitor):
            self._monitor = weakref.ref(expect(monitor, IProgressMonitor))


class Builder:
    __slots__ = ()

    def __init__(self, logger):
        gpu.require_context()
        register(logger)

    def create_network(self, flags=0):
        return INetworkDefinition(integer(flags))

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        gpu.require_context()
        model, flags = expect(network, INetworkDefinition)._model, config._flags
        require(model and network._parser(), "the parser, which owns the weights, is gone")
        half = double_onnx.FLOAT16 in model.graph.types.values()
        if network._strongly_typed and flags - {"TF32"}:
            return fail("A strongly typed network takes no precision flags.")
        quantized = any(node.op == "QuantizeLinear" for node in model.graph.nodes)
        if not network._strongly_typed and (
            half > ("FP16" in flags) or quantized > ("INT8" in flags)
        ):
            return fail("The network has a precision that is not configured in the builder.")
        profile = config._profiles[0] if config._profiles else {}
        if set(profile) != {name for name, shape in model.inputs.items() if -1 in shape}:
            return fail("Network has dynamic inputs, but no optimization profile covers them.")
        try:
            bounds = [
                model.output_shapes({**model.inputs, **{n: s[end] for n, s in profile.items()}})
                for end in ((0, 2) if profile else (0,))
            ]
        except Exception as cause:
            return fail(f"Shape Error: {cause}")
        outputs = {
            name: [a if a == b else -1 for a, b in zip(bounds[0][name], bounds[-1][name])]
            for name in model.outputs
        }
        for name in model.data_dependent.intersection(outputs):
            outputs[name] = model.outputs[name]
        if config._monitor:
            config._monitor().phase_start("Building engine", None, 1)
            require(config._monitor().step_complete("Building engine", 0) is True, "cancelled")
            config._monitor().phase_finish("Building engine")
        timed = config._timings()._facts["timed"] if config._timings else []
        layers = zlib.crc32(repr(model.graph.nodes).encode())
        # An engine says how it was built, for the tests to read.
        facts = {
            "flags": sorted(flags),
            "fp16": half,
            "kept_fp32": [layer._node.op for layer in network._layers if layer._precision],
            "reused_timings": layers in timed,
            "tf32_override": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        }
        timed.append(layers)
        return IHostMemory(serialize(model, profile=profile, outputs=outputs, **facts))
