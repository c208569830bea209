import enum
import os

import double_gpu
import double_onnx

if os.environ["DOUBLE_REAL_CUDA"]:
    import real_gpu as gpu
else:
    gpu = double_gpu

VERSION = os.environ["DOUBLE_TENSORRT"]
MAJOR = int(VERSION.split(".")[0])
HAS_CAST_LAYER = not VERSION.startswith("8.5")

__all__ = [
    "BuilderFlag",
    "DataType",
    "Dims",
    "ILogger",
    "IOutputAllocator",
    "LayerType",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "init_libnvinfer_plugins",
    *(["IProgressMonitor"] if MAJOR >= 10 else []),
]


class _Enum(enum.Enum):
    """Like the real ones, it turns into an int only when asked."""

    def __int__(self):
        return self.value


def _by_version(name, eight, ten, eleven):
    return _Enum(name, {8: eight, 10: ten, 11: eleven}[MAJOR])


_TYPES = {"FLOAT": 0, "HALF": 1, "INT8": 2, "INT32": 3, "BOOL": 4, "UINT8": 5}
DataType = _Enum("DataType", _TYPES if MAJOR < 10 else {**_TYPES, "INT64": 8})
MemoryPoolType = _Enum("MemoryPoolType", {"WORKSPACE": 0})
TensorFormat = _Enum("TensorFormat", {"LINEAR": 0})
TensorIOMode = _Enum("TensorIOMode", {"NONE": 0, "INPUT": 1, "OUTPUT": 2})
TensorLocation = _Enum("TensorLocation", {"DEVICE": 0, "HOST": 1})
BuilderFlag = _by_version(
    "BuilderFlag",
    {"FP16": 0, "INT8": 1, "TF32": 7, "PREFER_PRECISION_CONSTRAINTS": 11},
    {"FP16": 0, "INT8": 1, "TF32": 6, "PREFER_PRECISION_CONSTRAINTS": 10},
    {"TF32": 6},
)
# The double's layers are whole ONNX nodes, and CONVOLUTION stands for any that computes.
LayerType = _by_version(
    "LayerType",
    {"CONVOLUTION": 0, "CONSTANT": 19, "IDENTITY": 21, **({"CAST": 47} if HAS_CAST_LAYER else {})},
    {"CONVOLUTION": 0, "CAST": 1, "CONSTANT": 19, "IDENTITY": 20},
    {"CONVOLUTION": 0, "CAST": 1, "CONSTANT": 19, "IDENTITY": 20},
)
NetworkDefinitionCreationFlag = _by_version(
    "NetworkDefinitionCreationFlag",
    {"EXPLICIT_BATCH": 0},
    {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1},
    {"STRONGLY_TYPED": 0},
)

# ONNX's element types: as TensorRT holds them, in its own and numpy's words, and as the model does.
ELEMENTS = {
    double_onnx.FLOAT: ("FLOAT", "float32", "float32"),
    double_onnx.FLOAT16: ("HALF", "float16", "float16"),
    double_onnx.INT8: ("INT8", "int8", "int8"),
    double_onnx.UINT8: ("UINT8", "uint8", "uint8"),
    double_onnx.INT32: ("INT32", "int32", "int32"),
    double_onnx.INT64: ("INT32", "int32", "int64") if MAJOR < 10 else ("INT64", "int64", "int64"),
    double_onnx.BOOL: ("BOOL", "bool", "bool"),
}


class Dims:
    __slots__ = ("_sizes",)

    def __init__(self, shape):
        if not isinstance(shape, (tuple, list, Dims)):
            raise TypeError("incompatible function arguments")
        self._sizes = tuple(map(double_gpu.integer, shape))

    def __len__(self):
        return len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


class Callback:
    """The base of what an application implements."""

    def __init__(self):
        self._constructed = True


class ILogger(Callback):
    Severity = _Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    def log(self, severity, msg):
        raise NotImplementedError


class IOutputAllocator(Callback): ...


class IProgressMonitor(Callback):
    def phase_start(self, phase_name, parent_phase, num_steps):
        raise NotImplementedError

    def step_complete(self, phase_name, step):
        raise NotImplementedError

    def phase_finish(self, phase_name):
        raise NotImplementedError


def expect(value, kind):
    if not isinstance(value, kind) or (isinstance(value, Callback) and not value._constructed):
        raise TypeError(f"incompatible function arguments: {kind.__name__} is required")
    return value


_logger = None


def register(logger):
    global _logger
    _logger = _logger or expect(logger, ILogger)
    double_gpu.require(logger is _logger, "TensorRT takes one logger a process")


def fail(message, result=None):
    """Real calls log why they failed, and answer None or False."""
    _logger.log(ILogger.Severity.ERROR, message)
    return result


def init_libnvinfer_plugins(logger, namespace):
    register(logger)
    expect(namespace, str)
    return True
