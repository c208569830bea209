"""Reads and changes ONNX graphs."""
