"""Run deployed models on the device.

scores = sdk.infer("classifier", image)
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from sdk.errors import (
    BusyError,
    EdgeError,
    InferenceError,
    InputError,
    ModelNotFoundError,
    StateLostError,
    UnavailableError,
)
from sdk.version import VERSION as __version__

if TYPE_CHECKING:
    from sdk.app.snapshot import Snapshot
    from sdk.app.state.stream import Stream
    from sdk.interface import PinnedInput, Preparation, TensorSpec
    from sdk.loading import infer, load
    from sdk.model import Model
    from sdk.pipelining import Result, pipeline
    from sdk.processing.images import Placement
    from sdk.processing.results import Classification, Detection

__all__ = [
    "BusyError",
    "Classification",
    "Detection",
    "EdgeError",
    "InferenceError",
    "InputError",
    "Model",
    "ModelNotFoundError",
    "PinnedInput",
    "Placement",
    "Preparation",
    "Result",
    "Snapshot",
    "StateLostError",
    "Stream",
    "TensorSpec",
    "UnavailableError",
    "__version__",
    "infer",
    "load",
    "pipeline",
]

# ONNX Runtime and OpenVINO send telemetry unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

# Imported on first use: the agent's supervisor uses this package, and must not load numpy.
_LATE = {
    "Classification": "processing.results",
    "Detection": "processing.results",
    "Model": "model",
    "infer": "loading",
    "load": "loading",
    "pipeline": "pipelining",
    "PinnedInput": "interface",
    "Placement": "processing.images",
    "Preparation": "interface",
    "Result": "pipelining",
    "Snapshot": "app.snapshot",
    "Stream": "app.state.stream",
    "TensorSpec": "interface",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'sdk' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"sdk.{_LATE[name]}"), name)
        return globals()[name]
