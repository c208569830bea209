"""Convert, check, sign and deploy models from the host."""

import sdk as _sdk  # noqa: F401 - silences ONNX Runtime's telemetry before anything imports it
