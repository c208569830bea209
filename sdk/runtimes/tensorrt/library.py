"""Imports TensorRT and records its logged errors, since a failed call gives only None or False."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

from sdk.base.text import one_line
from sdk.errors import EdgeError
from sdk.hardware import fixes
from sdk.hardware.board import read_board
from sdk.runtimes.forking import leak
from sdk.runtimes.tensorrt import cuda


class Library:
    """TensorRT 8.5 or later. It allows one logger a process, so there is one of these."""

    def __init__(self, trt: Any) -> None:
        self.api = trt
        self.version: str = trt.__version__
        self._errors: deque[str] = deque(maxlen=8)
        errors, worst = self._errors, int(trt.ILogger.Severity.ERROR)

        class Logger(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, msg: str) -> None:
                if int(severity) <= worst:
                    errors.append(msg)

        self.logger = Logger()
        leak(self.logger)  # Engines still log while they are destroyed at exit.

    def forget_errors(self) -> None:
        self._errors.clear()

    def failure(self, subject: str) -> EdgeError:
        """The error for a call that has just failed."""
        said = " ".join(dict.fromkeys(self._errors.copy()))
        self.forget_errors()
        return cuda.failure(subject, said or "it gave no reason")

    def runtime(self) -> Any:
        return self._create(self.api.Runtime)

    def builder(self) -> Any:
        return self._create(self.api.Builder)

    def _create(self, kind: Any) -> Any:
        self.forget_errors()
        self.api.init_libnvinfer_plugins(self.logger, "")
        try:
            return kind(self.logger)
        except TypeError as cause:  # The binding's word for a null pointer from the library.
            raise self.failure(f"TensorRT {self.version} does not start") from cause


@functools.lru_cache(maxsize=None)
def load_library() -> Library:
    try:
        import tensorrt
    except (ImportError, OSError) as cause:
        absent = isinstance(cause, ModuleNotFoundError) and cause.name == "tensorrt"
        board = read_board()
        if absent:
            fix = fixes.install_tensorrt(board)
            raise fixes.FixableError("TensorRT is not installed.", fix) from cause
        reason = f"TensorRT is installed, but does not load: {one_line(cause)}."
        raise fixes.FixableError(reason, fixes.repair_tensorrt(board, str(cause))) from cause
    if not hasattr(tensorrt.IExecutionContext, "execute_async_v3"):
        raise fixes.FixableError(
            f"TensorRT {tensorrt.__version__} is too old: edgeship needs 8.5, from JetPack 5.1.",
            "sudo apt install nvidia-jetpack  # after moving the board to JetPack 5.1 or later"
            if read_board().kind == "jetson"
            else fixes.pip("install", "--upgrade", "tensorrt"),
        )
    return Library(tensorrt)
