"""Convert, check, sign and deploy models from the host. Each command is one function here."""

import ast
import importlib
import pkgutil
from typing import Any

import sdk as _sdk  # noqa: F401 - silences ONNX Runtime's telemetry before anything imports it

# Imported on first use, so that `edge --help` loads neither onnx nor a runtime.
_MODULES = {
    alias.name: statement.module
    for statement in ast.parse(pkgutil.get_data(__name__, "__init__.pyi")).body
    for alias in statement.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'host_tools' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
