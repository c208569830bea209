"""The table of runtimes. A runtime's module is imported only when it is used."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from sdk.errors import UnavailableError
from sdk.runtimes.base import Capability, Launch, Runner


class Backend(NamedTuple):
    """One provider of one runtime, and the variants that race on it."""

    runtime: str
    provider: str
    module: str
    variants: tuple[str, ...]
    # Seconds allowed for loading a model, which for TensorRT includes building the engine.
    load_limit: float = 300
    # Only one process at a time can use it.
    exclusive: bool = False


_GPU_FLOAT = ("onnx-fp32", "onnx-fp16")
_TENSORRT = (*_GPU_FLOAT, "onnx-int8-symmetric")
_ONNX = (*_TENSORRT, "onnx-int8", "onnx-int8-dynamic", "onnx-mixed")

BACKENDS = (
    Backend("onnxruntime", "cpu", "ort", _ONNX),
    Backend("onnxruntime", "cuda", "ort", _GPU_FLOAT),
    Backend("onnxruntime", "tensorrt", "ort", _TENSORRT, load_limit=1800),
    Backend("tensorrt", "tensorrt", "trt", _TENSORRT, load_limit=1800),
    Backend("litert", "cpu", "litert", ("tflite-fp32", "tflite-int8")),
    Backend("litert", "edgetpu", "litert", ("edgetpu-int8",), exclusive=True),
    Backend("torch", "cpu", "torchscript", ()),
)
ACCELERATORS = tuple(dict.fromkeys(each.provider for each in BACKENDS if each.provider != "cpu"))


def find_backend(runtime: str, provider: str) -> Backend:
    for backend in BACKENDS:
        if (backend.runtime, backend.provider) == (runtime, provider):
            return backend
    raise UnavailableError(f"This edgeship cannot run {runtime} on {provider}. Upgrade edgeship.")


def probe(runtime: str, provider: str) -> Capability:
    """Try a provider for real. It may crash the process, so call it in a child."""
    module = importlib.import_module(f"{__name__}.{find_backend(runtime, provider).module}")
    capability: Capability = module.probe(provider)
    return capability


def open_runner(launch: Launch) -> Runner:
    backend = find_backend(launch.runtime, launch.provider)
    runner: Runner = importlib.import_module(f"{__name__}.{backend.module}").open_runner(launch)
    return runner
