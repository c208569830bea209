"""The table of runtimes. A runtime's module is imported only when it is used."""

from __future__ import annotations

import importlib
import importlib.util
import os
from types import ModuleType
from typing import NamedTuple

from msgspec.structs import replace

from sdk.bundle.manifest import Variant
from sdk.errors import UnavailableError
from sdk.hardware.board import read_board
from sdk.hardware.capability import Capability
from sdk.hardware.packages import LITERT, NCNN, ONNXRUNTIME, OPENVINO, Package
from sdk.runtimes.runner import Runner, RunnerConfig

_NO_FP16 = "This processor has no fp16 arithmetic, which takes an Arm core with asimdhp."


class Backend(NamedTuple):
    """One provider of one runtime, and the variants that race on it."""

    runtime: str
    provider: str
    # Its folder in `sdk/runtimes`.
    folder: str
    variants: tuple[str, ...]
    # What the installer gives a device whose target has one of those variants.
    packages: tuple[Package, ...] = ()
    # The host's distributions that build and check for it. A bundle records their versions.
    tools: tuple[str, ...] = ()
    # Its runtime is the usual one for its kind of file, so output leaves that name out.
    usual: bool = False
    # It builds an engine on the device before it can run a model. Apps never start that build.
    builds_engine: bool = False
    # A change of `Capability.hardware` calls for a new race.
    hardware_matters: bool = True
    # Seconds allowed for loading a model, which for TensorRT includes building the engine.
    load_limit: float = 300
    # Only one process at a time can use it.
    exclusive: bool = False
    # It computes on the processor, so it races with several numbers of threads.
    threaded: bool = False
    # Few builds of the runtime have it, so its absence is not worth a word.
    rare: bool = False
    # It still works in a child that was forked after it was used.
    forks: bool = False
    # It can cache its optimised graph: see compile_cache.py.
    caches_graph: bool = False
    # It computes in float64 where the model does. Others round that to fp32 without a word.
    float64: bool = False
    # Its arithmetic on 64-bit integers is exact. Others work in 32 bits, or even in float32.
    int64: bool = False
    # It draws new noise on every call, and can hold it still for the replay.
    noise: bool = False
    # Given an fp16 file, it may also run in fp16 the nodes that the file keeps in fp32.
    spreads_fp16: bool = False
    # int8 races on it only once the host has put it through the full check on this runtime.
    int8_kernels: str | None = None
    # The variant for which it computes an fp32 file in fp16. That takes an Arm core with fp16.
    arm_fp16: str | None = None

    def precision_for(self, variant: Variant) -> str:
        """The precision to ask of it. Every variant of a model that is fp16 itself says "fp16"."""
        is_own_fp16 = variant.precision == "fp16" and self.arm_fp16 not in (None, variant.name)
        return "fp32" if is_own_fp16 else variant.precision

    def why_not_here(self, variant: str, capability: Capability) -> str | None:
        """Why this processor cannot run the variant, although the backend works."""
        lacks_fp16 = capability.works and not capability.arm_fp16
        return _NO_FP16 if variant == self.arm_fp16 and lacks_fp16 else None

    def why_inexact(self, wide_integers: str | None) -> str | None:
        """Why it must not run a model with that `Manifest.wide_integers`, if so."""
        if wide_integers and not self.int64:
            return f"{wide_integers}, which it would not keep exact"
        return None


_GPU_FLOAT = ("onnx-fp32", "onnx-fp16")
_TENSORRT = (*_GPU_FLOAT, "onnx-int8-symmetric")
_ONNX = (*_TENSORRT, "onnx-int8", "onnx-int8-dynamic", "onnx-mixed")
_STATIC = ("onnx-fp32", "onnx-int8", "onnx-mixed")
_OPENVINO = (*_STATIC, "onnx-bf16", "openvino-fp16")

BACKENDS = (
    Backend(
        "onnxruntime",
        "cpu",
        "ort",
        _ONNX,
        packages=(ONNXRUNTIME,),
        tools=("onnx", "onnx-ir", "onnxruntime", "onnxsim", "onnxslim"),
        usual=True,
        threaded=True,
        forks=True,
        caches_graph=True,
        float64=True,
        int64=True,
        noise=True,
    ),
    Backend("onnxruntime", "cuda", "ort", _GPU_FLOAT, float64=True, int64=True, noise=True),
    Backend(
        "onnxruntime",
        "tensorrt",
        "ort",
        _TENSORRT,
        builds_engine=True,
        load_limit=1800,
        spreads_fp16=True,
    ),
    # These two leave integers to the CPU provider.
    Backend("onnxruntime", "xnnpack", "ort", _STATIC, threaded=True, rare=True, int64=True),
    Backend(
        "onnxruntime", "openvino", "ort", _STATIC, threaded=True, rare=True, int8_kernels="openvino"
    ),
    Backend(
        "openvino",
        "cpu",
        "openvino",
        _OPENVINO,
        packages=(OPENVINO,),
        tools=("openvino",),
        threaded=True,
        caches_graph=True,
        int8_kernels="openvino",
        arm_fp16="openvino-fp16",
    ),
    Backend("tensorrt", "tensorrt", "tensorrt", _TENSORRT, builds_engine=True, load_limit=1800),
    Backend(
        "litert",
        "cpu",
        "litert",
        ("tflite-fp32", "tflite-fp16", "tflite-int8"),
        packages=(LITERT,),
        tools=("ai-edge-litert",),
        usual=True,
        hardware_matters=False,
        threaded=True,
        forks=True,
        arm_fp16="tflite-fp16",
    ),
    Backend(
        "litert", "edgetpu", "litert", ("edgetpu-int8",), hardware_matters=False, exclusive=True
    ),
    Backend(
        "ncnn",
        "cpu",
        "ncnn",
        ("ncnn-fp32", "ncnn-fp16"),
        packages=(NCNN,),
        tools=("ncnn",),
        usual=True,
        threaded=True,
        arm_fp16="ncnn-fp16",
    ),
    Backend("torch", "cpu", "torch", (), threaded=True, float64=True, int64=True),
)
ACCELERATORS = tuple(dict.fromkeys(each.provider for each in BACKENDS if not each.threaded))
ARM_FP16_VARIANTS = tuple(each.arm_fp16 for each in BACKENDS if each.arm_fp16)
USUAL_RUNTIMES = tuple(each.runtime for each in BACKENDS if each.usual)


def find_backend(runtime: str, provider: str) -> Backend:
    for backend in BACKENDS:
        if (backend.runtime, backend.provider) == (runtime, provider):
            return backend
    raise UnavailableError(
        f"This edgeship cannot run {runtime} on {provider}. Give the app and the agent the same "
        "version of edgeship."
    )


def backends_for(variant: str) -> list[Backend]:
    """The backends that can run the variant. The first is its default."""
    return [backend for backend in BACKENDS if variant in backend.variants]


def is_offered(runtime: str) -> bool:
    """Whether the package of that name is installed, and not left out. It imports nothing."""
    return not _is_skipped(runtime) and importlib.util.find_spec(runtime) is not None


def _is_skipped(runtime: str) -> bool:
    return runtime in os.environ.get("EDGE_SKIP_RUNTIMES", "").replace(",", " ").split()


def probe(runtime: str, provider: str) -> Capability:
    """Try a provider for real. It may crash the process, so call it in a child."""
    if _is_skipped(runtime):
        return Capability(runtime, provider, False, reason="EDGE_SKIP_RUNTIMES leaves it out.")
    backend = find_backend(runtime, provider)
    capability: Capability = _module(backend).probe(provider)
    return replace(capability, arm_fp16=bool(backend.arm_fp16) and _has_arm_fp16())


def _has_arm_fp16() -> bool:
    return "asimdhp" in read_board().features


def import_runtime(backend: Backend) -> None:
    """Import the library of a backend that `caches_graph`, so that timing a load omits it."""
    _module(backend).import_runtime()


def open_runner(config: RunnerConfig) -> Runner:
    backend = find_backend(config.runtime, config.provider)
    # Each of these runtimes would compute in fp32 there, and say nothing.
    if backend.arm_fp16 and config.precision == "fp16" and not _has_arm_fp16():
        raise UnavailableError(_NO_FP16)
    runner: Runner = _module(backend).open_runner(config)
    return runner


def _module(backend: Backend) -> ModuleType:
    return importlib.import_module(f"sdk.runtimes.{backend.folder}.backend")
