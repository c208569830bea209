"""Convert, check, sign and deploy models from the host. Each command is one function here."""

import importlib
from typing import TYPE_CHECKING, Any

import sdk as _sdk  # noqa: F401 - silences ONNX Runtime's telemetry before anything imports it

if TYPE_CHECKING:
    from host_tools.fleet.bundles import build
    from host_tools.fleet.checkup import doctor
    from host_tools.fleet.deployment import deploy
    from host_tools.fleet.monitoring import logs, status
    from host_tools.fleet.withdrawal import remove, rollback
    from host_tools.graph.editing import edit
    from host_tools.graph.extraction import extract
    from host_tools.graph.simplification import simplify
    from host_tools.graph.splitting import split
    from host_tools.inspection.inspector import inspect

__all__ = [
    "build",
    "deploy",
    "doctor",
    "edit",
    "extract",
    "inspect",
    "logs",
    "remove",
    "rollback",
    "simplify",
    "split",
    "status",
]

# Imported on first use, so that `edge --help` loads neither onnx nor a runtime.
_LATE = {
    "build": "fleet.bundles",
    "deploy": "fleet.deployment",
    "doctor": "fleet.checkup",
    "edit": "graph.editing",
    "extract": "graph.extraction",
    "inspect": "inspection.inspector",
    "logs": "fleet.monitoring",
    "remove": "fleet.withdrawal",
    "rollback": "fleet.withdrawal",
    "simplify": "graph.simplification",
    "split": "graph.splitting",
    "status": "fleet.monitoring",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'host_tools' has no attribute {name!r}")
        return getattr(importlib.import_module(f"host_tools.{_LATE[name]}"), name)
