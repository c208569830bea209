"""Imports ONNX Runtime safely, and opens sessions that run where they are told or not at all."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from sdk.base.text import one_line
from sdk.errors import UnavailableError
from sdk.hardware import fixes
from sdk.hardware.board import read_board
from sdk.hardware.cpus import has_cores_offline
from sdk.hardware.packages import ONNXRUNTIME, aborts_with_cores_offline

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "xnnpack": "XnnpackExecutionProvider",
    "openvino": "OpenVINOExecutionProvider",
}
NVIDIA = ("cuda", "tensorrt")
# Providers by our names, best first, each with its options.
Chain = Sequence[Tuple[str, Mapping[str, str]]]

# For OpenVINO, as a provider or on its own.
OPENVINO_SETTINGS = {
    # Left alone, it computes in bf16 or fp16 where it can, and rounds activations to int8.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
    # It would pin the threads of every model to the same first cores.
    "ENABLE_CPU_PINNING": "NO",
}

# By default its threads spin for tens of milliseconds after a call, which is all the time between
# two camera frames. Versions that do not know the setting ignore it.
_SHORT_SPIN = {"session.intra_op.spin_duration_us": "2000"}
# On the CPU this fused kernel is several times slower than the two that it replaces.
_NO_SLOW_FUSION = {"optimization.disable_specified_optimizers": "SkipLayerNormFusion"}


def import_runtime() -> Any:
    if "onnxruntime" not in sys.modules:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        _refuse_known_crashes()
    try:
        import onnxruntime
    except ImportError as cause:
        if isinstance(cause, ModuleNotFoundError) and cause.name == "onnxruntime":
            reason, fix = "ONNX Runtime is not installed.", fixes.install(ONNXRUNTIME)
        else:
            reason = f"ONNX Runtime is installed, but does not load: {one_line(cause)}."
            board = read_board()
            fix = fixes.reinstall(ONNXRUNTIME)
            fix = fixes.install_onnxruntime_gpu(board) if board.kind == "jetson" else fix
        raise fixes.FixableError(reason, fix) from cause
    return onnxruntime


def installed_version() -> str | None:
    """Read the installed version without importing it, because an import may crash."""
    with suppress(OSError, ValueError):
        spec = importlib.util.find_spec("onnxruntime")
        source = Path(spec.origin).read_bytes() if spec and spec.origin else b""
        if match := re.search(rb'^__version__ = "(\d+\.\d+[^"]*)"', source, re.MULTILINE):
            return match[1].decode()
    return None


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _refuse_known_crashes() -> None:
    version = installed_version()
    if version is None:
        return
    if release(version) < (1, 19) and release(np.__version__) >= (2,):
        reason = f"ONNX Runtime {version} crashes with numpy {np.__version__}."
        raise fixes.FixableError(reason, fixes.pip("install", "numpy<2"))
    on_arm = platform.machine() == "aarch64"
    if release(version) == (1, 21, 0) and on_arm and "asimdhp" not in read_board().features:
        reason = "ONNX Runtime 1.21.0 uses instructions that this processor lacks."
        raise fixes.FixableError(reason, fixes.install(ONNXRUNTIME))
    if on_arm and aborts_with_cores_offline(version) and has_cores_offline() and not _is_for_gpu():
        reason = (
            f"ONNX Runtime {version} aborts while some cores are offline, as they are in a "
            "Jetson's lower power modes."
        )
        raise fixes.FixableError(reason, fixes.install(ONNXRUNTIME))


def _is_for_gpu() -> bool:
    """Return whether this is a GPU build, as JetPack's lack the assertion that aborts."""
    spec = importlib.util.find_spec("onnxruntime")
    folder = Path(spec.origin if spec and spec.origin else "").parent
    return (folder / "capi/libonnxruntime_providers_cuda.so").exists()


def require_provider(ort: Any, provider: str) -> None:
    version = ort.__version__
    if PROVIDERS[provider] not in ort.get_available_providers():
        reason = f"This build of ONNX Runtime {version} has no {provider} provider."
    elif provider == "tensorrt" and release(version) < (1, 15):
        # It rejects the options for shape profiles and the timing cache.
        reason = f"The tensorrt provider needs ONNX Runtime 1.15 or later, and this is {version}."
    else:
        return
    fix = fixes.install_gpu_provider(read_board(), provider) if provider in NVIDIA else None
    raise fixes.FixableError(reason, fix) if fix else UnavailableError(reason)


def session_options(
    ort: Any, threads: int, settings: Mapping[str, str], provider: str = "cpu"
) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Whatever fails is raised too.
    if provider in ("xnnpack", "openvino"):  # They bring threads of their own.
        options.intra_op_num_threads = 1
    if provider == "openvino":  # It optimises the plain graph better than a rewritten one.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ours = {**_SHORT_SPIN, **(_NO_SLOW_FUSION if provider == "cpu" else {})}
    for key, value in {**ours, **settings}.items():
        options.add_session_config_entry(key, value)
    return options


def provider_options(provider: str, threads: int) -> dict[str, str]:
    """Return options that hold a provider to the file's precision and to `threads`."""
    return {
        "xnnpack": {"intra_op_num_threads": str(threads)},
        "openvino": {
            "device_type": "CPU",
            "precision": "FP32",
            "num_of_threads": str(threads),
            "num_streams": "1",
            "load_config": json.dumps({"CPU": OPENVINO_SETTINGS}),
        },
    }.get(provider, {})


def open_session(ort: Any, model: str | bytes, options: Any, chain: Chain) -> Any:
    """Open a session on `chain`. Raises `UnavailableError`, or the runtime's own errors."""
    providers = [(PROVIDERS[name], dict(values)) for name, values in chain]
    session_class = _without_retry(ort) if chain[0][0] in NVIDIA else ort.InferenceSession
    session = session_class(model, options, providers=providers, enable_fallback=0)
    session.disable_fallback()
    # Whatever it is told, it opens on the CPU when a GPU provider's libraries do not load.
    if (actual := session.get_providers()[0]) != providers[0][0]:
        raise UnavailableError(f"the session opened on {actual} instead")
    return session


def _without_retry(ort: Any) -> Any:
    """Return a session class that raises the first error, in every version.

    The versions for JetPack 5 ignore `enable_fallback`. After an error they open the model again,
    on CUDA with its default options, which hides the error and allows TF32.
    """

    class Session(ort.InferenceSession):  # type: ignore[misc]
        _enable_fallback = property(lambda self: False, lambda self, value: None)

    return Session
