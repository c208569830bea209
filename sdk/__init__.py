"""Run deployed models on the device."""

import os

# ONNX Runtime's wheels send telemetry unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
