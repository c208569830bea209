"""Convert, check, sign and deploy models from the host. Each command is one function here."""

import importlib
from typing import TYPE_CHECKING, Any

import sdk as _sdk  # noqa: F401 - silences ONNX Runtime's telemetry before anything imports it

if TYPE_CHECKING:
    from host_tools.benching.benchmark import bench as bench
    from host_tools.benching.runs import bench_history as bench_history
    from host_tools.dashboard.server import open_dashboard as open_dashboard
    from host_tools.enrolment.adding import add_device as add_device
    from host_tools.enrolment.approval import approve_devices as approve_devices
    from host_tools.enrolment.brokers import init as init
    from host_tools.enrolment.join_tokens import create_join_token as create_join_token
    from host_tools.enrolment.keys import add_key as add_key
    from host_tools.enrolment.keys import list_keys as list_keys
    from host_tools.enrolment.keys import replace_keys as replace_keys
    from host_tools.enrolment.keys import revoke_key as revoke_key
    from host_tools.enrolment.register import list_devices as list_devices
    from host_tools.enrolment.register import remove_device as remove_device
    from host_tools.fleet.bundles import build as build
    from host_tools.fleet.checkup import doctor as doctor
    from host_tools.fleet.deployment import deploy as deploy
    from host_tools.fleet.monitoring import logs as logs
    from host_tools.fleet.monitoring import status as status
    from host_tools.fleet.withdrawal import remove as remove
    from host_tools.fleet.withdrawal import rollback as rollback
    from host_tools.graph.editing import edit as edit
    from host_tools.graph.extraction import extract as extract
    from host_tools.graph.splitting import split as split
    from host_tools.hub.service import run_hub as run_hub
    from host_tools.hub.setup import init_hub as init_hub
    from host_tools.inspection.inspector import inspect as inspect
    from host_tools.toolbox.comparison import compare as compare
    from host_tools.toolbox.conversion import convert as convert
    from host_tools.toolbox.quantization import quantize as quantize
    from host_tools.toolbox.simplifying import simplify as simplify

# Imported on first use, so that `edge --help` loads neither onnx nor a runtime.
_LATE = {
    "add_device": "enrolment.adding",
    "add_key": "enrolment.keys",
    "approve_devices": "enrolment.approval",
    "bench": "benching.benchmark",
    "bench_history": "benching.runs",
    "build": "fleet.bundles",
    "compare": "toolbox.comparison",
    "convert": "toolbox.conversion",
    "create_join_token": "enrolment.join_tokens",
    "deploy": "fleet.deployment",
    "doctor": "fleet.checkup",
    "edit": "graph.editing",
    "extract": "graph.extraction",
    "init": "enrolment.brokers",
    "init_hub": "hub.setup",
    "inspect": "inspection.inspector",
    "list_devices": "enrolment.register",
    "list_keys": "enrolment.keys",
    "logs": "fleet.monitoring",
    "open_dashboard": "dashboard.server",
    "quantize": "toolbox.quantization",
    "remove": "fleet.withdrawal",
    "remove_device": "enrolment.register",
    "replace_keys": "enrolment.keys",
    "revoke_key": "enrolment.keys",
    "rollback": "fleet.withdrawal",
    "run_hub": "hub.service",
    "simplify": "toolbox.simplifying",
    "split": "graph.splitting",
    "status": "fleet.monitoring",
}

if not TYPE_CHECKING:
    __all__ = list(_LATE)

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'host_tools' has no attribute {name!r}")
        return getattr(importlib.import_module(f"host_tools.{_LATE[name]}"), name)
