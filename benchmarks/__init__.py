"""Benchmarks. Run one with `python -m benchmarks.<name>`, on an otherwise idle machine."""

import os

# The peers report their use to their makers unless told not to.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
