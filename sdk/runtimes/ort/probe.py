"""Finds out whether a provider of ONNX Runtime works, by running a model of one operator on it."""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import contextmanager
from typing import IO, Any, Callable, Iterator

import numpy as np

from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError, UnavailableError
from sdk.hardware import fixes
from sdk.hardware.board import read_board
from sdk.hardware.capability import Capability
from sdk.hardware.packages import ONNXRUNTIME
from sdk.limits import KIB
from sdk.runtimes.ort.session import (
    NVIDIA,
    import_runtime,
    installed_version,
    open_session,
    provider_options,
    require_provider,
    session_options,
)
from sdk.runtimes.tensorrt import cuda

# Every ONNX Runtime since 1.8 loads these.
_OPSET, _IR_VERSION = 13, 7


def try_provider(provider: str) -> Capability:
    version = installed_version() if provider == "cpu" else None
    try:
        ort = import_runtime()
        require_provider(ort, provider)
        version = ort.__version__
        with tempfile.TemporaryFile() as log, _stderr_into(log):
            check_provider(ort, provider, log)
    except EdgeError as error:
        return fixes.unavailable("onnxruntime", provider, error, version)
    max_opset = _highest(lambda opset: _loads(ort, tiny_model(opset=opset)), _OPSET)
    max_ir = _highest(lambda number: _loads(ort, tiny_model(ir_version=number)), _IR_VERSION)
    return Capability(
        "onnxruntime", provider, True, version, max_opset=max_opset, max_ir_version=max_ir
    )


def check_provider(ort: Any, provider: str, log: IO[bytes] | None = None) -> None:
    """Raise `UnavailableError` or `BusyError` unless the provider gives a right answer."""
    if provider in NVIDIA:
        cuda.claim.make()
    try:
        chain = [(provider, provider_options(provider, 1))]
        session = open_session(ort, tiny_model(), session_options(ort, 1, {}, provider), chain)
        answer = session.run(None, {"x": np.array([[-1, 2]], np.float32)})[0].tolist()
        if answer != [[0, 2]]:
            raise UnavailableError(f"it says that Relu(-1, 2) is {answer}")
    except Exception as cause:
        why = _logged_cause(log) or one_line(cause)
        subject = f"ONNX Runtime's {provider} provider does not work"
        if isinstance(error := cuda.failure(subject, why), BusyError) and provider in NVIDIA:
            raise error from cause
        if provider not in ("cpu", *NVIDIA):
            raise UnavailableError(f"{subject}: {why.rstrip('.')}.") from cause
        fix = "edge-agent doctor" if log is None else _fix(provider, why)
        raise fixes.FixableError(f"{subject}: {why.rstrip('.')}.", fix) from cause


def tiny_model(opset: int = _OPSET, ir_version: int = _IR_VERSION) -> bytes:
    """`y = Relu(x)` on floats of shape (1, 2), in protobuf: devices have no onnx package."""

    def number(field: int, value: int) -> bytes:
        return bytes([field << 3, value])

    def part(field: int, *content: bytes) -> bytes:
        return bytes([field << 3 | 2, sum(map(len, content))]) + b"".join(content)

    shape = part(2, part(1, number(1, 1)), part(1, number(1, 2)))
    floats = part(2, part(1, number(1, 1), shape))
    node = part(1, part(1, b"x"), part(2, b"y"), part(4, b"Relu"))
    ends = part(11, part(1, b"x"), floats), part(12, part(1, b"y"), floats)
    graph = part(7, node, part(2, b"probe"), *ends)
    return number(1, ir_version) + graph + part(8, number(2, opset))


def _fix(provider: str, why: str) -> str:
    board = read_board()
    if provider == "cpu":
        return fixes.reinstall(ONNXRUNTIME)
    if "cannot open shared object" not in why:
        return fixes.reach_gpu(board)
    if board.kind == "jetson":  # The wheel is for another JetPack's CUDA or cuDNN.
        return fixes.install_onnxruntime_gpu(board)
    return fixes.install_gpu_libraries(provider)


def _loads(ort: Any, model: bytes) -> bool:
    try:
        open_session(ort, model, session_options(ort, 1, {}), [("cpu", {})])
    except Exception:
        return False
    return True


def _highest(works: Callable[[int], bool], low: int, high: int = 100) -> int:
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if works(middle) else (low, middle)
    return low


@contextmanager
def _stderr_into(log: IO[bytes]) -> Iterator[None]:
    """Capture the native stderr, the only place that says why a GPU provider did not start."""
    original = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _logged_cause(log: IO[bytes] | None) -> str | None:
    if log is None:
        return None
    log.seek(0)
    said = log.read(64 * KIB).decode(errors="replace")
    match = re.search(r"\S+: cannot open shared object file|CUDA failure \d+: [^;\n]+", said)
    return match[0] if match else None
