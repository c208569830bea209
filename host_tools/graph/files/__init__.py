"""Reads and writes ONNX files, and refuses those that are damaged or too large."""
