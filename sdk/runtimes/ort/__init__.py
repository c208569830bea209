"""ONNX Runtime, on the CPU and on its other providers."""
