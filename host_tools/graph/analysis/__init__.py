"""Finds out what an ONNX graph does, without running or changing it."""
