"""Imports ncnn so that its threads sleep between calls."""

from __future__ import annotations

import importlib
import importlib.util
import os
import threading
from typing import Any

from sdk.base.text import one_line
from sdk.hardware import fixes
from sdk.hardware.packages import NCNN

# This is the last release for Python 3.8, and the host's pnnx writes for it. An older one would
# ignore the layer options that it lacks.
_OLDEST = (1, 0, 20260526)
_FIRST_TO_RELEASE_THE_LOCK = (1, 0, 20261020)
_WAIT_POLICY = "OMP_WAIT_POLICY"
_importing = threading.Lock()


def is_installed() -> bool:
    return importlib.util.find_spec("ncnn") is not None


def import_runtime() -> Any:
    if not is_installed():
        raise fixes.FixableError("ncnn is not installed.", fixes.install(NCNN))
    try:
        ncnn = _import_with_sleeping_threads()
        version = _version(ncnn)
    except (ImportError, OSError, AttributeError, ValueError) as cause:
        reason = f"ncnn is installed, but does not load: {one_line(cause)}."
        raise fixes.FixableError(reason, fixes.reinstall(NCNN)) from cause
    if version < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise fixes.FixableError(
            f"ncnn {ncnn.__version__} is older than {oldest}.", fixes.install(NCNN)
        )
    return ncnn


def holds_interpreter_lock(ncnn: Any) -> bool:
    """Whether this release keeps Python's other threads waiting while it computes."""
    return _version(ncnn) < _FIRST_TO_RELEASE_THE_LOCK


def _version(ncnn: Any) -> tuple[int, ...]:
    return tuple(map(int, ncnn.__version__.split(".")[:3]))


def _import_with_sleeping_threads() -> Any:
    """ncnn's own copy of OpenMP reads the variable as it loads. No other library must see it."""
    with _importing:
        if _WAIT_POLICY in os.environ:
            return importlib.import_module("ncnn")
        os.environ[_WAIT_POLICY] = "PASSIVE"
        try:
            return importlib.import_module("ncnn")
        finally:
            del os.environ[_WAIT_POLICY]
