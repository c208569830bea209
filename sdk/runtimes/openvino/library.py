"""Imports OpenVINO without telemetry, which a plain import sends and writes to the home folder."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from typing import Any

from sdk.base.text import one_line
from sdk.hardware import fixes
from sdk.hardware.packages import OPENVINO

_TELEMETRY = "openvino_telemetry"
_importing = threading.Lock()


def is_installed() -> bool:
    return "openvino" in sys.modules or importlib.util.find_spec("openvino") is not None


def import_runtime() -> Any:
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    if not is_installed():
        raise fixes.FixableError("OpenVINO is not installed.", fixes.install(OPENVINO))
    with _importing:
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
        # Older telemetry packages ignore the variable. Without the package, it takes a stub.
        hide = _TELEMETRY not in sys.modules
        if hide:
            sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("openvino")
        except (ImportError, OSError) as cause:
            reason = f"OpenVINO is installed, but does not load: {one_line(cause)}."
            fix = fixes.reinstall(OPENVINO)
            raise fixes.FixableError(reason, fix) from cause
        finally:
            if hide:
                del sys.modules[_TELEMETRY]
